"""Limits on input, all well above real use. Past one, the input is refused before any work starts."""

MAX_DRAWS = 20_000

# Any number given to the planner, and the sizes or budgets in one request.
MAX_PLANNED = 1e40
MAX_CANDIDATES = 100
MAX_SUGGESTED_RUNS = 100
# Parameters, tokens or FLOPs asked of a law.
MAX_SIZE = 1e40
MAX_FIT_FILE_BYTES = 512 * 2**20
