"""Looks for a step in the loss between earlier and later runs, as a bug fix or new data leaves.

A law absorbs much of such a step by bending, so its residuals hide it. The law is therefore fitted again with
a step at each likely place. Runs are put in order by their time where that is known, and by size, since a
ladder is climbed from the bottom.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from sl_tracker.fitting.regression import Regression
from sl_tracker.fitting.solver import Problem, solve
from sl_tracker.numerics import Array, evenly_spaced
from sl_tracker.points.schema import words_of
from sl_tracker.points.sizes import format_size

_TIME = re.compile(r"(logged|created|started|finished)( at)?|(start|end) (time|date)|date|datetime|timestamp")
_LEAST_JUMP = 0.025
# The step must remove this share of the squared residuals, and be this many standard errors high.
_EXPLAINED, _STANDARD_ERRORS = 0.5, 5
_SIDE = 3
_MOST_PLACES, _REFITS = 64, 4


class Jump(NamedTuple):
    """The later runs in words, and the relative change in their loss."""

    later: str
    change: float
    # A step that follows size could also come from lucky trunks, or from a recipe that suits some sizes.
    follows_size: bool


def find_jump(plain: Regression, rows: pd.DataFrame) -> Jump | None:
    """Find the step that best explains the residuals, if one clearly does. `rows` holds each point's row."""
    sample = plain.sample
    freedom = sample.cell.max() - len(plain.best)
    if freedom < 4:
        return None
    # One size that is out of line is an outlier or a failed backtest, so each side must have two.
    places = [
        (words, later)
        for words, later in _places(plain, rows)
        if all(side.sum() >= _SIDE and np.ptp(sample.size[side]) for side in (later, ~later))
    ]
    if not places:
        return None
    # A linear approximation picks the places that are worth a fit.
    jacobian = plain.form.curve(plain.best[None])[1][0].T
    basis = np.linalg.qr(jacobian)[0]
    steps = np.array([later for _, later in places], dtype=float)
    steps -= steps @ basis @ basis.T
    gains = (steps @ plain.errors) ** 2 / ((steps**2).sum(axis=1) + 1e-9)
    likely = [places[at] for at in np.argsort(-gains)[:_REFITS]]
    fits = [_refit(plain, later[None].astype(float)) for _, later in likely]
    best = int(np.argmin([squares for squares, _ in fits]))
    (words, later), (squares, heights) = likely[best], fits[best]
    if abs(heights[0]) < _LEAST_JUMP:
        return None
    # A form that does not quite suit the runs leaves a smooth bend, which a step must clearly beat.
    x, y = (logs - logs.mean() for logs in np.log([sample.params, sample.tokens]))
    smooth = min(_refit(plain, bend[None])[0] for bend in (x * y, y * y, x * x))
    is_clear = (
        squares < (1 - _EXPLAINED) * smooth and (smooth - squares) * freedom > _STANDARD_ERRORS**2 * squares
    )
    follows_size = not set(sample.size[later]) & set(sample.size[~later])
    return Jump(words, float(np.expm1(heights[0])), follows_size) if is_clear else None


def _places(plain: Regression, rows: pd.DataFrame) -> Iterator[tuple[str, np.ndarray]]:
    """Give each way to part the runs into earlier and later ones."""
    sample = plain.sample
    for size in evenly_spaced(sample.size.max(), _MOST_PLACES) + 1:
        later = sample.size >= size
        yield f"those of {format_size(sample.params[later].min())} parameters and more", later
    for name in rows:
        if _TIME.fullmatch(" ".join(words_of(str(name)))):
            times = rows[name]
            if times.dtype.kind not in "fiu":
                times = pd.to_datetime(times, errors="coerce", format="mixed", utc=True)
            order = times.rank(method="dense").to_numpy(float, na_value=np.nan) - 1
            for first in evenly_spaced(int(order.max()), _MOST_PLACES) + 1 if times.notna().all() else ():
                yield (
                    f"those from {rows['run'].iloc[np.argmax(order == first)]} on, by {name!r},",
                    order >= first,
                )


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
