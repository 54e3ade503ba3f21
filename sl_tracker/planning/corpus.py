"""A corpus of limited size: what repeats of it are worth, by published constants or by the user's runs."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from sl_tracker.fitting.search import solve
from sl_tracker.fitting.surface import Surface
from sl_tracker.laws.forms import Array
from sl_tracker.laws.repetition import PARAM_REPEATS, TOKEN_REPEATS, discounted

# Fewer repeated points than this cannot place two constants and show their error.
MIN_REPEATED_POINTS = 5
# The constants are searched on a grid, from 1/32 to 32 times the published ones.
_TOKEN_GRID = TOKEN_REPEATS * np.geomspace(1 / 32, 32, 81)
_PARAM_GRID = PARAM_REPEATS * np.geomspace(1 / 32, 32, 31)
_MOST_POINTS = 2_000


@dataclass(frozen=True)
class Repetition:
    """The constants behind a plan. `error` is their median absolute error on the study's repeated points."""

    source: str
    token_repeats: float
    token_repeats_low: float
    token_repeats_high: float
    param_repeats: float
    points: int
    error: float
    most_epochs: float


@dataclass(frozen=True)
class Corpus:
    """Each array has one row for each row of the surface."""

    unique_tokens: Array | float
    suited_params: Array
    token_repeats: Array
    param_repeats: Array

    @classmethod
    def published(cls, surface: Surface, unique_tokens: Array | float, quality: float = 1) -> "Corpus":
        rows = np.ones((surface.size, 1))
        suited = _suited_params(surface, unique_tokens * quality)
        return cls(unique_tokens, suited, TOKEN_REPEATS * rows, PARAM_REPEATS * rows)

    def worth(self, params: Array | float, tokens: Array | float) -> tuple[Array, Array]:
        """The size and the fresh tokens that would give the same loss."""
        return (
            discounted(params, self.suited_params, self.param_repeats),
            discounted(tokens, self.unique_tokens, self.token_repeats),
        )

    def first(self, count: int) -> "Corpus":
        rows = (self.suited_params, self.token_repeats, self.param_repeats)
        return Corpus(self.unique_tokens, *(values[:count] for values in rows))

    def fitted(self, surface: Surface, repeated: pd.DataFrame, seed: int) -> "Corpus":
        """With the constants that suit `repeated` best; the draws resample its trunks."""
        misfit = _misfit_by_trunk(surface.first(1), repeated)
        trunks = len(misfit)
        weights = np.random.default_rng(seed).multinomial(trunks, np.full(trunks, 1 / trunks), surface.size)
        weights[0] = 1
        # Where the runs say nothing of a constant, this tie-break keeps the published one.
        distance = np.add.outer(*(np.log(grid / np.median(grid)) ** 2 for grid in (_TOKEN_GRID, _PARAM_GRID)))
        best = np.argmin(weights.astype(float) @ misfit + 1e-4 * distance.ravel(), axis=1)
        token_index, param_index = np.unravel_index(best[:, None], distance.shape)
        return replace(self, token_repeats=_TOKEN_GRID[token_index], param_repeats=_PARAM_GRID[param_index])

    def forecast(self, surface: Surface, points: pd.DataFrame) -> Array:
        """The best fit's loss for `points`, each with its own unique tokens, under these constants."""
        params, tokens, unique = points[["params", "tokens", "unique_tokens"]].to_numpy(float).T
        best = surface.first(1)
        own = replace(self.first(1), unique_tokens=unique, suited_params=_suited_params(best, unique))
        return np.asarray(best(*own.worth(params, tokens))[0])

    def describe(self, source: str, surface: Surface, repeated: pd.DataFrame) -> Repetition:
        best, low, high = (float(end[0]) for end in surface.interval(self.token_repeats))
        if source == "published":
            low = high = np.nan
        error = epochs = np.nan
        if len(repeated):
            error = float(np.median(np.abs(self.forecast(surface, repeated) / repeated["loss"] - 1)))
            epochs = float((repeated["tokens"] / repeated["unique_tokens"]).max())
        return Repetition(source, best, low, high, self.param_repeats[0].item(), len(repeated), error, epochs)


def _suited_params(surface: Surface, tokens: Array | float) -> Array:
    """The size for which `tokens` is the compute-optimal amount, at C = 6ND as in the paper."""

    def gain_from_growing(params: Array) -> Array:
        return surface.law_loss(params / 1.001, tokens * 1.001) - surface.law_loss(
            params * 1.001, tokens / 1.001
        )

    return np.nan_to_num(solve(gain_from_growing, 1e-3, 1e30), nan=1e30)


def _misfit_by_trunk(best: Surface, repeated: pd.DataFrame) -> Array:
    """Summed absolute log errors, (trunks, grid). Absolute, because runs that overfit lie far off the law."""
    rows = repeated.sort_values(["params", "tokens", "loss"]).iloc[:: len(repeated) // _MOST_POINTS + 1]
    params, tokens, unique, loss = rows[["params", "tokens", "unique_tokens", "loss"]].to_numpy(float).T
    trunk = pd.factorize(rows["run"])[0]
    fresh_tokens = discounted(tokens, unique, _TOKEN_GRID[:, None])
    fresh_params = discounted(params, _suited_params(best, unique), _PARAM_GRID[:, None])
    errors = np.abs(np.log(best.law_loss(fresh_params[None], fresh_tokens[:, None]) / loss))
    misfit = np.zeros((trunk.max() + 1, errors.shape[0] * errors.shape[1]))
    np.add.at(misfit, trunk, errors.reshape(-1, len(rows)).T)
    return misfit
