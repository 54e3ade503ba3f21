"""The way from a trainer to MLflow: records go to files on disk, and a process of its own sends them."""
