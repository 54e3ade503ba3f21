"""The best values of further inputs at one N and D, how sure they are, and the price of missing them.

The learning rate and the batch size of a study that swept them are a case of this.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import pandas as pd

from sl_tracker.effects.effects import Effects
from sl_tracker.effects.search import best_mixture, best_settings
from sl_tracker.effects.space import InputSpace
from sl_tracker.fitting.fitted_law import FittedLaw
from sl_tracker.fitting.sample import Sample
from sl_tracker.numerics import Array, evenly_spaced, interval
from sl_tracker.points.exclusions import NOT_BEST_SETTING
from sl_tracker.points.table import measured_rows

# The settings that are suggested for any law whose study swept them, with their labels.
TUNED_SETTINGS = {"lr": "learning rate", "batch_tokens": "batch tokens", "batch_size": "batch size"}
# A setting is suggested if it was swept at this many (N, D).
_LEAST_SWEEPS = 3
# One rate may be logged as 0.00195 and 0.001953. Positions this close are the same.
_SAME_POSITION = 0.01
_SAME_WEIGHT, _SLIGHT_WEIGHT = 0.001, 0.01
# Each draw takes a search, so only some are used: at least this many, and enough that five fall outside.
_LEAST_ROWS, _ROWS_OUTSIDE = 120, 5
# The best value may lie beyond the edge of the search if this share of the draws stops there.
_AT_EDGE = 0.3
# Its interval then goes past that edge by at most this share of the range that was tried.
_PAST_EDGE = 1.0
# A mixture is compared with at most this many of those that were tried, and the search starts from a few.
_NEIGHBOURS, _STARTS = 256, 4
_NO_WEIGHT = 1e-8


@dataclass(frozen=True)
class TunedSetting:
    """The best value of one input, with its interval.

    Attributes:
        formula: The power law in N and D that the best value follows, or "" if none was found.
        sweeps, at_edge: At how many (N, D) several values were tried, and in how many of those the best run
            had the highest or the lowest.
        price, missed: The extra loss at the value `missed`, which is the worse of half and double the best.
            On a linear scale it is a quarter of the tried range away.
        regret: The extra loss to expect at this value, given that the true best may lie elsewhere.
        edge: "highest" or "lowest" if the best value lies at that end of what was tried, and else "".
            The interval then reaches past that end.
        is_separable: False if the runs cannot tell its effect from that of size, so the value means little.
    """

    value: float
    low: float
    high: float
    formula: str
    sweeps: int
    at_edge: int
    price: float
    missed: float
    regret: float
    edge: str
    is_separable: bool


@dataclass(frozen=True, eq=False)
class InputSearch:
    """A search for the inputs with the lowest loss at one N and D.

    Attributes:
        low, high: The bounds that each input was given, or NaN. An input that is fixed has them equal.
        stays_near: Whether to keep to what was tried, wherever those bounds allow it.
    """

    effects: Effects
    params: float
    tokens: float
    low: Array
    high: Array
    stays_near: bool = True

    @classmethod
    def unbounded(cls, effects: Effects, params: float, tokens: float) -> "InputSearch":
        free = np.full(len(effects.space.names), np.nan)
        return cls(effects, params, tokens, free, free)

    @cached_property
    def logs(self) -> Array:
        return self.effects.space.logs(self.params, self.tokens)[None]

    def _tried_range(self, rows: int) -> tuple[Array, Array]:
        """Give each row's range of what was tried, moved to this N and D for a setting that drifts."""
        space, main = self.effects.space, self.effects.main
        ends = [np.tile(end(space.tried, axis=0), (rows, 1)) for end in (np.min, np.max)]
        if any(main.settings.drifts):
            for end, offsets in zip(ends, main.tried_offsets, strict=True):
                moved = main.settings.values(main.drift(self.logs, rows)[:, 0] + offsets)
                np.copyto(space.split(end)[0], moved, where=main.settings.drifts)
        return ends[0], ends[1]

    def limits(self, rows: int) -> tuple[Array, Array]:
        """Give the lowest and the highest value that the search may take, for each row."""
        space, (low, high) = self.effects.space, self._tried_range(rows)
        is_weight = np.arange(len(space.names)) >= len(space.settings)
        if not self.stays_near:
            # A setting has no natural end, so it goes only as far as its bounds were given.
            low, high = (
                np.where(is_weight, 0, np.fmin(low, self.low)),
                np.where(is_weight, 1, np.fmax(high, self.high)),
            )
        low, high = (np.fmin(np.fmax(end, self.low), self.high) for end in (low, high))
        # Where the tried weights cannot make up a mixture within the bounds, they give way.
        if low[0, is_weight].sum() > space.varied_share:
            low = np.where(is_weight, np.nan_to_num(self.low), low)
        if high[0, is_weight].sum() < space.varied_share:
            high = np.where(is_weight, np.nan_to_num(self.high, nan=1), high)
        return low, high

    def widened(self, share: float) -> "InputSearch":
        """Let the search pass each end of what was tried by a share of that range, within its bounds."""
        space, (low, high) = self.effects.space, (end[0] for end in self.limits(1))
        steps = share * np.array([-1, 1])
        ends = np.clip([low, high] + steps[:, None] * (high - low), 0, 1)
        for at, axis in enumerate(space.axes):
            positions = axis.position(np.array([low[at], high[at]]))
            ends[:, at] = axis.value(positions + steps * np.ptp(positions))
        if sparsity := self.effects.sparsity:
            at = space.names.index(sparsity.name)
            ends[:, at] = np.clip(ends[:, at], *sparsity.domain)
        low, high = np.fmin(np.fmax(ends, self.low), self.high)
        return replace(self, low=low, high=high, stays_near=False)

    @cached_property
    def _neighbours(self) -> tuple[Array, float]:
        """The square roots of some tried mixtures, and the furthest that one lies from the next."""
        space = self.effects.space
        distinct = np.unique(space.split(space.tried)[1], axis=0)
        roots = np.sqrt(distinct[evenly_spaced(len(distinct), _NEIGHBOURS)])
        return roots, float(np.sort(_distances(roots, roots), axis=1)[:, 1].max())

    def _objective(self, values: Array) -> Array:
        excess = self.effects.excess(values, self.logs, len(values))
        if not (self.stays_near and self.effects.space.domains):
            return excess
        # Within the range of each weight there are still mixtures that are like none that was tried.
        roots, radius = self._neighbours
        nearest = _distances(np.sqrt(self.effects.space.split(values)[1]), roots).min(axis=-1)
        return np.asarray(excess + 10 * np.maximum(nearest - radius, 0) ** 2)

    def _solve(self, start: Array, limits: tuple[Array, Array], is_one_law: bool = False) -> Array:
        """Search from each row of `start`: in the draw of that number, or always in the best fit."""

        def objective(values: Array) -> Array:
            if is_one_law:
                return self._objective(values.reshape(1, -1, values.shape[-1])).reshape(values.shape[:2])
            return self._objective(values)

        space = self.effects.space
        low, high = (np.broadcast_to(each, start.shape) for each in limits)
        best = np.where(
            np.arange(start.shape[1]) < len(space.settings),
            best_settings(objective, start, space.axes, low, high),
            start,
        )
        if space.domains:
            settings, weights = space.split(best)

            def of_mixtures(mixtures: Array) -> Array:
                return objective(
                    np.concatenate([settings[:, None] + 0 * mixtures[..., :1], mixtures], axis=-1)
                )

            weights[:] = best_mixture(
                of_mixtures, weights, space.split(low)[1][0], space.split(high)[1][0], space.varied_share
            )
            # The search nears a weight of zero without reaching it.
            weights[(weights < _NO_WEIGHT) & (space.split(low)[1] == 0)] = 0
        return best

    @cached_property
    def best(self) -> Array:
        """The best fit's inputs. A setting that was always a whole number stays one."""
        effects, space = self.effects, self.effects.space
        tried = effects.follow(space.tried, space.tried_logs, self.logs).reshape(space.tried.shape)
        starts = tried[self._objective(tried[None])[0].argsort()[: _STARTS if space.domains else 1]]
        starts = np.vstack([starts, tried.mean(axis=0)])
        found = self._solve(starts, (limits := self.limits(1)), is_one_law=True)
        best = found[self._objective(found[None])[0].argmin()]
        for at, axis in enumerate(space.axes):
            least, most = np.ceil(limits[0][0, at]), np.floor(limits[1][0, at])
            if axis.is_whole and least <= most:
                best[at] = np.clip(best[at].round(), least, most)
        return np.asarray(best)

    def draws(self, level: float) -> Array:
        """Give the `optima` of enough rows for an interval at this level."""
        return self.optima(
            min(max(_LEAST_ROWS, round(_ROWS_OUTSIDE / (1 - level))), self.effects.main.draws) + 1
        )

    def optima(self, rows: int) -> Array:
        """Give the best inputs in the best fit and in the first draws."""
        found = self._solve(np.tile(self.best, (rows, 1)), self.limits(rows))
        return np.vstack([self.best, found[1:]])

    def describe(
        self, draws: Array, observed: Array, loss: float, level: float, capped: int | None = None
    ) -> dict[str, TunedSetting]:
        """Describe each input that is free.

        Args:
            draws: The best inputs in each row.
            observed: The loss of each run that was tried.
            loss: The loss that is expected with the best inputs.
            level: The share that the intervals hold.
            capped: The number of an input whose draws were chosen under a limit that this search lacks.
        """
        space, best, tuned = self.effects.space, draws[0], {}
        tried = self._tried_range(len(draws))
        edges = {
            at: self._edge(draws[:, at], tried[0][:, at], tried[1][:, at], at)
            for at in np.flatnonzero(self.low != self.high).tolist()
        }
        # Draws that all stop at an edge would make that value look sure, so they are let past it.
        beyond = self.widened(_PAST_EDGE).optima(len(draws)) if any(edges.values()) else draws
        for at, edge in edges.items():
            optima = beyond if edge and at != capped else draws
            name, value, (_, low, high) = space.names[at], best[at], interval(optima[:, at], level)
            low, high = min(low, value), max(high, value)
            if at < len(space.axes) and space.axes[at].is_whole:
                low, high = low.round(), high.round()
            if is_tied := name in space.tied_to_scale:
                low, high = min(low, tried[0][0, at]), max(high, tried[1][0, at])
            misses = self._misses(best, at)
            prices = loss * np.expm1(
                self._excess(space.with_value(best[None], at, misses), 1)[0] - self._excess(best, 1)[0]
            )
            own = self._excess(optima[:, None], len(draws))
            regret = self._excess(space.with_value(optima[:, None], at, best[[at]]), len(draws)) - own
            tuned[name] = TunedSetting(
                float(value), float(low), float(high), "" if is_tied else self._formula(best, at),
                *_count_sweeps(space, observed, at),
                price=max(float(prices.max()), 0.0), missed=float(misses[prices.argmax()]),
                regret=loss * float(np.expm1(np.maximum(regret[1:], 0).mean())),
                edge="" if is_tied else edge,
                is_separable=not is_tied,
            )  # fmt: skip
        return tuned

    def _excess(self, values: Array, rows: int) -> Array:
        return self.effects.excess(np.atleast_2d(values), self.logs, rows)

    def _misses(self, best: Array, at: int) -> Array:
        space, (low, high) = self.effects.space, (end[0, at] for end in self._tried_range(1))
        misses = best[at] * np.array([0.5, 2])
        if at < len(space.axes) and (axis := space.axes[at]).scale == "tail":
            misses = 1 - (1 - best[at]) * np.array([2, 0.5])
        elif not best[at] or (at < len(space.axes) and axis.scale == "linear"):
            misses = best[at] + (high - low) * np.array([-0.25, 0.25])
        if at < len(space.axes) and axis.is_whole:
            misses = np.array([np.floor(misses[0]), np.ceil(misses[1])])
        return np.asarray(np.clip(misses, min(low, best[at]), max(high, best[at])))

    def _edge(self, found: Array, lowest: Array, highest: Array, at: int) -> str:
        """Name the end of the tried range past which the best value may lie, given each row's best."""
        space, sparsity = self.effects.space, self.effects.sparsity
        is_weight = at >= len(space.axes)
        # Nothing better lies past a bound that was asked for, or past either position of a switch.
        if np.isclose(found[0], [self.low[at], self.high[at]], rtol=1e-3, atol=0).any() or (
            not is_weight and space.axes[at].is_switch
        ):
            return ""
        place, near = (np.asarray, _SAME_WEIGHT) if is_weight else (space.axes[at].position, _SAME_POSITION)
        is_low, is_high = place(found) < place(lowest) + near, place(found) > place(highest) - near
        for name, end, here, opposite in (
            ("lowest", lowest[0], is_low, is_high),
            ("highest", highest[0], is_high, is_low),
        ):
            # Nothing lies beyond a weight of 0 or 1, or beyond a dense model.
            if is_weight and not _SLIGHT_WEIGHT < end < space.varied_share - _SLIGHT_WEIGHT:
                continue
            if sparsity and (sparsity.name, sparsity.dense) == (space.names[at], end):
                continue
            # An input that hardly matters has draws at both ends.
            if (here[0] or here.mean() > _AT_EDGE) and opposite.mean() < here.mean() / 4 + 1e-9:
                return name
        return ""

    def _formula(self, best: Array, at: int) -> str:
        space, main = self.effects.space, self.effects.main
        if at >= len(space.axes) or space.axes[at].scale != "log" or not main.settings.drifts[at]:
            return ""
        # A rule has an exponent for each scale that varies, and the sweeps must have measured them all.
        if space.is_guess(np.full(space.tried.shape, np.nan), space.tried_logs)[:, at].any():
            return ""
        powers = main.best[4 * at : 4 * at + 2] * space.axes[at].half_range * (space.ranges > 0)
        powers = powers.round(3)
        factor = best[at] / self.params ** powers[0] / self.tokens ** powers[1]
        terms = "".join(f"·{symbol}^{power:.3f}" for symbol, power in zip("ND", powers, strict=True) if power)
        return terms and f"{factor:.4g}{terms}"


def _distances(roots: Array, others: Array) -> Array:
    """Give the distance between the square roots of mixtures, which is Hellinger's but for a factor."""
    squares = (roots**2).sum(axis=-1, keepdims=True) + (others**2).sum(axis=-1) - 2 * roots @ others.T
    return np.asarray(np.sqrt(np.maximum(squares, 0)))


def _count_sweeps(space: InputSpace, loss: Array, at: int) -> tuple[int, int]:
    """Count the (N, D) at which an input took several values, and those whose best had the first or last."""
    values = space.tried[:, at]
    levels = (space.axes[at].position(values) if at < len(space.axes) else values).round(2)
    means = pd.Series(loss).groupby([space.cell, space.recipe, levels]).mean().droplevel(1).reset_index()
    cells = means.set_axis(["cell", "level", "loss"], axis=1).sort_values("loss").groupby("cell")["level"]
    winner, lowest, highest = cells.first(), cells.min(), cells.max()
    is_swept = highest - lowest > 1.5 * _SAME_POSITION
    return int(is_swept.sum()), int((is_swept & ((winner == lowest) | (winner == highest))).sum())


def tune_settings(fit: FittedLaw, run: Mapping[str, float]) -> dict[str, TunedSetting]:
    """Suggest each of the `TUNED_SETTINGS` that the study swept, and that is not an input of its law."""
    if (sweep := _fit_sweep(fit)) is None:
        return {}
    effects, observed = sweep
    search = InputSearch.unbounded(effects, run["params"], run["tokens"])
    tuned = search.describe(search.draws(run["level"]), observed, run["loss"], run["level"])
    return {name: each for name, each in tuned.items() if name not in fit.settings.input_names}


# A report makes several plans from one fit.
@lru_cache(maxsize=1)
def _fit_sweep(fit: FittedLaw) -> tuple[Effects, Array] | None:
    """Fit the effect of the swept settings, with the runs that lost their sweeps."""
    rows, inputs = measured_rows(fit.points, ["", NOT_BEST_SETTING]), fit.settings.input_names
    known = {
        name: pd.to_numeric(rows[name], errors="coerce")
        for name in TUNED_SETTINGS
        if name in rows and name not in inputs
    }
    names = [name for name, values in known.items() if _is_swept(rows, values)]
    if "batch_tokens" in (*names, *inputs) and "batch_size" in names:
        names.remove("batch_size")
    if not names or (rows["left_out"] == "").all():
        return None
    rows = rows.assign(**known).query(" and ".join(f"{name} > 0" for name in names))
    if rows.empty:
        return None
    sample = Sample.of(rows, (*names, *inputs))
    space = InputSpace.of(sample.inputs, sample.loss, (*names, *fit.settings.inputs), fit.settings.mixture)
    effects = Effects.fit(
        space, {"loss": sample.loss}, np.ones(1), None, fit.settings.draws, fit.settings.seed
    )
    return effects, sample.loss


def _is_swept(rows: pd.DataFrame, values: pd.Series) -> bool:
    cells = values.where(values > 0).groupby([rows["params"], (np.log(rows["tokens"]) / 0.02).round()])
    return bool((cells.max() > 1.02 * cells.min()).sum() >= _LEAST_SWEEPS)
