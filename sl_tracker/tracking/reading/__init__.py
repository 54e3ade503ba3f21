"""Reads MLflow: runs as points, the trunks' curves, and earlier analyses. Nothing here writes."""
