"""Real MLflow stores and servers for tests."""
