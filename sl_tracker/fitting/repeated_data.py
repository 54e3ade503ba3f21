"""What the repeats of a limited corpus are worth, by the published constants or by the study's own runs."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from sl_tracker.errors import InputError, TooFewPoints
from sl_tracker.fitting.backtests import TOLERATED_ERROR
from sl_tracker.fitting.fitted_law import FittedLaw
from sl_tracker.fitting.surface import Surface
from sl_tracker.laws.forms import PARAM_REPEATS, TOKEN_REPEATS, discounted
from sl_tracker.limits import DEFAULT_LEVEL
from sl_tracker.numerics import Array, evenly_spaced, find_root, interval
from sl_tracker.points.exclusions import REPEATED_DATA
from sl_tracker.points.table import measured_rows

# Fewer repeated points than this cannot place two constants and show their error.
MIN_REPEATED_POINTS = 5
# The constants are searched on a grid, from 1/32 to 32 times the published ones.
_TOKEN_GRID = TOKEN_REPEATS * np.geomspace(1 / 32, 32, 81)
_ENDLESS = 1e30
_PARAM_GRID = np.r_[PARAM_REPEATS * np.geomspace(1 / 32, 32, 31), _ENDLESS]
_MOST_POINTS = 2_000
# Up to this many epochs, Muennighoff et al. found repeats almost as good as fresh data.
_SAFE_EPOCHS = 4
_SOURCES = ("fitted", "published")


@dataclass(frozen=True)
class Repetition:
    """The constants of the repeated-data law behind a plan.

    `source` is "fitted" or "published". `error` is their median error on the study's repeated `points`, and
    `supported_epochs` is the most epochs up to which they describe those. Both are NaN if there are none.
    """

    source: str
    token_repeats: float
    token_repeats_low: float
    token_repeats_high: float
    param_repeats: float
    points: int
    error: float
    supported_epochs: float

    @property
    def safe_epochs(self) -> float:
        """The most epochs of a run that is not a bet."""
        return float(np.fmax(self.supported_epochs, _SAFE_EPOCHS))


@dataclass(frozen=True)
class Corpus:
    """A corpus of limited size. Each array has one row for each row of the surface."""

    unique_tokens: Array | float
    suited_params: Array
    token_repeats: Array
    param_repeats: Array

    @classmethod
    def published(cls, surface: Surface, unique_tokens: Array | float, quality: float = 1) -> "Corpus":
        rows = np.ones((surface.size, 1))
        suited = _suited_params(surface, unique_tokens * quality)
        # A coupled law already lets size help less when data is short; the paper's discount, fitted on top
        # of an additive law, would count that twice.
        param_repeats = _ENDLESS if "k" in surface.coefficients else PARAM_REPEATS
        return cls(unique_tokens, suited, TOKEN_REPEATS * rows, param_repeats * rows)

    def worth(self, params: Array | float, tokens: Array | float) -> tuple[Array, Array]:
        """Give the size and the fresh tokens that would reach the same loss."""
        return (
            discounted(params, self.suited_params, self.param_repeats),
            discounted(tokens, self.unique_tokens, self.token_repeats),
        )

    def at_full_size(self) -> "Corpus":
        """Discount the repeated tokens only, and not the parameters."""
        return replace(self, suited_params=np.full_like(self.suited_params, np.inf))

    def outlasts(self, tokens: Array | float) -> np.ndarray:
        """Say whether a run ends before the corpus does."""
        return np.asarray(tokens < 0.999 * self.unique_tokens)

    def first(self, count: int) -> "Corpus":
        rows = (self.suited_params, self.token_repeats, self.param_repeats)
        return Corpus(self.unique_tokens, *(values[:count] for values in rows))

    def fitted(self, surface: Surface, repeated: pd.DataFrame, seed: int) -> "Corpus":
        """Use the constants that suit the `repeated` points best. The draws resample their trunks."""
        misfit = _misfit_by_trunk(surface.first(1), repeated)
        trunks = len(misfit)
        weights = np.random.default_rng(seed).multinomial(trunks, np.full(trunks, 1 / trunks), surface.size)
        weights[0] = 1
        # Where the runs say nothing of a constant, this tie-break keeps the published one.
        moves = (np.log(_TOKEN_GRID / self.token_repeats[0]), np.log(_PARAM_GRID / self.param_repeats[0]))
        distance = np.add.outer(*(np.minimum(move**2, 25) for move in moves))
        best = np.argmin(weights.astype(float) @ misfit + 1e-4 * distance.ravel(), axis=1)
        token_index, param_index = np.unravel_index(best[:, None], distance.shape)
        return replace(self, token_repeats=_TOKEN_GRID[token_index], param_repeats=_PARAM_GRID[param_index])

    def forecast(self, surface: Surface, points: pd.DataFrame) -> Array:
        """Give the best fit's loss for `points`, each with its own unique tokens, under these constants."""
        params, tokens, unique = points[["params", "tokens", "unique_tokens"]].to_numpy(float).T
        best = surface.first(1)
        own = replace(self.first(1), unique_tokens=unique, suited_params=_suited_params(best, unique))
        return np.asarray(best(*own.worth(params, tokens))[0])

    def describe(self, source: str, surface: Surface, repeated: pd.DataFrame, level: float) -> Repetition:
        best, low, high = (float(end[0]) for end in interval(self.token_repeats, level))
        if source == "published":
            low = high = np.nan
        error = epochs = np.nan
        if len(repeated):
            errors = (self.forecast(surface, repeated) / repeated["loss"] - 1).abs()
            error, epochs = (
                errors.median(),
                _supported(repeated["tokens"] / repeated["unique_tokens"], errors),
            )
        param_repeats = np.inf if self.param_repeats[0] == _ENDLESS else self.param_repeats[0].item()
        return Repetition(source, best, low, high, param_repeats, len(repeated), error, epochs)


@dataclass(frozen=True)
class TrainingData:
    """What a run trains on: tokens of some quality, from a corpus that may run out."""

    quality: float = 1.0
    unique_tokens: float = np.inf
    corpus: Corpus | None = None
    repetition: Repetition | None = None

    @classmethod
    def of(
        cls,
        fit: FittedLaw,
        unique_tokens: float | None,
        repetition: str | None,
        quality: float,
        level: float = DEFAULT_LEVEL,
    ) -> "TrainingData":
        check_repetition(repetition, unique_tokens)
        if unique_tokens is None:
            return cls(quality)
        repeated = repeated_points(fit.points)
        enough = len(repeated) >= MIN_REPEATED_POINTS
        source = repetition or ("fitted" if enough else "published")
        corpus = Corpus.published(fit.surface, unique_tokens, quality)
        if source == "fitted":
            if not enough:
                raise TooFewPoints(
                    f"fitting the repeated-data law takes {MIN_REPEATED_POINTS} points with more tokens than "
                    f"unique_tokens, and there are {len(repeated)}; use the published constants instead"
                )
            corpus = corpus.fitted(fit.surface, repeated, fit.settings.seed)
        return cls(quality, unique_tokens, corpus, corpus.describe(source, fit.surface, repeated, level))

    @property
    def safe_tokens(self) -> float:
        """The most tokens of a run that is not a bet for its repeats."""
        return 1.001 * self.repetition.safe_epochs * self.unique_tokens if self.repetition else np.inf

    def worth(self, params: Array | float, tokens: Array | float) -> tuple[Array, Array]:
        """Give the size and the fresh tokens that reach the same loss as runs on this data, in each draw."""
        if self.corpus is not None:
            size, fresh = self.corpus.worth(params, tokens)
            params, tokens = np.where(self.corpus.outlasts(tokens), params, size), fresh
        return np.asarray(params), np.multiply(tokens, self.quality)

    def loss(self, surface: Surface, params: Array | float, tokens: Array | float) -> Array:
        return surface(*self.worth(params, tokens))


def check_repetition(repetition: str | None, unique_tokens: float | None) -> None:
    if repetition not in (None, *_SOURCES):
        raise InputError(f"repetition must be {' or '.join(_SOURCES)}, not {repetition!r}")
    if repetition and unique_tokens is None:
        raise InputError("repetition describes a limited corpus, so it needs unique_tokens")


def _supported(epochs: pd.Series, errors: pd.Series) -> float:
    """Find the most epochs below the first doubling at which the law misses as much as a failed backtest."""
    doubling = np.ceil(np.log2(epochs) - 0.01)
    missed = errors.groupby(doubling).transform("median") > TOLERATED_ERROR
    return float(np.max(epochs[~(doubling >= doubling[missed].min())].to_numpy(), initial=1))


def _suited_params(surface: Surface, tokens: Array | float) -> Array:
    """Find the size for which `tokens` is the compute-optimal amount, at C = 6ND as in the paper."""

    def gain_from_growing(params: Array) -> Array:
        return surface.law_loss(params / 1.001, tokens * 1.001) - surface.law_loss(
            params * 1.001, tokens / 1.001
        )

    return np.nan_to_num(find_root(gain_from_growing, 1e-3, 1e30), nan=1e30)


def _misfit_by_trunk(best: Surface, repeated: pd.DataFrame) -> Array:
    """Sum the log errors by trunk, for each pair of constants on the grid.

    Absolute errors are used because runs that overfit lie far off the law.
    """
    rows = repeated.sort_values(["params", "tokens", "loss"]).iloc[evenly_spaced(len(repeated), _MOST_POINTS)]
    params, tokens, unique, loss = rows[["params", "tokens", "unique_tokens", "loss"]].to_numpy(float).T
    trunk = pd.factorize(rows["run"])[0]
    fresh_tokens = discounted(tokens, unique, _TOKEN_GRID[:, None])
    fresh_params = discounted(params, _suited_params(best, unique), _PARAM_GRID[:, None])
    errors = np.abs(np.log(best.law_loss(fresh_params[None], fresh_tokens[:, None]) / loss))
    misfit = np.zeros((trunk.max() + 1, errors.shape[0] * errors.shape[1]))
    np.add.at(misfit, trunk, errors.reshape(-1, len(rows)).T)
    return misfit


def repeated_points(points: pd.DataFrame) -> pd.DataFrame:
    return measured_rows(points, [REPEATED_DATA])


def corpus_size(points: pd.DataFrame) -> float:
    """Give the most unique tokens that any run recorded, or NaN if none did."""
    return float(points["unique_tokens"].max()) if "unique_tokens" in points else float("nan")
