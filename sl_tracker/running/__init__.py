"""Runs a study: launches its jobs, follows them, and publishes the forecast."""
