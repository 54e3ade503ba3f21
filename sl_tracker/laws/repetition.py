"""The repeated-data law of Muennighoff et al. 2023, arXiv:2305.16264.

Each further pass over the data is worth less than the last, and so is each parameter beyond the size
that the unique tokens suit. The fresh-data law is then read at the discounted N and D.
"""

import numpy as np

from sl_tracker.laws.forms import Array

# The paper's R_D* and R_N*: endless repeats add up to this many fresh copies.
TOKEN_REPEATS = 15.387756
PARAM_REPEATS = 5.309743


def discounted(amount: Array | float, unique: Array | float, repeats: Array | float) -> Array:
    """What `amount` is worth when only `unique` of it counts in full."""
    fresh = np.minimum(amount, unique)
    return np.asarray(fresh * (1 - repeats * np.expm1((1 - amount / fresh) / repeats)))
