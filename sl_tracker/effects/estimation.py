"""Fits the response of one loss to the further inputs, and cross-validates it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from sl_tracker.effects.evidence import Fitted, Group, regress
from sl_tracker.effects.response import Response, Terms
from sl_tracker.effects.space import InputSpace
from sl_tracker.effects.terms import SettingsTerm
from sl_tracker.numerics import Array, number_groups

# Each (N, D) may depart from the smooth trend on its own, unless that would take more parameters than this.
_MOST_DEPARTURES = 80
# A sweep at more (N, D) than this takes the smooth trend too, which bounds the time.
_MOST_LEVELS = 200
# A setting's best value is bracketed if it lies within the range tried for this share of the runs.
_BRACKETED = 0.25
# One that lies further out may move too, if it is within this position, and the curvature is this many
# standard errors above zero.
_NEAR, _SURE = 2.5, 3
# Cross-validation hides a fifth of the tried inputs at a time, and stops once it has forecast enough runs.
_FOLDS, _ENOUGH_HIDDEN, _VALIDATION_DRAWS = 5, 100, 200
# Intervals are widened until this share of those runs lies within the interval of the same level.
_CALIBRATED, _MOST_WIDENING = 0.9, 4.0
# This is what `InputSpace.logs` gives in the middle of the runs.
MIDDLE = np.zeros((1, 6))


def fit_response(space: InputSpace, loss: Array, draws: int = 0, seed: int = 0) -> Response:
    """Fit the effect of the inputs together with a flexible trend in N and D, which is then discarded."""
    rows = space.informs
    observed = np.log(loss[rows]) - np.log(loss[rows]).mean()
    trend, trend_groups = _levels(space)
    settings, drift_rates = _locate_curves(space, observed, trend, trend_groups)
    terms = Terms(space, settings)
    tilts, free_tilts, tilt_groups = _tilts(space, settings, drift_rates)
    linear, groups = np.hstack([trend, tilts]), [*terms.groups, *trend_groups, *tilt_groups]
    width = sum(group.size for group in terms.groups)

    def model(parameters: Array) -> Fitted:
        effect, jacobian = terms.linearized(parameters[:width])
        fitted = effect[rows] + linear @ parameters[width:]
        return Fitted(fitted, np.hstack([jacobian[rows], linear]), _above_best(space, effect[rows]))

    level = _ridge(trend, observed, np.ones(len(observed)))
    start = terms.start(drift_rates, observed - trend @ level)
    posterior = regress(
        model,
        observed,
        groups,
        np.r_[start, level, np.zeros(tilts.shape[1])],
        number_groups(space.repeat[rows]),
    )
    jacobian = terms.linearized(posterior.best[:width])[1][rows]
    covariance = posterior.covariance(np.hstack([jacobian, trend, free_tilts]))[:width, :width]
    # A new (N, D) has a tilt of its own, like those of the runs.
    for slope, spread in zip(
        settings.slopes, posterior.spreads[len(groups) - len(tilt_groups) :], strict=False
    ):
        covariance[slope, slope] += spread**2
    weights = np.full(len(loss), np.median(posterior.weights))
    weights[rows] = posterior.weights
    response = Response(
        space,
        settings,
        posterior.best[:width],
        _square_root(covariance),
        posterior.noise,
        0,
        weights,
    )
    best = response.excess(response.follow(space.tried, space.tried_logs, MIDDLE), MIDDLE)[0].argmin()
    return replace(response, reference=int(best), draws=draws, seed=seed)


def cross_validate(space: InputSpace, loss: Array) -> tuple[Array, float]:
    """Forecast runs whose inputs the fit did not see, and find the factor by which its intervals fall short.

    Returns:
        Each run's forecast, which is NaN if it was not hidden, and a factor of at least 1.
    """
    forecasts, ratios, trend = np.full(len(loss), np.nan), [np.zeros(0)], _trend(space)[0]
    for fold in range(_FOLDS):
        is_known = space.recipe % _FOLDS != fold
        if np.isfinite(forecasts).sum() >= _ENOUGH_HIDDEN or is_known.mean() < 2 / 3:
            continue
        known = space.where(is_known)
        # Past the end of a curve the intervals widen by a rule of their own.
        settings, seen = space.split(space.tried)[0], space.split(known.tried)[0]
        hidden = ~is_known & ((settings >= seen.min(axis=0)) & (settings <= seen.max(axis=0))).all(axis=1)
        if not hidden.any():
            continue
        response = fit_response(known, loss[is_known], _VALIDATION_DRAWS)
        adjusted = np.log(loss[is_known]) - response.excess(known.tried, known.tried_logs)[0]
        smooth = (
            trend @ _ridge(trend[is_known], adjusted - adjusted.mean(), response.weights) + adjusted.mean()
        )
        # What the trend misses at an N and D, the hidden runs there share.
        missed, weight = (
            np.bincount(space.cell[is_known], response.weights * each, len(loss))
            for each in (adjusted - smooth[is_known], 1)
        )
        level = (smooth + space.is_sweep * (missed / (weight + 1e-300))[space.cell])[hidden]
        logs = known.logs(*np.exp(space.log_scales[hidden].T))
        draws = level + response.forecast(space.tried[hidden], logs, _VALIDATION_DRAWS + 1)
        forecasts[hidden] = np.exp(draws[0])
        widths = np.quantile(np.abs(draws[1:] - draws[0]), _CALIBRATED, axis=0)
        ratios.append(np.abs(np.log(loss[hidden]) - draws[0]) / widths)
    every = np.concatenate(ratios)
    return forecasts, float(
        np.clip(np.quantile(every, _CALIBRATED), 1, _MOST_WIDENING)
    ) if every.size else 1.0


def _ridge(columns: Array, values: Array, weights: Array) -> Array:
    weighted = columns.T * weights / weights.mean()
    return np.linalg.solve(weighted @ columns + 1e-3 * np.eye(len(weighted)), weighted @ values)


def _levels(space: InputSpace) -> tuple[Array, list[Group]]:
    """Give the columns that stand for N and D, in the runs that show the effect.

    In a sweep each (N, D) has a free level. A smooth trend would leave some misfit, and the effect would
    change with scale to make up for it.
    """
    if space.is_sweep and (cell := _informing_cells(space)).max() < _MOST_LEVELS:
        return np.eye(cell.max() + 1)[cell], [Group(int(cell.max()) + 1, 1.0, is_fixed=True)]
    trend, groups = _trend(space)
    return trend[space.informs], groups


def _informing_cells(space: InputSpace) -> np.ndarray:
    return number_groups(space.cell[space.informs])


def _trend(space: InputSpace) -> tuple[Array, list[Group]]:
    """Give the columns of a quartic in log N and log D, and of a departure from it for each (N, D)."""
    scaled = (space.tried_logs[:, :2] / np.maximum(space.ranges, 1e-9))[:, space.ranges > 0]
    columns, groups = [], []
    for degree, spread in enumerate((1.0, 0.3, 0.03, 0.01, 0.003)):
        powers = [each for each in product(range(5), repeat=scaled.shape[1]) if sum(each) == degree]
        columns += [np.prod(scaled**each, axis=1) for each in powers]
        groups.append(Group(len(powers), spread, is_fixed=degree < 2))
    cells = _cell_columns(space.cell, 1)
    return np.column_stack([*columns, cells]), [*groups, Group(cells.shape[1], 0.003)]


def _tilts(space: InputSpace, settings: SettingsTerm, drift_rates: Array) -> tuple[Array, Array, list[Group]]:
    """Let each (N, D) tilt each setting's curve, so that many runs at few sizes do not feign a sure trend.

    The tilts are discarded, so the best fit takes the first columns, which can hold no trend in N and D. Its
    uncertainty takes the second, which can.
    """
    cells, count = _cell_columns(_informing_cells(space), len(space.settings)), len(space.settings)
    if not count or not cells.size:
        return cells[:, :0], cells[:, :0], []
    logs = space.tried_logs[space.informs, :2]
    offsets = settings.positions(space.tried[space.informs]) - settings.centres - logs @ drift_rates.T
    plane = np.c_[np.ones(cells.shape[1]), logs[cells.argmax(axis=0)]]
    level = cells - cells @ plane @ np.linalg.pinv(plane, rcond=0.02)
    first, second = (np.hstack([kind * each[:, None] for each in offsets.T]) for kind in (level, cells))
    return first, second, [Group(cells.shape[1], 0.001)] * count


def _cell_columns(cell: np.ndarray, copies: int) -> Array:
    count = int(cell.max()) + 1
    is_useful = 2 < count <= min(len(cell) / 2, _MOST_DEPARTURES / max(copies, 1))
    return np.asarray(cell[:, None] == np.arange(count * is_useful), dtype=float)


def _locate_curves(
    space: InputSpace, observed: Array, trend: Array, trend_groups: Sequence[Group]
) -> tuple[SettingsTerm, Array]:
    """Find roughly where each setting is best and how that moves, from parabolas that tilt with N and D."""
    rows, count = space.informs, len(space.settings)
    logs = space.tried_logs[rows, :2]
    if not count:
        return SettingsTerm((), (), (), (), ()), np.zeros((0, 2))
    positions = np.column_stack(
        [axis.position(values) for axis, values in zip(space.axes, space.tried[rows].T, strict=False)]
    )
    factors = np.concatenate(
        [positions[:, :, None] ** [0, 1], np.repeat(logs[:, None], count, axis=1)], axis=-1
    )
    parabolas = (positions[:, :, None] * factors).reshape(len(logs), -1)
    columns = np.hstack([parabolas, trend])

    def model(parameters: Array) -> Fitted:
        return Fitted(columns @ parameters, columns, _above_best(space, parabolas @ parameters[: 4 * count]))

    groups = [Group(2, 0.03), Group(2, 0.01)] * count
    posterior = regress(
        model,
        observed,
        [*groups, *trend_groups],
        np.zeros(columns.shape[1]),
        number_groups(space.repeat[rows]),
    )
    slope, curvature, *tilts = posterior.best[: 4 * count].reshape(count, 4).T
    centres, *rates = -np.array([slope, *tilts]) / (2 * np.maximum(curvature, 1e-9))
    distances = np.quantile(np.abs(centres + logs @ np.array(rates)), _BRACKETED, axis=0)
    levels = np.array([len(np.unique(each.round(2))) for each in positions.T])
    is_curved = curvature > _SURE * np.sqrt(np.diag(posterior.covariance(columns))[1 : 4 * count : 4])
    drifts = (distances < 1) & (levels > 2)
    shifts = drifts | ((distances < _NEAR) & is_curved)
    centres, drift_rates = centres * shifts, (np.array(rates) * shifts).T
    spans = np.maximum(np.abs(positions - centres - logs @ drift_rates.T).max(axis=0), 0.1)
    return SettingsTerm(
        space.axes, *(tuple(each.tolist()) for each in (shifts, drifts, centres, spans))
    ), drift_rates


def _above_best(space: InputSpace, effect: Array) -> Array:
    """Give each informing run's effect less the lowest at its N and D."""
    cell, lowest = space.cell[space.informs], np.full(len(space.cell), np.inf)
    np.minimum.at(lowest, cell, effect)
    return np.asarray(effect - lowest[cell])


def _square_root(covariance: Array) -> Array:
    spreads = np.sqrt(np.diag(covariance))
    correlation = covariance / np.outer(spreads, spreads)
    return np.asarray(spreads[:, None] * np.linalg.cholesky(correlation + 1e-10 * np.eye(len(spreads))))
