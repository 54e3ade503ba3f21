"""Writes an analysis to MLflow as a run and a registered model."""
