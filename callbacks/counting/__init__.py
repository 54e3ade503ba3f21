"""Counts the parameters, tokens and FLOPs of the whole model, as docs/counting.md describes."""
