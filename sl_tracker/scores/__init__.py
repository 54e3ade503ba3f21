"""Benchmark scores forecast through the loss, and pass@k."""
