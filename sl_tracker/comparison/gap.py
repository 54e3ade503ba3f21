"""Fits two recipes together, to find the gap between their log losses at every N and D.

One law gives both recipes their shape, and each run's log loss is

    the law + the misfit that both share + the gap, for the second recipe + the run's own noise.

The shared misfit is the same at the same N and D, and alike nearby, so it cancels wholly between matched runs
and partly between close ones. The runs themselves show how large each part is. docs/recipes.md explains this.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from sl_tracker.comparison.recipes import Recipe
from sl_tracker.comparison.variances import Source, Variances
from sl_tracker.fitting.surface import Surface
from sl_tracker.numerics import Array, group_close_values, number_groups

# Each unknown is the log of a size, or a power by which sizes grow. These are its prior's centre and spread.
PRIORS = {
    # The gap, in log compute: its mean, and as multiples of that, its changes of shape and its drift.
    "gap": (np.log(0.4), 0.9),
    "gap shape": (np.log(0.6), 0.8),
    "gap drift": (np.log(0.45), 0.8),
    # The misfit that both share: the law's own error in log compute, and the rest in log loss.
    "law": (np.log(0.1), 1.5),
    "broad misfit": (np.log(0.003), 1.5),
    "local misfit": (np.log(0.002), 1.5),
    "size misfit": (np.log(0.001), 1.5),
    "cell misfit": (np.log(0.001), 1.5),
    "misfit by loss": (2.0, 2.0),
    # Each recipe's own noise, in log loss: that of every run, and as multiples of that, the other kinds.
    "noise": (np.log(0.002), 1.5),
    "growing noise": (np.log(0.5), 1.0),
    "trunk noise": (np.log(0.7), 1.3),
    "size noise": (np.log(0.5), 1.5),
    "noise by loss": (2.0, 2.5),
    "noise by tokens": (-0.2, 0.4),
    "noise by recipe": (0.0, 0.5),
}
# These are distances in log N and log D over which each part stays alike.
_DRIFT, _BROAD, _LOCAL, _ALONG_TRUNK, _SAME = 4.0, 2.5, 0.7, 3.0, 0.05
# The drift is a sum of waves. They are the same in every comparison, so the seed does not change the model.
_WAVES = np.random.default_rng(0).standard_t(5, (2, 48)) / _DRIFT
# The work grows with the cube of the number of runs, and more than this many of a recipe add little.
_MOST_RUNS = 100
# It takes this many runs to show that one of them is an outlier, with another within this factor in compute.
_RUNS_TO_OUTVOTE, _PEER = 8, 1.2
# The gap is drawn under this many draws of the unknowns.
_UNKNOWN_DRAWS = 50
_STEP = 0.05


@dataclass(frozen=True)
class Shapes:
    """The ways in which a gap can vary with N and D, given the best fit of the shared `law`."""

    law: Surface
    # The mean log N and log D of the runs, and the law's loss and its slope in log compute there.
    centre: tuple[float, float]
    loss: float
    slope: float

    @classmethod
    def around(cls, law: Surface, params: Array, tokens: Array) -> "Shapes":
        loss, by_size, by_tokens = _loss_and_slopes(law, params, tokens)
        centre = float(np.log(params).mean()), float(np.log(tokens).mean())
        return cls(law, centre, float(loss.mean()), float((by_size + by_tokens).mean() / 2))

    def __call__(self, params: Array, tokens: Array) -> list[Array]:
        """Give the mean gap, the changes of shape and the drift, each with a row for each run."""
        loss, by_size, by_tokens = _loss_and_slopes(self.law, params, tokens)
        x, y = np.log(params) - self.centre[0], np.log(tokens) - self.centre[1]
        by_compute = (by_size + by_tokens) / 2
        # A recipe may be worth a multiple of the compute, lower the loss by a factor, or lower the floor.
        mean = [by_compute, 0 * x + self.slope / 2, self.slope * self.loss / loss]
        # It may gain more from parameters than from tokens, and have other exponents in either.
        shape = [(by_size - by_tokens) / 2, by_size * x / _DRIFT, by_tokens * y / _DRIFT]
        # The drift lies between one in compute and one in log loss, so it lasts as the law flattens.
        phases, size = np.column_stack([x, y]) @ _WAVES, (by_compute + self.slope) / 2
        drift = np.hstack([np.cos(phases), np.sin(phases)]) * size[:, None] / np.sqrt(_WAVES.shape[1])
        return [np.column_stack(mean), np.column_stack(shape), drift]


def _loss_and_slopes(law: Surface, params: Array, tokens: Array) -> tuple[Array, Array, Array]:
    grown = np.exp(_STEP)
    loss, larger, longer = (
        law(*run)[0] for run in ((params, tokens), (params * grown, tokens), (params, tokens * grown))
    )
    return loss, np.log(larger / loss) / _STEP, np.log(longer / loss) / _STEP


def law_inputs(law: Surface, params: Array, tokens: Array, flops: Array) -> tuple[Array, Array]:
    """Give the N and D at which `law` describes these runs. A law in compute alone splits it evenly."""
    if law.law.has_optimum:
        return params, tokens
    return np.sqrt(flops), flops / law.cost(np.sqrt(flops))


@dataclass(frozen=True)
class Gap:
    """The log of one recipe's loss over another's. Row 0 is the best estimate, and the rest are draws."""

    shapes: Shapes
    weights: Array

    def __call__(self, params: Array, tokens: Array) -> Array:
        """Give the gap, shaped (rows, runs), at the inputs of the shared law."""
        return np.asarray(self.weights @ np.hstack(self.shapes(params, tokens)).T)

    @classmethod
    def between(cls, first: Recipe, second: Recipe, law: Surface, rows: int, seed: int) -> "Gap":
        """Fit the gap from `first` to `second`, which share the shape of `law`."""
        runs, best = _thinned(runs_of(first, second)), law.first(1)
        inputs = law_inputs(best, *runs[["params", "tokens", "flops"]].to_numpy().T)
        shapes, expected = Shapes.around(best, *inputs), np.log(best(*inputs)[0])
        observed, columns = np.log(runs["loss"].to_numpy()) - expected, shapes(*inputs)
        own = [each * runs[["side"]].to_numpy() for each in columns]
        sizes = ({"gap": 1.0}, {"gap": 1.0, "gap shape": 1.0}, {"gap": 1.0, "gap drift": 1.0})
        sources = [Source(each @ each.T, size) for each, size in zip(own, sizes, strict=True)]
        sources += _shared_misfit(runs, np.hstack(columns), expected) + _own_noise(runs, expected)
        variances = Variances(sources, PRIORS, observed, _may_be_outlier(runs))
        random = np.random.default_rng(seed)
        means, draws, widths = [], [], [each.shape[1] for each in own]
        for unknowns in variances.draws(_UNKNOWN_DRAWS, random):
            spreads = np.repeat(variances.sizes(unknowns)[: len(own), 0], widths)
            others = variances.covariance(unknowns, skip=len(own))
            mean, root = _regress(observed, np.hstack(own), spreads, others)
            errors = random.standard_normal((rows // (2 * _UNKNOWN_DRAWS) + 1, len(spreads))) @ root
            means.append(mean)
            draws += [mean + errors, mean - errors]
        return cls(shapes, np.vstack([np.mean(means, axis=0), random.permutation(np.vstack(draws))])[:rows])


def _regress(observed: Array, columns: Array, spreads: Array, covariance: Array) -> tuple[Array, Array]:
    """Give the posterior mean of the columns' weights, and a square root of their covariance.

    The weights have normal priors about zero with these `spreads`, and the errors have this `covariance`.
    """
    scaled = columns * spreads
    whitened = np.linalg.solve(covariance, scaled)
    root = np.linalg.inv(np.linalg.cholesky(np.eye(len(spreads)) + scaled.T @ whitened))
    return spreads * (root.T @ (root @ (whitened.T @ observed))), root * spreads


def runs_of(first: Recipe, second: Recipe) -> pd.DataFrame:
    """List both recipes' runs. `side` is 0 or 1, and runs with the same N and D share a `cell`."""
    runs = pd.concat(
        pd.DataFrame(
            {**recipe.sample.inputs, "loss": recipe.loss, "trunk": recipe.sample.trunk, "side": side}
        )
        for side, recipe in enumerate((first, second))
    ).sort_values(["flops", "params"], ascending=False, kind="stable", ignore_index=True)
    size, length = (group_close_values(runs[name].to_numpy()) for name in ("params", "tokens"))
    return runs.assign(size=size, cell=number_groups(size, length))


def _thinned(runs: pd.DataFrame) -> pd.DataFrame:
    """Keep `_MOST_RUNS` of each recipe: matched cells before the others, and each cell before its seeds."""
    order = {
        "seed": runs.groupby(["side", "cell"]).cumcount(),
        "unmatched": runs.groupby("cell")["side"].transform("nunique") == 1,
        # Multiples of the golden ratio spread any number of cells evenly, starting with the largest.
        "spread": runs["cell"] * (np.sqrt(5) - 1) / 2 % 1,
    }
    return runs.assign(**order).sort_values(list(order)).groupby("side").head(_MOST_RUNS).sort_index()


def _may_be_outlier(runs: pd.DataFrame) -> np.ndarray:
    """Mark the runs that others of their recipe can contradict.

    A recipe's largest run is often its only evidence at that scale, where it may have turned unstable.
    """
    flops = runs.groupby("side")["flops"]
    second_largest = flops.transform(lambda each: each.nlargest(2).min())
    has_peers = (flops.transform("size") >= _RUNS_TO_OUTVOTE) & (runs["flops"] <= _PEER * second_largest)
    return has_peers.to_numpy()


def _shared_misfit(runs: pd.DataFrame, shapes: Array, expected: Array) -> list[Source]:
    across, along = _distances(runs)
    apart = np.hypot(across, along)
    kernels = {
        "broad misfit": _matern(apart / _BROAD),
        "local misfit": _matern(apart / _LOCAL),
        "size misfit": np.exp(-across / _SAME),
        "cell misfit": np.exp(-apart / _SAME),
    }
    growth = {"misfit by loss": expected - expected.mean()}
    law = Source(shapes @ shapes.T, {"law": 1.0})
    return [law, *(Source(kernel, {name: 1.0, **growth}) for name, kernel in kernels.items())]


def _own_noise(runs: pd.DataFrame, expected: Array) -> list[Source]:
    side, tokens = runs["side"].to_numpy(), np.log(runs["tokens"].to_numpy())
    trunk, size = (number_groups(side, runs[name].to_numpy()) for name in ("trunk", "size"))
    steady: dict[str, Array | float] = {"noise": 1.0, "noise by recipe": side - 0.5}
    growing = steady | {
        "noise by loss": expected - expected.mean(),
        "noise by tokens": tokens - tokens.mean(),
    }
    along_trunk = np.equal.outer(trunk, trunk) * np.exp(-_distances(runs)[1] / _ALONG_TRUNK)
    return [
        Source(np.eye(len(runs)), steady),
        Source(np.eye(len(runs)), growing | {"growing noise": 1.0}),
        Source(along_trunk, growing | {"trunk noise": 1.0}),
        # A setting that suits one size badly moves all of that size's runs, whatever their trunks.
        Source(np.equal.outer(size, size) * 1.0, steady | {"size noise": 1.0}),
    ]


def _distances(runs: pd.DataFrame) -> list[Array]:
    return [np.abs(np.subtract.outer(logs, logs)) for logs in np.log(runs[["params", "tokens"]].to_numpy().T)]


def _matern(distance: Array) -> Array:
    """Give the Matérn correlation of order 3/2, which is that of a curve with a slope but no curvature."""
    return np.asarray((1 + np.sqrt(3) * distance) * np.exp(-np.sqrt(3) * distance))
