"""How long a model warms up, and the shortest run that such a warm-up allows."""

import math

# Larger models need a longer warm-up, so it lasts this many tokens for each parameter, within bounds.
_WARMUP_TOKENS_PER_PARAM = 0.5
_FEWEST_WARMUP_STEPS, _MOST_WARMUP_STEPS = 25, 2000
# A run that is mostly warm-up, or only a few dozen steps long, lies well above the law of longer runs.
WARMUPS_IN_A_RUN = 5
FEWEST_STEPS = 128


def warmup_for(params: float, tokens_per_step: float, shortest: float = math.inf) -> int:
    """Choose a size's warm-up in steps. It is cut if a budget of `shortest` tokens could not bear it."""
    steps = min(_WARMUP_TOKENS_PER_PARAM * params / tokens_per_step, _MOST_WARMUP_STEPS)
    bearable = shortest / tokens_per_step / WARMUPS_IN_A_RUN
    return max(int(min(float(f"{steps:.2g}"), bearable)), _FEWEST_WARMUP_STEPS)


def fewest_steps(warmup_steps: int, decay: float) -> int:
    """Give the steps of the shortest sound run. Its decay starts at least two warm-ups in."""
    warmups = max(WARMUPS_IN_A_RUN, 2 / (1 - decay) if decay < 1 else 0)
    return max(FEWEST_STEPS, round(warmups * warmup_steps))
