"""The one pipeline from a study's points to everything that is said about it."""
