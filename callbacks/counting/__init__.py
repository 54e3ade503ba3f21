"""Parameters, tokens, FLOPs and peak speed."""
