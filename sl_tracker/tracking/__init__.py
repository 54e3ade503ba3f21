"""All use of MLflow: reading runs, the spool that sends them, and publishing analyses."""
