"""Looks for a step in the loss between earlier and later runs, as a bug fix or new data leaves.

A law absorbs much of such a step by bending, so its residuals hide it. The law is therefore fitted again with
a step at each likely place. Runs are put in order by their time where that is known, and by size, since a
ladder is climbed from the bottom.

A few lucky trunks, or a form that does not quite suit the runs, can look like a step. So the fits with and
without it are compared by how likely they make the losses, where both allow for those and for noise.
"""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

from sl_tracker.fitting.regression import Regression
from sl_tracker.fitting.sample import Sample
from sl_tracker.fitting.solver import Problem, solve
from sl_tracker.numerics import Array, evenly_spaced
from sl_tracker.points.schema import words_of
from sl_tracker.points.sizes import format_size
from sl_tracker.sources.cells import cell_texts
from sl_tracker.sources.formulas import as_times

_TIME = re.compile(r"(logged|created|started|finished)( at)?|(start|end) (time|date)|date|datetime|timestamp")
_LEAST_JUMP = 0.025
# A step must make the losses this many times as likely, on average over the places where it might be.
_LEAST_ODDS = 5
# A step that follows size could also come from lucky trunks, so it is clear only at these odds.
_CLEAR_ODDS = 20
# These are standard deviations in log loss: of a step, and the values that are tried for the noise of a
# point, for the offset that the points of a trunk share, and for a smooth bend.
_STEP = 0.06
_NOISES = np.geomspace(1e-4, 0.1, 25)
_OFFSETS = np.array([1e-5, 0.002, 0.005, 0.01, 0.02, 0.04])
_BENDS = np.array([1e-5, 0.003, 0.01, 0.03, 0.1])
# How common each of those offsets is taken to be.
_OFFSET_CHANCES = np.array([0.35, 0.3, 0.2, 0.08, 0.04, 0.03])
_MOST_GROUPS = 64
# Runs that scatter by twice the usual noise, even with the step, are not explained by it.
_MOST_SCATTER = 0.02
_SIDE = 3
_IMPORT_GAP = 0.005
_MOST_PLACES, _REFITS = 64, 2


class Jump(NamedTuple):
    """The later runs in words, and the relative change in their loss."""

    later: str
    change: float
    is_clear: bool
    # The formula that gives 1 for the later runs, or "" if they were told by their size.
    formula: str


def find_jump(plain: Regression, rows: pd.DataFrame) -> Jump | None:
    """Find the step that best explains the residuals, if one clearly does. `rows` holds each point's row."""
    sample = plain.sample
    freedom = sample.cell.max() - len(plain.best)
    if freedom < 4:
        return None
    # One size that is out of line is an outlier or a failed backtest, so each side must have two.
    places = [
        (words, formula, later)
        for words, formula, later in _places(plain, rows)
        if all(side.sum() >= _SIDE and np.ptp(sample.size[side]) for side in (later, ~later))
    ]
    if not places:
        return None
    # The law's linear approximation picks the places that are worth a fit.
    steps = np.array([later for *_, later in places], dtype=float)
    without, with_each = _log_likelihoods(plain, plain.best, steps)
    found = []
    for at in np.argsort(-with_each)[:_REFITS]:
        coefficients, height, scatter = _refit(plain, steps[at])
        found.append((_log_likelihoods(plain, coefficients, steps[[at]])[1][0], height, scatter, at))
    with_step, height, scatter, at = max(found)
    log_odds = with_step - without - np.log(len(places))
    if abs(height) < _LEAST_JUMP or log_odds < np.log(_LEAST_ODDS):
        return None
    words, formula, later = places[at]
    follows_size = not set(sample.size[later]) & set(sample.size[~later])
    # Very small models follow no power law, and a step between them and the rest mends only a part of that.
    if follows_size and scatter > _MOST_SCATTER:
        return None
    is_clear = not follows_size or log_odds > np.log(_CLEAR_ODDS)
    return Jump(words, float(np.expm1(height)), bool(is_clear), formula)


def _log_likelihoods(plain: Regression, coefficients: Array, steps: Array) -> tuple[float, Array]:
    """Give the log likelihood of the losses without a step, and with each of `steps`, up to one constant.

    The law is taken to be linear about `coefficients`, and what it could absorb is projected out. The heights
    of the offsets, the bends and the step are normal and are integrated out; their spreads are averaged over.
    """
    fitted, jacobian = (part[0] for part in plain.form.curve(coefficients[None]))
    offsets, bends = _offsets(plain.sample), _bends(plain.sample)
    columns = np.vstack([offsets, bends, steps, fitted - plain.form.log_loss]).T
    basis = np.linalg.qr(jacobian.T)[0]
    columns -= basis @ (basis.T @ columns)
    gram, count = columns.T @ columns, len(offsets) + len(bends)
    variance, freedom = _NOISES[:, None] ** 2, len(columns) - basis.shape[1]
    terms = []
    for (offset, chance), bend in product(zip(_OFFSETS, _OFFSET_CHANCES, strict=True), _BENDS):
        spreads = np.repeat([offset, bend], [len(offsets), len(bends)])
        powers, directions = np.linalg.eigh(gram[:count, :count] * np.outer(spreads, spreads))
        powers, along = powers.clip(0), (directions.T * spreads) @ gram[:count, count:]
        # These are products of the steps and the residuals under the inverse covariance, for each noise.
        own = (gram.diagonal()[count:] - (1 / (powers + variance)) @ along**2) / variance
        cross = (gram[-1, count:-1] - (along[:, -1] / (powers + variance)) @ along[:, :-1]) / variance
        volume = freedom * np.log(variance) + np.log1p(powers / variance).sum(axis=1, keepdims=True)
        without = np.log(chance) - (own[:, -1:] + volume) / 2
        precision = own[:, :-1].clip(0) + _STEP**-2
        gain = (cross**2 / precision - np.log(precision * _STEP**2)) / 2
        terms.append(np.hstack([without, without + gain]))
    total = np.logaddexp.reduce(np.vstack(terms), axis=0)
    return float(total[0]), total[1:]


def _offsets(sample: Sample) -> Array:
    """Mark the points that may be lucky together: those of a trunk, or of a size if trunks are many."""
    has_trunks = sample.trunk.max() + 1 < min(len(sample), _MOST_GROUPS)
    group = (
        sample.trunk if has_trunks else sample.size * _MOST_GROUPS // max(sample.size.max() + 1, _MOST_GROUPS)
    )
    return np.asarray(group == np.unique(group)[:, None], dtype=float)


def _bends(sample: Sample) -> Array:
    """Give smooth terms in log N and log D, each with a spread of 1 where it varies."""
    x, y = (logs - logs.mean() for logs in np.log([sample.params, sample.tokens]))
    bends = np.array([x * x, x * y, y * y, x**3])
    return np.asarray(bends / (bends.std(axis=1, keepdims=True) + 1e-6))


def _places(plain: Regression, rows: pd.DataFrame) -> Iterator[tuple[str, str, np.ndarray]]:
    """Give each way to part the runs into earlier and later ones."""
    sample = plain.sample
    for size in evenly_spaced(sample.size.max(), _MOST_PLACES) + 1:
        later = sample.size >= size
        yield f"those of {format_size(sample.params[later].min())} parameters and more", "", later
    for name in map(str, rows):
        if not _TIME.fullmatch(" ".join(words_of(name))):
            continue
        is_number = rows[name].dtype.kind in "fiu"
        times = rows[name].to_numpy(float, na_value=np.nan) if is_number else as_times(cell_texts(rows[name]))
        if not np.isfinite(times).all() or len(starts := np.unique(times)) < 2:
            continue
        gaps = np.diff(starts)
        # An import spaces its rows a millisecond apart, which gives only their order in the table.
        is_imported = name == "logged_at" and np.median(gaps) < _IMPORT_GAP
        starts = starts[1:][gaps > 1] if is_imported else starts[1:]
        for start in starts[evenly_spaced(len(starts), _MOST_PLACES)].tolist() if len(starts) else ():
            first = int(np.argmax(times == start))
            least = repr(start) if is_number else _date(start)
            when = _date(start // 1) if name == "logged_at" else least
            words = f"those from {when} on by {name!r}, beginning with {rows['run'].iloc[first]},"
            yield words, f"{name}>={least}", times >= start


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().removesuffix("T00:00:00+00:00")


def _refit(plain: Regression, step: Array) -> tuple[Array, float, float]:
    """Fit the law plus a multiple of `step` to the log loss.

    The result is the law's coefficients, that multiple, and the standard deviation of what is left.
    """
    form = plain.form

    def residuals(parameters: Array) -> tuple[Array, Array]:
        fitted, jacobian = form.curve(parameters[:, :-1])
        extra = np.broadcast_to(step, (len(parameters), 1, len(step)))
        return fitted + parameters[:, -1:] * step - form.log_loss, np.concatenate([jacobian, extra], axis=1)

    problem = Problem(residuals, np.append(form.low, -1), np.append(form.high, 1))
    start = np.append(plain.best, 0)[None]
    found = solve(problem, start, np.ones((1, len(step))), steps=60, tolerance=1e-5)[0][0]
    return found[:-1], float(found[-1]), float(residuals(found[None])[0].std())
