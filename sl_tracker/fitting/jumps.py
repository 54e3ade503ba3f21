"""Looks for a step in the loss between earlier and later runs, as a bug fix or new data leaves.

A law absorbs much of such a step by bending, so its residuals hide it. The law is therefore fitted again with
a step at each likely place. Runs are put in order by their time where that is known, and by size, since a
ladder is climbed from the bottom.
"""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
import pandas as pd

from sl_tracker.fitting.regression import Regression
from sl_tracker.fitting.solver import Problem, solve
from sl_tracker.numerics import Array, evenly_spaced
from sl_tracker.points.schema import words_of
from sl_tracker.points.sizes import format_size
from sl_tracker.sources.cells import cell_texts
from sl_tracker.sources.formulas import as_times

_TIME = re.compile(r"(logged|created|started|finished)( at)?|(start|end) (time|date)|date|datetime|timestamp")
_LEAST_JUMP = 0.025
# The step must remove this share of the squared residuals, and be this many standard errors high.
_EXPLAINED, _STANDARD_ERRORS = 0.5, 5
_SIDE = 3
_IMPORT_GAP = 0.005
_MOST_PLACES, _REFITS = 64, 4


class Jump(NamedTuple):
    """The later runs in words, and the relative change in their loss."""

    later: str
    change: float
    # A step that follows size could also come from lucky trunks, or from a recipe that suits some sizes.
    follows_size: bool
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
    # A linear approximation picks the places that are worth a fit.
    jacobian = plain.form.curve(plain.best[None])[1][0].T
    basis = np.linalg.qr(jacobian)[0]
    steps = np.array([later for *_, later in places], dtype=float)
    steps -= steps @ basis @ basis.T
    gains = (steps @ plain.errors) ** 2 / ((steps**2).sum(axis=1) + 1e-9)
    likely = [places[at] for at in np.argsort(-gains)[:_REFITS]]
    fits = [_refit(plain, later[None].astype(float)) for *_, later in likely]
    best = int(np.argmin([squares for squares, _ in fits]))
    (words, formula, later), (squares, heights) = likely[best], fits[best]
    if abs(heights[0]) < _LEAST_JUMP:
        return None
    # A form that does not quite suit the runs leaves a smooth bend, which a step must clearly beat.
    x, y = (logs - logs.mean() for logs in np.log([sample.params, sample.tokens]))
    smooth = min(_refit(plain, bend[None])[0] for bend in (x * y, y * y, x * x))
    is_clear = (
        squares < (1 - _EXPLAINED) * smooth and (smooth - squares) * freedom > _STANDARD_ERRORS**2 * squares
    )
    follows_size = not set(sample.size[later]) & set(sample.size[~later])
    return Jump(words, float(np.expm1(heights[0])), follows_size, formula) if is_clear else None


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


def _refit(plain: Regression, terms: Array) -> tuple[float, Array]:
    """Fit the law plus multiples of `terms` to the log loss. Give the sum of squares and those multiples."""
    form, count = plain.form, len(plain.best)

    def residuals(parameters: Array) -> tuple[Array, Array]:
        fitted, jacobian = form.curve(parameters[:, :count])
        extra = np.broadcast_to(terms, (len(parameters), *terms.shape))
        return fitted + parameters[:, count:] @ terms - form.log_loss, np.concatenate(
            [jacobian, extra], axis=1
        )

    bound = np.ones(len(terms))
    problem = Problem(residuals, np.append(form.low, -bound), np.append(form.high, bound))
    start = np.append(plain.best, 0 * bound)[None]
    found, value = solve(problem, start, np.ones((1, len(plain.sample))), steps=60, tolerance=1e-5)
    return float(value[0]), found[0, count:]
