"""Limits on input, all well above real use. Input past a limit is refused before any work starts."""

MAX_DRAWS = 20_000
# The share that an interval holds, unless another level is asked for.
DEFAULT_LEVEL = 0.95

# The sizes or budgets in one request to the planner, and the runs that it suggests.
MAX_CANDIDATES = 100
MAX_SUGGESTED_RUNS = 100
# The parameters, tokens or FLOPs that a law may be asked about.
MAX_SIZE = 1e40
MAX_FIT_FILE_BYTES = 512 * 2**20

# The size of a table of points. Compressed formats count by their unpacked size.
MAX_ROWS = 200_000
MAX_COLUMNS = 5000
MAX_CELLS = 5_000_000
MAX_TABLE_BYTES = 50 * 10**6
MAX_LOG_FOLDERS = 100_000
MAX_FORMULA_OPERATORS = 60

# The token budgets of one trunk, each of which costs a decay branch.
MAX_BUDGETS = 100

# The optimizer steps of one run, whose rates are held in memory.
MAX_SCHEDULE_STEPS = 20_000_000

# The number of consecutive correct steps that one score may need.
MAX_STEPS = 1000
# The most numeric inputs of a law, weights of its mixture, and losses that it averages.
MAX_INPUTS, MAX_DOMAINS, MAX_LOSSES = 12, 200, 100
