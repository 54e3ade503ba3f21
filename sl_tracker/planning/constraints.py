"""Turns a law and a request into the trade-off to solve."""

import numpy as np

from sl_tracker.errors import TooFewPoints
from sl_tracker.fitting.optimum import require_optimum
from sl_tracker.fitting.result import Fit, require_fit
from sl_tracker.planning.corpus import MIN_REPEATED_POINTS, Corpus, Repetition
from sl_tracker.planning.measured import repeated_points
from sl_tracker.planning.request import Request
from sl_tracker.planning.tradeoff import VAST, Tradeoff


def require_two_variables(fit: Fit) -> None:
    require_fit(fit)
    require_optimum(fit.surface.law)


def tradeoff_for(fit: Fit, request: Request) -> tuple[Tradeoff, Repetition | None]:
    require_two_variables(fit)
    corpus, repetition = _corpus(fit, request)
    max_params = min(request.max_params or VAST, VAST)
    tradeoff = Tradeoff(
        fit.surface,
        served_tokens=request.served_tokens,
        quality=request.quality,
        corpus=corpus,
        max_tokens=min(request.max_tokens, VAST),
        max_params=max_params,
        tokens_per_param=request.tokens_per_param,
        sizes=None if request.params is None else np.unique([n for n in request.params if n <= max_params]),
    )
    return tradeoff, repetition


def _corpus(fit: Fit, request: Request) -> tuple[Corpus | None, Repetition | None]:
    if request.unique_tokens is None:
        return None, None
    repeated = repeated_points(fit)
    enough = len(repeated) >= MIN_REPEATED_POINTS
    source = request.repetition or ("fitted" if enough else "published")
    corpus = Corpus.published(fit.surface, request.unique_tokens, request.quality)
    if source == "fitted":
        if not enough:
            raise TooFewPoints(
                f"fitting the repeated-data law takes {MIN_REPEATED_POINTS} points with more tokens than "
                f"unique_tokens, and there are {len(repeated)}; use the published constants instead"
            )
        corpus = corpus.fitted(fit.surface, repeated, fit.settings.seed)
    return corpus, corpus.describe(source, fit.surface, repeated)
