"""Limits on input, all well above real use. Past one, the input is refused before any work starts."""

MAX_DRAWS = 20_000
