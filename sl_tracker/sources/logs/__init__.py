"""Reads the logs that other tools write, as run records with their histories."""
