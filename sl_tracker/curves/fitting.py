"""`fit_curves`: fits the curve law, and the process that describes its residuals."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import cholesky
from scipy.linalg.lapack import dtrtri

from sl_tracker.curves.constants import LEARNT, CurveConstants
from sl_tracker.curves.form import Coefficients, Form, Positions
from sl_tracker.curves.law import CurveLaw, Group, PeakRates
from sl_tracker.curves.residuals import covariance, estimate_spreads, kernels
from sl_tracker.curves.schedules import Schedule
from sl_tracker.curves.table import Curve, Schedules, split_curves
from sl_tracker.errors import TooFewPoints
from sl_tracker.fitting.solver import Problem, solve
from sl_tracker.numerics import Array, number_groups
from sl_tracker.points.curves import check_curves
from sl_tracker.points.table import one_study
from sl_tracker.sources.reading import Reading
from sl_tracker.sources.tables import TableSource

_FEWEST_EVALUATIONS = 8
# Neighbouring evaluations are pooled into cells, and a group of runs has about this many. The cost of a
# group is cubic in its cells, so a large study is split into several.
_GROUP_CELLS = 600
# A cell spans between these lengths of a curve, where a unit is a factor of e in steps or a third of a decay.
_CELL_LENGTHS = np.geomspace(0.05, 0.5, 11)
# A curve whose rate goes up and down all the time is shortened to this length.
_LONGEST = 30
# This many of a cell's evaluations are enough to average their noise.
_POOLED = 9
# A run whose log loss is typically this far from the first, robust fit does not belong with the others.
_STRAY = 0.2


class _Cells(NamedTuple):
    at: Positions
    log_loss: Array

    def take(self, rows: np.ndarray) -> "_Cells":
        return _Cells(self.at.take(rows), self.log_loss[rows])


def fit_curves(
    curves: TableSource,
    schedules: Schedules | None = None,
    *,
    study: str | None = None,
) -> CurveLaw:
    """Fit the loss at every step as a function of the size and the history of the learning rate.

    Args:
        curves: A row for each evaluation, with `run`, `params`, `step`, `tokens` and `loss`. The decay
            branches of a trunk share its `run`, and each has a label in `branch`. The path of such a table,
            or of logs, serves too.
        schedules: For each run, the learning rate of every update or a
            `Schedule`. The others take theirs from the column `lr`, which is interpolated between rows.
        study: Which to fit, if the column `study` has several.

    Returns:
        The law, whose `predict` forecasts any schedule.

    Raises:
        TooFewPoints: There are fewer than 8 evaluations.
        InputError: A column or a run's learning rates are missing or wrong.

    Example:
        >>> law = sl_tracker.fit_curves("ladder_curves.csv")
    """
    curves = Reading(curves).curves if isinstance(curves, str | os.PathLike) else curves
    return fit_split_curves(
        split_curves(one_study(check_curves(curves).assign(left_out=""), study), schedules)
    )


def fit_split_curves(curves: Sequence[Curve], constants: CurveConstants = LEARNT) -> CurveLaw:
    """Fit curves that already have their schedules."""
    sound, left_out = _sound_curves(curves)
    numbers = {run: number for number, run in enumerate(dict.fromkeys(curve.trunk for curve in sound))}
    peaks = PeakRates.of(sound)
    evaluations, cell = _evaluations(sound, numbers, peaks)
    at = evaluations.at
    form = Form(float(np.quantile(evaluations.log_loss, 0.02)), at.size.max(), at.progress.max())
    fitter = _Fitter(form, *np.array([constants.priors[name] for name in Coefficients._fields]).T)

    middles = np.flatnonzero(np.diff(cell, prepend=-1)) + np.bincount(cell) // 2
    theta = fitter.rough(evaluations.take(middles))
    misses = pd.Series(evaluations.log_loss - form.parts(theta, at).log_loss)
    is_late = at.step >= pd.Series(at.step).groupby(at.run).transform("median")
    typical = misses[is_late].groupby(at.run[is_late]).median()
    strays = typical.index[typical > max(_STRAY, 8 * typical.abs().median())]
    if len(strays):
        names = [run for run, number in numbers.items() if number in strays]
        law = fit_split_curves([curve for curve in curves if curve.trunk not in names], constants)
        law.left_out.update(dict.fromkeys(names, "its loss is far above that of the other runs"))
        return law

    # A cell is its middle evaluation with the median of the cell's misses, which a spike does not move.
    pooled = misses.groupby(cell).median().to_numpy() - misses.to_numpy()[middles]
    # A median averages noise less well than a mean.
    counts = np.maximum(np.bincount(cell) / 1.3, 1)
    cells = _Cells(at.take(middles)._replace(pooled=counts), evaluations.log_loss[middles] + pooled)
    theta, spreads, groups, theta_covariance = fitter.refine(theta, _grouped(cells), constants)
    return CurveLaw(
        sound, left_out, form, theta, theta_covariance, spreads, peaks, groups, numbers, constants
    )


def _sound_curves(curves: Sequence[Curve]) -> tuple[list[Curve], dict[str, str]]:
    sound, left_out = [], {}
    for curve in curves:
        kept, key = curve.before_divergence(), curve.run
        if not len(kept.steps):
            left_out[key] = "it has no loss that is a positive number"
            continue
        if kept.steps[-1] < curve.steps[-1]:
            left_out[key] = f"it diverged after step {kept.steps[-1]:,}"
        sound.append(kept)
    if (count := sum(len(curve.steps) for curve in sound)) < _FEWEST_EVALUATIONS:
        raise TooFewPoints(f"a curve law needs {_FEWEST_EVALUATIONS} evaluations, and there are {count}")
    return sound, left_out


def _evaluations(
    curves: Sequence[Curve], numbers: dict[str, int], peaks: PeakRates
) -> tuple[_Cells, np.ndarray]:
    """Place the evaluations that the fit needs, and number the cells that they fall in."""
    lengths = [_lengths_to_the_end(curve) for curve in curves]
    for width in _CELL_LENGTHS:
        if sum(len(np.unique(length // width)) for length in lengths) <= _GROUP_CELLS:
            break
    placed, losses, cells = [], [], []
    for curve, length in zip(curves, lengths, strict=True):
        cell = number_groups(length // width)
        counts = np.bincount(cell)
        stride = np.ceil(counts / _POOLED).astype(int)
        kept = (np.cumsum(counts)[cell] - 1 - np.arange(len(cell))) % stride[cell] == 0
        some, peak = curve.take(kept), peaks.excess(curve.params, curve.schedule.peak)
        size = np.log(curve.params)
        placed.append(
            Positions.of(
                some.schedule, some.steps, some.tokens, run=numbers[some.trunk], size=size, peak=peak
            )
        )
        losses.append(np.log(some.loss))
        cells.append(cell[kept])
    owners = np.repeat(np.arange(len(curves)), [len(cell) for cell in cells])
    return _Cells(Positions.join(placed), np.concatenate(losses)), number_groups(
        owners, np.concatenate(cells)
    )


def _lengths_to_the_end(curve: Curve) -> Array:
    """Measure along a curve, so that its cells are short where its loss changes fast."""
    schedule: Schedule = curve.schedule
    moved = np.cumsum(np.abs(np.diff(np.sqrt(schedule.at(curve.steps) / schedule.peak), prepend=0)))
    length = np.log(curve.steps) + 3 * moved
    return np.asarray((length[-1] - length) * _LONGEST / max(length[-1] - length[0], _LONGEST))


def _grouped(cells: _Cells) -> list[_Cells]:
    """Deal the runs out in order of size, so that each group has the whole range of sizes."""
    # A trunk with very many branches is dealt out in parts.
    part = pd.Series(cells.at.run).groupby(cells.at.run).cumcount().to_numpy() // _GROUP_CELLS
    unit = number_groups(cells.at.run, part)
    first = np.unique(unit, return_index=True)[1]
    count = min(-(-len(unit) // _GROUP_CELLS), len(first))
    group = np.argsort(np.argsort(-cells.at.size[first], kind="stable")) % count
    return [cells.take(group[unit] == each) for each in range(count)]


@dataclass(frozen=True)
class _Fitter:
    """Finds the likeliest coefficients under normal priors with these centres and widths."""

    form: Form
    centres: Array
    widths: Array

    def rough(self, cells: _Cells) -> Array:
        """Fit robustly, with little weight on the first steps and no regard for how residuals covary."""
        some = cells.take(np.arange(0, len(cells.log_loss), -(-len(cells.log_loss) // (2 * _GROUP_CELLS))))
        weights = 1 / (0.003 + 1.0 / some.at.area)
        return self._solve(self.centres, [some], [np.diag(weights)], delta=2.0)

    def refine(
        self, theta: Array, groups: Sequence[_Cells], constants: CurveConstants
    ) -> tuple[Array, Array, list[Group], Array]:
        """Estimate the spreads of the residuals and the coefficients in turn."""
        usual = np.array(list(constants.spreads.values()))
        spreads, (first, *others) = usual, groups
        extra: Array = np.zeros(len(first.log_loss))
        for _ in range(3):
            parts, slopes = self.form.linearised(theta, first.at)
            basis, scaled = kernels(first.at, parts, first.at, parts, constants), slopes * self.widths
            misses = first.log_loss - parts.log_loss + slopes @ (theta - self.centres)
            spreads, extra = estimate_spreads(basis, scaled @ scaled.T, misses, spreads, usual, extra)
            whiten = _whitener(covariance(basis, spreads, extra))
            theta = self._solve(theta, [first], [whiten])
        shapes, whitens = [parts], [whiten]
        for group in others:
            shapes.append(self.form.parts(theta, group.at))
            whitens.append(
                _whitener(covariance(kernels(group.at, shapes[-1], group.at, shapes[-1], constants), spreads))
            )
        if others:
            theta = self._solve(theta, groups, whitens)
        fitted = []
        for group, shape, whiten in zip(groups, shapes, whitens, strict=True):
            parts, slopes = self.form.linearised(theta, group.at)
            fitted.append(
                Group(group.at, shape, whiten, whiten @ (group.log_loss - parts.log_loss), whiten @ slopes)
            )
        # The groups share their largest residuals, so together they count as one.
        information = np.mean([group.slopes.T @ group.slopes for group in fitted], axis=0)
        return theta, spreads, fitted, np.linalg.inv(information + np.diag(self.widths**-2))

    def _solve(
        self, start: Array, groups: Sequence[_Cells], whitens: Sequence[Array], delta: float = np.inf
    ) -> Array:
        def residuals(thetas: Array) -> tuple[Array, Array]:
            rows = []
            for group, whiten in zip(groups, whitens, strict=True):
                parts, slopes = self.form.linearised(thetas[0], group.at)
                rows.append(whiten @ np.column_stack([parts.log_loss - group.log_loss, slopes]))
            joined = np.vstack(rows).T
            return joined[:1], joined[None, 1:]

        def prior(thetas: Array, _: np.ndarray) -> tuple[Array, Array, Array]:
            scores = (thetas - self.centres) / self.widths
            return (scores**2).sum(axis=1) / 2, scores / self.widths, np.diag(self.widths**-2)[None]

        low = self.centres - 8 * self.widths
        low[0] = 0
        problem = Problem(residuals, low, self.centres + 8 * self.widths, delta, prior)
        weights = np.full((1, sum(len(group.log_loss) for group in groups)), 1 / len(groups))
        return np.asarray(solve(problem, start[None], weights, steps=40, tolerance=1e-4)[0][0])


def _whitener(covariance: Array) -> Array:
    return np.asarray(dtrtri(cholesky(covariance, lower=True, check_finite=False), lower=True)[0])
