"""Turns files, DataFrames and the runs of any tracker into the points table."""
