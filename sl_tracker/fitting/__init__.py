"""From points to a law with its uncertainty, backtests and diagnostics."""
