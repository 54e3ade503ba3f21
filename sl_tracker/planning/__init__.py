"""One run for a budget or a goal."""
