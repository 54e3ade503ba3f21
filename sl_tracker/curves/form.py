"""The form of the curve law, and the summary of a schedule on which it is evaluated.

    L = E + (A/N^α + B/S^β)^k + H M^ν S^δ ((1 − w) fast + w slow)

    fast = Σ_i (r_i − r_(i−1))     G(C_fast r_i^γ (r_i + ... + r_t))        G(x) = x / (1 + x)
    slow = Σ_i (r_i^κ − r_(i−1)^κ) G(C_slow (r_i + ... + r_t))

r is the learning rate over its peak. S is the progress: tokens, each counted by a power of r. The first two
terms are the loss that a model would have with no noise in its weights, and M is their limit after endless
training. The third is that noise, which follows each change of the rate with a delay. Its fast part is
modelled on the Multi-Power Law of Luo et al. (2025). docs/curves.md explains the rest.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sl_tracker.curves.schedules import Schedule
from sl_tracker.numerics import Array

# The steps before an evaluation are summed in this many spans, each a constant factor longer than the next.
# The cost of an evaluation then does not depend on the length of the run.
_SPANS = 24
_TINY = 1e-12


class Positions(NamedTuple):
    """Evaluations as the law sees them, with a row of each array for each.

    Attributes:
        run: A number that the evaluations of one trunk and its branches share.
        size: log N.
        peak: The log of the peak rate over the study's usual one for that size.
        area: The sum of r over the steps so far.
        progress: The log of that sum in tokens.
        root_gain: The log of the sum of √r over the sum of r.
        edges: log r at the ends of the spans, from the evaluation back to the start.
        lags, rates: For the changes of r in each span, the log of the sum of r since then, and log r.
        fallen: How far r is below its highest value so far, as a share.
        pooled: The number of evaluations that the row stands for.
    """

    run: np.ndarray
    size: Array
    peak: Array
    step: Array
    area: Array
    progress: Array
    root_gain: Array
    edges: Array
    lags: Array
    rates: Array
    fallen: Array
    pooled: Array

    @classmethod
    def of(
        cls, schedule: Schedule, steps: np.ndarray, tokens: Array, *, run: int, size: float, peak: float
    ) -> "Positions":
        """Summarise a schedule at those steps, in time that is linear in the last of them."""
        rate = np.append(0, schedule.at(np.arange(1, steps.max() + 1)) / schedule.peak)
        area, change = np.cumsum(rate), np.abs(np.diff(rate, prepend=0))
        back = np.round(steps[:, None] ** np.linspace(0.15, 1, _SPANS)).astype(int)
        # One more span ends with the warm-up, so that its rise is not averaged with a fall.
        warm = np.minimum(steps, np.argmax(np.diff(rate, append=-1) < 0))
        ends = -np.sort(-np.column_stack([steps, warm, steps[:, None] - back]))

        def by_span(values: Array) -> Array:
            return np.asarray(-np.diff(np.cumsum(values)[ends], axis=1))

        changed, reached = np.maximum(by_span(change), _TINY), np.maximum(area[steps], _TINY)
        lags = reached[:, None] - by_span(change * (area - rate)) / changed
        ones = np.ones(len(steps))
        return cls(
            run=np.full(len(steps), run),
            size=size * ones,
            peak=peak * ones,
            step=steps * ones,
            area=reached,
            # The one step that is added keeps the loss finite while the rate is still 0.
            progress=np.log((reached + 1) * tokens / steps),
            root_gain=np.log(np.maximum(np.cumsum(np.sqrt(rate))[steps], _TINY) / reached),
            edges=np.log(np.maximum(rate[ends], _TINY)),
            lags=np.log(np.maximum(lags, _TINY)),
            rates=np.log(np.clip(by_span(change * rate) / changed, 1e-4, 1)),
            fallen=schedule.fallen(steps),
            pooled=ones,
        )

    @classmethod
    def join(cls, parts: Sequence["Positions"]) -> "Positions":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, rows: np.ndarray | slice) -> "Positions":
        return Positions(*(column[rows] for column in self))


class Coefficients(NamedTuple):
    """The law's coefficients. Those that must be positive are held as logs, as is marked.

    Losses are in units of the study's lowest, and N and S in units of its largest. M is 1 at that N.
    """

    floor: float  # E
    reducible: float  # log (A + B)^k
    balance: float  # log A/B
    exponent: float  # log βk
    ratio: float  # log α/β
    coupling: float  # log k
    noise: float  # log H
    noise_by_size: float  # ν
    noise_by_progress: float  # δ
    slow_share: float  # log w/(1 − w)
    slow_power: float  # log κ
    slow_speed: float  # log C for the slow part
    fast_speed: float  # log C for the fast part
    fast_speed_by_rate: float  # γ
    root_share: float  # How far S is from the sum of r, at 0, to the sum of √r, at 1.
    # These say what a higher peak rate does to log S, log H and log C, and what any unusual one costs.
    progress_by_peak: float
    noise_by_peak: float
    speed_by_peak: float
    peak_cost: float


class Parts(NamedTuple):
    """The law at some positions.

    Attributes:
        slope: How fast log loss falls with log S.
        gain: What the decay so far has taken off the log loss.
        smallness, excess: How far log N is below the largest, and log loss above the lowest.
    """

    log_loss: Array
    slope: Array
    gain: Array
    smallness: Array
    excess: Array


class Form(NamedTuple):
    """The law in the units of one study: the logs of its lowest loss, largest N and largest S."""

    loss: float
    size: float
    progress: float

    def parts(self, theta: Array, at: Positions) -> Parts:
        c = Coefficients(*theta)
        return self._parts(c, at, _noise_left(c, at))

    def _parts(self, c: Coefficients, at: Positions, noise_left: Array) -> Parts:
        size = at.size - self.size
        progress = at.progress - self.progress + c.root_share * at.root_gain + c.progress_by_peak * at.peak
        k = np.exp(c.coupling)
        beta = np.exp(c.exponent) / k
        by_size = c.balance - beta * np.exp(c.ratio) * size
        both, scale = np.logaddexp(by_size, -beta * progress), c.reducible - k * np.logaddexp(c.balance, 0)
        reducible, converged = np.exp(scale + k * both), c.floor + np.exp(scale + k * by_size)
        noise = np.exp(c.noise + c.noise_by_progress * progress + c.noise_by_peak * at.peak)
        noise = noise * (converged / (c.floor + np.exp(scale + k * c.balance))) ** c.noise_by_size
        loss = np.maximum(c.floor + reducible + noise * noise_left, _TINY)
        return Parts(
            self.loss + np.log(loss) + c.peak_cost * at.peak**2,
            k * beta * np.exp(-beta * progress - both) * reducible / loss,
            noise * np.maximum(1 - noise_left, 0) * (at.fallen > 0) / loss,
            np.maximum(-size, 0),
            np.log(np.maximum(loss, 1)),
        )

    def linearised(self, theta: Array, at: Positions) -> tuple[Parts, Array]:
        """Give the law, and the slopes of its log loss with a column for each coefficient."""
        nudge, here = 1e-6, Coefficients(*theta)
        noise_left = _noise_left(here, at)
        parts, slopes = self._parts(here, at, noise_left), []
        for name, moved in zip(here._fields, theta + nudge * np.eye(len(theta)), strict=True):
            c = Coefficients(*moved)
            # The sum over the spans is most of the work, and few coefficients change it.
            left = _noise_left(c, at) if name.startswith(("slow", "fast", "speed")) else noise_left
            slopes.append((self._parts(c, at, left).log_loss - parts.log_loss) / nudge)
        return parts, np.column_stack(slopes)


def _noise_left(c: Coefficients, at: Positions) -> Array:
    """Give the noise in the weights, as a share of its level at a constant peak rate."""
    lags = at.lags + (c.speed_by_peak * at.peak)[:, None]
    fast = -np.diff(np.exp(at.edges)) / (1 + np.exp(-lags - c.fast_speed - c.fast_speed_by_rate * at.rates))
    slow = -np.diff(np.exp(np.exp(c.slow_power) * at.edges)) / (1 + np.exp(-lags - c.slow_speed))
    share = 1 / (1 + np.exp(-c.slow_share))
    return np.asarray((1 - share) * fast.sum(axis=1) + share * slow.sum(axis=1))
