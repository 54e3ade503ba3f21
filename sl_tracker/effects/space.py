"""The inputs of a law beyond N and D: which values were tried, and which may be asked about."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sl_tracker.effects.axes import Axis
from sl_tracker.errors import InputError
from sl_tracker.numerics import Array, group_close_values, number_groups
from sl_tracker.points.sizes import format_size

# Weights are often rounded to two or three decimals, so their sum may miss 1 by this much.
SUM_TOLERANCE = 0.02
# Two values within this share of each other are the same, and so are two weights within this distance.
_SAME_VALUE, _SAME_WEIGHT = 0.005, 0.0011
# N and D are rounded to whole layers and steps, so they count as held while their logs stay this close.
SAME_SCALE = 0.03
_SAME_RATIO = 0.1
# An input is tied to scale if scale leaves less than this much of its spread unexplained.
_LEAST_FREEDOM = 0.1
# Among more sizes than this, a trend can be told from an input even if no size has two values of it.
_MANY_SIZES = 12


@dataclass(frozen=True, eq=False)
class InputSpace:
    """The further inputs of some runs. Those that vary make up the last axis of `tried`, settings first.

    Attributes:
        settings, domains: The names of the numeric settings that vary, and of the weights that do.
        held: The value of each input that never varies.
        mixture: The names of all the weights, held or not.
        axes: The scale of each setting.
        tried: The values of each run.
        log_scales: Its log N and log D.
    """

    settings: tuple[str, ...]
    domains: tuple[str, ...]
    held: Mapping[str, float]
    mixture: tuple[str, ...]
    axes: tuple[Axis, ...]
    tried: Array
    log_scales: Array

    @classmethod
    def of(
        cls, runs: Mapping[str, Array], loss: Array, settings: Sequence[str], mixture: Sequence[str]
    ) -> "InputSpace":
        """`runs` has `params`, `tokens` and each input."""
        varied = tuple(
            name for name in settings if np.ptp(runs[name]) > _SAME_VALUE * np.abs(runs[name]).max()
        )
        domains = tuple(name for name in mixture if np.ptp(runs[name]) > _SAME_WEIGHT)
        domains = domains if len(domains) > 1 else ()
        names = (*varied, *domains)
        held = {name: float(np.median(runs[name])) for name in (*settings, *mixture) if name not in names}
        tried = np.array([runs[name] for name in names]).reshape(len(names), len(runs["params"])).T
        log_scales = np.log([runs["params"], runs["tokens"]]).T
        axes = tuple(Axis.of(runs[name], log_scales, np.log(loss)) for name in varied)
        return cls(varied, domains, held, tuple(mixture), axes, tried, log_scales)

    def where(self, keep: np.ndarray) -> "InputSpace":
        return replace(self, tried=self.tried[keep], log_scales=self.log_scales[keep])

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.settings, *self.domains)

    @cached_property
    def ranges(self) -> Array:
        """Half the range of log N and of log D, which is zero for one that never varies."""
        spans = np.ptp(self.log_scales, axis=0)
        return np.asarray(np.where(spans > SAME_SCALE, spans / 2, 0))

    @cached_property
    def held_scales(self) -> dict[str, float]:
        """Those of `params` and `tokens` that never vary, or else `tokens_per_param` if that never does."""
        typical = np.exp(np.median(self.log_scales, axis=0))
        held = {
            name: float(f"{x:.12g}")
            for name, x, size in zip(("params", "tokens"), typical, self.ranges, strict=True)
            if not size
        }
        ratios = self.log_scales[:, 1] - self.log_scales[:, 0]
        if not held and np.ptp(ratios) < _SAME_RATIO:
            return {"tokens_per_param": float(f"{np.exp(np.median(ratios)):.4g}")}
        return held

    def require_held(self, name: str, asked: Array | float) -> None:
        """Refuse a question about another value of one of the `held_scales`."""
        if (held := self.held_scales.get(name)) is None:
            return
        slack, values = _SAME_RATIO if name == "tokens_per_param" else SAME_SCALE, np.ravel(asked)
        if (other := values[np.abs(np.log(values / held)) > slack]).size:
            raise held_error(name, format_size(held), format_size(other[0]))

    @cached_property
    def tied_to_scale(self) -> tuple[str, ...]:
        """The inputs whose effect these runs cannot tell from that of N, D or the other settings."""
        x, y = self.tried_logs.T[:2]
        trend = [x**0, x, y, x * x, x * y, y * y][: 6 if self.cell.max() > 6 else 3]
        positions = [axis.position(values) for axis, values in zip(self.axes, self.tried.T, strict=False)]
        groupings = [group_close_values(np.exp(logs)) for logs in (x, y)]
        tied = []
        for at, name in enumerate(self.names):
            is_setting = at < len(positions)
            values = positions[at] if is_setting else self.tried[:, at]
            others = positions[:at] + positions[at + 1 :] if is_setting else []
            designs = [np.array(trend + others).T]
            designs += [np.eye(each.max() + 1)[each] for each in groupings if each.max() < _MANY_SIZES]
            left = min(
                (values - each @ np.linalg.lstsq(each, values, rcond=1e-6)[0]).std() for each in designs
            )
            tied += [name] * bool(left < _LEAST_FREEDOM * values.std())
        return tuple(tied)

    @cached_property
    def _middle(self) -> Array:
        return np.asarray(self.log_scales.min(axis=0) + self.ranges)

    def logs(self, params: Array | float, tokens: Array | float) -> Array:
        """Give three pairs on a last axis: log N and log D, a bend in each, and their parts beyond the runs.

        The logs are measured from the middle of the runs. A bend is a parabola among the runs and straight
        beyond them, so that a trend keeps the slope that it had last.
        """
        logs = np.log(np.stack(np.broadcast_arrays(params, tokens), axis=-1))
        logs = np.where(self.ranges > 0, logs - self._middle, 0)
        inside = np.clip(logs, -self.ranges, self.ranges)
        bends = inside * (logs - inside / 2) / np.maximum(self.ranges, 1)
        return np.concatenate([logs, bends, logs - inside], axis=-1)

    @cached_property
    def tried_logs(self) -> Array:
        return self.logs(*np.exp(self.log_scales.T))

    @property
    def largest_logs(self) -> Array:
        """The logs of the run with the most compute, as one row."""
        return self.tried_logs[[int(self.log_scales.sum(axis=1).argmax())]]

    @cached_property
    def cell(self) -> np.ndarray:
        """A number that runs of the same N and D share."""
        return number_groups(*(group_close_values(np.exp(logs), 0.01) for logs in self.tried_logs.T[:2]))

    @cached_property
    def recipe(self) -> np.ndarray:
        """A number that runs with the same inputs share, counted in the order of their values."""
        order = np.lexsort([self.cell, *self.tried.T[::-1]])
        changes = np.r_[0, np.diff(self.tried[order], axis=0).any(axis=1)]
        return np.asarray(changes.cumsum()[order.argsort()])

    def split(self, values: Array) -> tuple[Array, Array]:
        """Part the last axis into the settings and the weights."""
        return values[..., : len(self.settings)], values[..., len(self.settings) :]

    def arrange(self, given: Mapping[str, Array], count: int) -> Array:
        """Check the values asked about for `count` runs, and put them in order. NaN marks one left free."""
        if unknown := [name for name in given if name not in (*self.names, *self.held)]:
            known = ", ".join((*self.names, *self.held))
            raise InputError(f"the law has no input {unknown[0]!r}; it has {known}")
        for name, value in self.held.items():
            slack = _SAME_WEIGHT if name in self.mixture else _SAME_VALUE * abs(value)
            if name in given and (other := given[name][np.abs(given[name] - value) > slack]).size:
                raise held_error(name, f"{value:g}", f"{other[0]:g}")
        for name, axis in zip(self.settings, self.axes, strict=True):
            if name in given and (wrong := given[name][~np.isfinite(axis.position(given[name]))]).size:
                side = "above 0" if axis.scale == "log" else "below 1"
                raise InputError(
                    f"every run had {name} {side}, and the law is on a scale that does not reach {wrong[0]:g}"
                )
        values = np.full((count, len(self.names)), np.nan)
        for at, name in enumerate(self.names):
            values[:, at] = given.get(name, np.nan)
        self._complete_mixtures(self.split(values)[1])
        return values

    @property
    def varied_share(self) -> float:
        """What the weights that vary sum to."""
        return 1 - sum(value for name, value in self.held.items() if name in self.mixture)

    def _complete_mixtures(self, weights: Array) -> None:
        """Fill in the weights that follow from the others: a last one, or all if nothing is left for them."""
        missing = np.isnan(weights)
        if missing.all():
            return
        if (weights < 0).any():
            raise InputError(f"a weight cannot be negative, and one is {np.nanmin(weights):g}")
        left = self.varied_share - np.nansum(weights, axis=1, keepdims=True)
        wrong = (left < -SUM_TOLERANCE) | (~missing.any(axis=1, keepdims=True) & (left > SUM_TOLERANCE))
        if wrong.any():
            raise InputError(f"the weights of a mixture sum to 1, and these sum to {1 - left[wrong][0]:.4g}")
        is_last = missing.sum(axis=1, keepdims=True) == 1
        weights[:] = np.where(
            missing & (is_last | (left < _SAME_WEIGHT)), is_last * np.maximum(left, 0), weights
        )

    def with_value(self, values: Array, at: int, to: Array) -> Array:
        """Set one input. If it is a weight, the others make room in proportion."""
        moved = values + 0 * to[:, None]
        if at >= len(self.settings):
            weights = self.split(moved)[1]
            weights += 1e-12
            rest = weights.sum(axis=-1) - moved[..., at]
            weights *= (np.maximum(self.varied_share - to, 0) / rest)[..., None]
        moved[..., at] = to
        return np.asarray(moved)

    def reach(self, values: Array) -> Array:
        """Give each input's distance from the middle of the range tried, where 1 is either end of it."""
        settings, weights = self.split(values)
        lowest, highest = (end(self.split(self.tried)[1], axis=0) for end in (np.min, np.max))
        positions = [axis.position(settings[..., [at]]) for at, axis in enumerate(self.axes)]
        spreads = (2 * weights - lowest - highest) / np.maximum(highest - lowest, _SAME_WEIGHT)
        return np.asarray(np.abs(np.concatenate([*positions, spreads], axis=-1)))


def held_error(name: str, held: str, asked: str) -> InputError:
    return InputError(
        f"every run had {name} {held}, so the law holds it there and can say nothing of {asked}; "
        f"add runs that vary {name}"
    )
