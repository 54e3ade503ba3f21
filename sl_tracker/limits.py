"""Limits on input, all well above real use. Past one, the input is refused before any work starts."""

MAX_DRAWS = 20_000

# Any number given to the planner, and the sizes or budgets in one request.
MAX_PLANNED = 1e40
MAX_CANDIDATES = 100
MAX_SUGGESTED_RUNS = 100
