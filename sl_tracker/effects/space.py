"""The inputs of a law beyond N and D: which values were tried, and which may be asked about."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sl_tracker.effects.axes import Axis
from sl_tracker.errors import InputError
from sl_tracker.numerics import Array, group_close_values, number_groups
from sl_tracker.points.sizes import format_size
from sl_tracker.wording import listed

# Weights are often rounded to two or three decimals, so their sum may miss 1 by this much.
SUM_TOLERANCE = 0.02
# Two values within this share of each other are the same, and so are two weights within this distance.
_SAME_VALUE, _SAME_WEIGHT = 0.005, 0.0011
# N and D are rounded to whole layers and steps, so they count as held while their logs stay this close.
SAME_SCALE = 0.03
_SAME_RATIO = 0.1
# With more distinct N and D than this, a law in both can be fitted.
_LONGEST_PATH = 3
# An input is tied to scale if scale leaves less than this much of its spread unexplained.
_LEAST_FREEDOM = 0.1
# Among more sizes than this, a trend can be told from an input even if no size has two values of it.
_MANY_SIZES = 12
# Runs outside the sweeps are a ladder if this share of them has the same inputs, or if scale leaves less than
# this much of each input's spread.
_USUAL_SHARE, _FREE = 2 / 3, 0.35
# In log N and log D, sweeps measure a direction if they span this much of it, and a run is far from them in
# another at this distance.
_LEAST_SPAN, _FAR = 0.3, 0.7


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
        """Those of `params` and `tokens` that never vary, or else `tokens_per_param` if that never does.

        A path is held at the ratio of its last N and D.
        """
        typical = np.exp(np.median(self.log_scales, axis=0))
        held = {
            name: float(f"{x:.12g}")
            for name, x, size in zip(("params", "tokens"), typical, self.ranges, strict=True)
            if not size
        }
        ratios = self.log_scales[:, 1] - self.log_scales[:, 0]
        if len(self.path):
            ratios = np.diff(self.path[-1])
        if not held and np.ptp(ratios) < _SAME_RATIO:
            return {"tokens_per_param": float(f"{np.exp(np.median(ratios)):.4g}")}
        return held

    @cached_property
    def path(self) -> Array:
        """The distinct log N and log D in order, if they grow together and are too few for a law in both.

        It is empty otherwise, and if N, D or their ratio never varies.
        """
        cells = self.log_scales[np.unique(self.cell, return_index=True)[1]]
        cells = cells[cells.sum(axis=1).argsort()]
        varies = self.ranges.all() and np.ptp(np.diff(self.log_scales)) >= _SAME_RATIO
        is_path = varies and len(cells) <= _LONGEST_PATH and (np.diff(cells, axis=0) > -SAME_SCALE).all()
        return np.asarray(cells if is_path else cells[:0])

    def require_on_path(self, params: Array | float, tokens: Array | float) -> None:
        """Refuse a run that is neither one of the `path`, nor beyond its end at the same ratio."""
        asked = np.log(np.column_stack([params, tokens]))
        is_tried = (np.abs(asked[:, None] - self.path) < SAME_SCALE).all(axis=-1).any(axis=-1)
        beyond = asked - self.path[-1]
        is_further = (beyond.sum(axis=1) > 0) & (np.abs(np.diff(beyond)[:, 0]) < _SAME_RATIO)
        if (other := np.exp(asked[~(is_tried | is_further)])).size:
            raise InputError(
                f"{self.describe_path()}, and can say nothing of {' on '.join(map(format_size, other[0]))}; "
                "add runs at other sizes and token counts"
            )

    def describe_path(self) -> str:
        runs = listed([" on ".join(map(format_size, each)) for each in np.exp(self.path)])
        ratio = format_size(self.held_scales["tokens_per_param"])
        return f"the law holds only for {runs} tokens, and for larger runs at {ratio} tokens per parameter"

    def require_held(self, name: str, asked: Array | float) -> None:
        """Refuse a question about another value of one of the `held_scales`."""
        if (held := self.held_scales.get(name)) is None:
            return
        slack, values = _SAME_RATIO if name == "tokens_per_param" else SAME_SCALE, np.ravel(asked)
        if (other := values[np.abs(np.log(values / held)) > slack]).size:
            if len(self.path):
                raise InputError(self.describe_path())
            raise held_error(name, format_size(held), format_size(other[0]))

    @cached_property
    def _places(self) -> Array:
        """The tried values, with each setting as its position."""
        positions = [axis.position(values) for axis, values in zip(self.axes, self.tried.T, strict=False)]
        return np.column_stack([*positions, self.split(self.tried)[1]])

    def _freedom(self, rows: np.ndarray, is_smooth: bool) -> Array:
        """Give the share of each input's spread that N, D and the other settings leave among some runs.

        Unless the relation `is_smooth`, each size or each token count may have a value of its own.
        """
        x, y = (self.log_scales - self.log_scales.mean(axis=0))[rows].T * (self.ranges > 0)[:, None]
        trend = [x**0, x, y, x * x, x * y, y * y][: 6 if len(np.unique(self.cell[rows])) > 7 else 3]
        groupings = [group_close_values(np.exp(logs)) for logs in ([] if is_smooth else [x, y])]
        places, count, left = self._places[rows], len(self.settings), []
        for at, values in enumerate(places.T):
            others = np.delete(places[:, :count], at, axis=1).T if at < count else []
            designs = [np.array([*trend, *others]).T]
            designs += [np.eye(each.max() + 1)[each] for each in groupings if each.max() < _MANY_SIZES]
            left.append(
                min((values - each @ np.linalg.lstsq(each, values, rcond=1e-6)[0]).std() for each in designs)
            )
        return np.asarray(left / (self._places.std(axis=0) + 1e-12))

    @cached_property
    def tied_to_scale(self) -> tuple[str, ...]:
        """The inputs whose effect these runs cannot tell from that of N, D or the other settings."""
        freedom = self._freedom(np.ones(len(self.tried), bool), is_smooth=False)
        return tuple(name for name, each in zip(self.names, freedom, strict=True) if each < _LEAST_FREEDOM)

    @cached_property
    def _is_swept(self) -> np.ndarray:
        """For each run and each input, whether that input took several values at the run's N and D."""
        lowest, highest = (np.full((self.cell.max() + 1, len(self.names)), end) for end in (np.inf, -np.inf))
        np.minimum.at(lowest, self.cell, self._places)
        np.maximum.at(highest, self.cell, self._places)
        is_swept = (highest - lowest > _SAME_WEIGHT)[self.cell]
        weights = self.split(is_swept)[1]
        weights[:] = weights.any(axis=1, keepdims=True)
        return np.asarray(is_swept)

    @cached_property
    def is_sweep(self) -> bool:
        """Whether the inputs' effect shows only between runs of the same N and D.

        The other kind of design varies the inputs freely from one N and D to the next. A ladder at the usual
        inputs, or along a rule, says nothing of them.
        """
        is_tied = np.isin(self.names, self.tied_to_scale)
        if not (self._is_swept.any() and (self._is_swept.any(axis=0) | is_tied).all()):
            return False
        alone = np.asarray(~self._is_swept.any(axis=1))
        if not alone.any() or np.bincount(self.recipe[alone]).max() >= _USUAL_SHARE * alone.sum():
            return True
        # Two runs that happen to share an N and a D are no sweep.
        is_wide = np.ptp(self._places[~alone], axis=0) > np.ptp(self._places, axis=0) / 2
        return bool(((self._freedom(alone, is_smooth=True) < _FREE) & (is_wide | is_tied)).all())

    @cached_property
    def informs(self) -> np.ndarray:
        """Marks the runs that show the inputs' effect."""
        return np.asarray(self._is_swept.any(axis=1) | (not self.is_sweep))

    def unmeasured(self, logs: Array) -> Array:
        """Give, for each input, how far log N and log D lie in directions in which it was never varied."""
        distances = []
        for is_swept in self._is_swept.T:
            known = self.tried_logs[is_swept if self.is_sweep and is_swept.any() else self.informs, :2]
            spread = known - known.mean(axis=0)
            directions = np.linalg.eigh(spread.T @ spread)[1]
            blind = directions[:, np.ptp(spread @ directions, axis=0) < _LEAST_SPAN]
            distances.append(np.linalg.norm((logs[..., :2] - known.mean(axis=0)) @ blind, axis=-1))
        return np.stack(distances, axis=-1) if distances else logs[..., :0]

    def is_guess(self, values: Array, logs: Array) -> np.ndarray:
        """Mark the inputs whose effect at this N and D rests on an assumption of how it changes with scale.

        A value that the ladder itself had is no guess.
        """
        is_guess = self.unmeasured(logs) > _FAR
        for at in np.flatnonzero(is_guess.any(axis=0)):
            usual = np.unique(self.tried[~self._is_swept[:, at], at])
            is_guess[:, at] &= ~np.isclose(values[:, [at]], usual, rtol=_SAME_VALUE).any(axis=1)
        return np.asarray(is_guess)

    @cached_property
    def _bounds(self) -> tuple[Array, Array]:
        """The middle and half the range of log N and log D, among the runs that show the inputs' effect."""
        known = self.log_scales[self.informs]
        half = np.ptp(known, axis=0) / 2
        return known.min(axis=0) + half, half

    def _from_middle(self, log_scales: Array) -> Array:
        middle, half = self._bounds
        logs = np.where(self.ranges > 0, log_scales - middle, 0)
        inside = np.clip(logs, -half, half)
        bends = inside * (logs - inside / 2) / np.maximum(half, 1)
        return np.concatenate([logs, bends, logs - inside], axis=-1)

    @cached_property
    def _mean_logs(self) -> Array:
        return np.asarray(self._from_middle(self.log_scales[self.informs]).mean(axis=0))

    def logs(self, params: Array | float, tokens: Array | float) -> Array:
        """Give three pairs on a last axis: log N and log D, a bend in each, and their parts beyond the runs.

        The runs are those that show the inputs' effect. A bend is a parabola among them and straight beyond
        them, so that a trend keeps the slope that it had last. All are measured from their mean in those
        runs, or else an effect's exponents could stand in for its size.
        """
        log_scales = np.log(np.stack(np.broadcast_arrays(params, tokens), axis=-1))
        return self._from_middle(log_scales) - self._mean_logs

    @cached_property
    def tried_logs(self) -> Array:
        return self.logs(*np.exp(self.log_scales.T))

    @property
    def largest_logs(self) -> Array:
        """The logs of the largest run that shows the inputs' effect, as one row."""
        return self.tried_logs[[int(np.where(self.informs, self.log_scales.sum(axis=1), -np.inf).argmax())]]

    @cached_property
    def cell(self) -> np.ndarray:
        """A number that runs of the same N and D share."""
        return number_groups(
            *(group_close_values(each, 0.01) for each in np.exp(self.log_scales * (self.ranges > 0)).T)
        )

    @cached_property
    def recipe(self) -> np.ndarray:
        """A number that runs with the same inputs share, counted in the order of their values."""
        order = np.lexsort([self.cell, *self.tried.T[::-1]])
        changes = np.r_[0, np.diff(self.tried[order], axis=0).any(axis=1)]
        return np.asarray(changes.cumsum()[order.argsort()])

    @cached_property
    def repeat(self) -> np.ndarray:
        """A number that runs share if they have the same N, D and inputs."""
        return number_groups(self.cell, self.recipe)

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
