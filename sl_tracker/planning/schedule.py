"""How long a model warms up, and the shortest run that such a warm-up allows."""

import math

# Larger models need a longer warm-up, so it lasts this many tokens for each parameter, within bounds.
_WARMUP_TOKENS_PER_PARAM = 0.5
_FEWEST_WARMUP_STEPS, _MOST_WARMUP_STEPS = 25, 2000
# A run that is mostly warm-up, or only a few dozen steps long, lies well above the law of longer runs.
_WARMUPS_IN_A_RUN = 5
FEWEST_STEPS = 128
# The share of a budget that is spent decaying the rate, unless the user chooses another.
USUAL_DECAY = 0.2
# The schedules that a plan takes by name. WSD holds its peak before it decays, and the others do not.
SCHEDULES = ("wsd", "cosine", "linear")


def warmup_for(params: float, tokens_per_step: float, most: float = math.inf) -> int:
    """Choose a size's warm-up in steps. It is cut to `most`, unless that is too few for any model."""
    steps = min(_WARMUP_TOKENS_PER_PARAM * params / tokens_per_step, _MOST_WARMUP_STEPS)
    return max(int(min(float(f"{steps:.2g}"), most)), _FEWEST_WARMUP_STEPS)


def warmups_in_a_run(decay: float) -> float:
    """Give the length of the shortest sound run, in warm-ups. Its decay starts at least two of them in."""
    return max(_WARMUPS_IN_A_RUN, 2 / (1 - decay) if decay < 1 else 0)


def fewest_steps(warmup_steps: float, decay: float) -> int:
    return max(FEWEST_STEPS, round(warmups_in_a_run(decay) * warmup_steps))
