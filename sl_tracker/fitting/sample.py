"""The points that feed a law, as arrays in an order that does not depend on the table's."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from sl_tracker.errors import TooFewPoints
from sl_tracker.laws.forms import Array, Law
from sl_tracker.points.levels import levels

# Log tokens that stray less than this from a line in log N are on that line.
_LEAST_SPREAD = 0.15
WORDS = {"N": "model size", "D": "token budget", "C": "compute budget"}
COLUMNS = {"N": "params", "D": "tokens", "C": "flops"}


@dataclass(frozen=True)
class Sample:
    params: Array
    tokens: Array
    flops: Array
    loss: Array
    # Trunks are numbered from zero; `rows` are positions in the table that the sample came from.
    trunk: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, points: pd.DataFrame) -> "Sample":
        columns = [points[name].to_numpy(float) for name in ("params", "tokens", "flops", "loss")]
        names = pd.factorize(points["run"], sort=True)[0]
        order = np.lexsort([names, *columns[::-1]])
        params, tokens, flops, loss = (column[order] for column in columns)
        return cls(params, tokens, flops, loss, pd.factorize(names[order])[0], order)

    def __len__(self) -> int:
        return len(self.loss)

    def where(self, keep: np.ndarray) -> "Sample":
        params, tokens, flops, loss = (x[keep] for x in (self.params, self.tokens, self.flops, self.loss))
        return Sample(params, tokens, flops, loss, pd.factorize(self.trunk[keep])[0], self.rows[keep])

    @property
    def variables(self) -> dict[str, Array]:
        return {letter: getattr(self, column) for letter, column in COLUMNS.items()}

    @cached_property
    def size(self) -> np.ndarray:
        return levels(self.params)

    @cached_property
    def cell(self) -> np.ndarray:
        """Numbers the distinct (N, D); seeds of one setting share a number."""
        pairs = levels(self.params, 1e-3) * len(self) + levels(self.tokens, 1e-3)
        return np.asarray(pd.factorize(pairs)[0])

    @cached_property
    def on_one_line(self) -> bool:
        """Whether token counts follow from sizes, so that the effects of the two cannot be told apart."""
        size, tokens = np.log(self.params / self.params[0]), np.log(self.tokens)
        design = np.c_[size, np.ones(len(size))]
        return bool(np.std(tokens - design @ np.linalg.lstsq(design, tokens, rcond=None)[0]) < _LEAST_SPREAD)

    def lack(self, law: Law, pinned: int = 0) -> str:
        """What the sample lacks to determine `law`, or an empty string."""
        needed = max(law.free - pinned, 3)
        distinct = len(np.unique(self.cell))
        lacks = []
        if distinct < needed:
            lacks.append(f"at least {needed} points at different sizes or budgets (there are {distinct})")
        for letter in law.variables:
            count = len(np.unique(levels(self.variables[letter])))
            if count < (least := 2 if len(law.variables) > 1 else 3):
                lacks.append(
                    f"at least {least} {WORDS[letter]}s (there {'is' if count == 1 else 'are'} {count})"
                )
        return " and ".join(lacks)

    def require(self, law: Law, pinned: int = 0, context: str = "") -> None:
        if lack := self.lack(law, pinned):
            if len(law.variables) > 1 and len(self) and not self.size.max():
                context += ". For a single size, use the law in tokens or in flops"
            raise TooFewPoints(f"too few points: the {law.name} law needs {lack}{context}")
