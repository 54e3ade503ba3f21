"""FLOPs per token as a function of N, from what the runs recorded."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sl_tracker.fitting.sample import Sample
from sl_tracker.laws.forms import Array

# Token counts are often nominal; a gap this small from 6ND is rounding.
_ROUNDING = 0.01


@dataclass(frozen=True)
class Cost:
    """6N times exp(lasting + fading * (N / smallest)^-rate). Attention and embeddings fade as models grow."""

    lasting: float = 0.0
    fading: float = 0.0
    rate: float = 0.0
    smallest: float = 1.0

    def __call__(self, params: ArrayLike) -> Array:
        size = np.asarray(params, dtype=float)
        if not self.fading:
            return np.asarray(6 * np.exp(self.lasting) * size)
        remaining = np.maximum(size / self.smallest, 1) ** -self.rate
        return np.asarray(6 * size * np.exp(self.lasting + self.fading * remaining))

    @property
    def is_6nd(self) -> bool:
        return not self.lasting and not self.fading

    @classmethod
    def of(cls, sample: Sample) -> "Cost":
        rows = {"size": sample.params, "excess": np.log(sample.flops / (6 * sample.params * sample.tokens))}
        # The median of each size, so that one mistyped row does not bend the curve.
        sizes, excess = pd.DataFrame(rows).groupby(sample.size).median().to_numpy().T
        if np.ptp(excess) < _ROUNDING:
            return cls(float(excess.mean()) if abs(excess.mean()) > _ROUNDING else 0.0)
        candidates = []
        for rate in np.linspace(0.02, 1, 50):
            remaining = (sizes / sizes[0]) ** -rate
            candidates.append((0.0, remaining @ excess / (remaining @ remaining), rate))
            fading, lasting = np.polyfit(remaining, excess, 1)
            # An overhead may fade to nothing, but not turn into a saving or grow past all that was seen.
            if len(sizes) > 2 and 0 <= lasting * np.sign(excess[-1]) <= 2 * abs(excess[-1]):
                candidates.append((lasting, fading, rate))
        candidates.append((excess.mean(), 0.0, 0.0))
        costs = [cls(*map(float, (*candidate, sizes[0]))) for candidate in candidates]
        # Plans lie beyond the largest size, so the fit leans towards it.
        weights = np.sqrt(np.arange(1, len(sizes) + 1))
        return min(costs, key=lambda cost: float(weights @ (np.log(cost(sizes) / (6 * sizes)) - excess) ** 2))
