"""Studies made from laws whose best inputs are known. None has the form that the fit assumes."""

import numpy as np
import pandas as pd

SIZES = (2e7, 5e7, 1.2e8, 3e8, 7e8)
RATIOS = (5, 20, 80)
DOMAINS = ["weight_web", "weight_code", "weight_books"]


def chinchilla(params, tokens):
    return 1.7 + 400 / params**0.34 + 410 / tokens**0.28


def ladder(values, sizes=SIZES, ratios=RATIOS):
    """Every row of `values` at every size and budget."""
    cells = pd.DataFrame(
        [(size, size * ratio) for size in sizes for ratio in ratios], columns=["params", "tokens"]
    )
    return cells.merge(pd.DataFrame(values), how="cross")


def measured(runs, loss, seed, noise=0.002):
    return runs.assign(loss=loss * np.exp(np.random.default_rng(seed).normal(0, noise, len(runs))))


class Decay:
    """A weight decay whose best value is a power law, and whose excess costs more than its lack."""

    def __init__(self, seed):
        random = np.random.default_rng(seed)
        self.middle, self.by_size, self.by_tokens = (
            np.exp(random.uniform(-3, -2)),
            *random.uniform(-0.25, 0.25, 2),
        )
        self.depth, self.fading = random.uniform(0.015, 0.04), random.uniform(-0.15, 0.05)
        runs = ladder({"weight_decay": np.geomspace(0.005, 1.28, 7)})
        self.runs = measured(runs, self.loss(runs["params"], runs["tokens"], runs["weight_decay"]), seed)

    def best(self, params, tokens):
        return self.middle * (params / 1e8) ** self.by_size * (tokens / 2e9) ** self.by_tokens

    def loss(self, params, tokens, decay):
        miss = 0.3 * np.log(decay / self.best(params, tokens))
        return (
            chinchilla(params, tokens)
            + self.depth * (params / 1e8) ** self.fading * (np.expm1(miss) - miss) / 0.045
        )


class Mixing:
    """Three validation losses, each of which falls with its own domain and a little with the others."""

    def __init__(self, seed, count=30, sizes=SIZES[:4], ratios=(20, 80)):
        random = np.random.default_rng(seed)
        self.transfer = np.eye(3) + random.uniform(0, 0.3, (3, 3))
        self.depths = random.uniform(0.1, 0.4, 3)
        weights = random.dirichlet(np.ones(3), count)
        weights[np.arange(6), np.arange(6) % 3] = 0
        runs = ladder(
            pd.DataFrame(weights / weights.sum(axis=1, keepdims=True), columns=DOMAINS), sizes, ratios
        )
        losses = self.losses(runs["params"].to_numpy(), runs["tokens"].to_numpy(), runs[DOMAINS].to_numpy())
        losses *= np.exp(random.normal(0, 0.002, losses.shape))
        self.runs = runs.assign(loss_web=losses[:, 0], loss_code=losses[:, 1], loss_books=losses[:, 2])
        self.pooled = runs.assign(loss=losses.mean(axis=1))

    def losses(self, params, tokens, weights):
        return (
            np.reshape(chinchilla(params, tokens), (-1, 1))
            + self.depths / (0.1 + weights @ self.transfer.T) ** 0.5
        )

    def best(self, shares=(1 / 3,) * 3, allowed=lambda grid: grid[:, 0] >= 0):
        """The best mixture on a fine grid, and a function that gives any mixture's loss above it."""
        steps = np.linspace(0, 1, 201)
        grid = np.array([(a, b, max(1 - a - b, 0)) for a in steps for b in steps if a + b < 1.001])
        grid = grid[allowed(grid)]
        losses = self.losses(1e8, 2e9, grid) @ shares
        return grid[
            losses.argmin()
        ], lambda weights: (self.losses(1e8, 2e9, np.array([weights])) @ shares)[0] - losses.min()


class Experts:
    """Experts multiply the effective size, with diminishing returns. Two thirds of a model are repeated."""

    def __init__(self, seed):
        self.power = np.random.default_rng(seed).uniform(0.25, 0.5)
        runs = ladder({"experts": [1, 2, 4, 8, 16, 32, 64, 128]})
        runs["total_params"] = self.total(runs["params"], runs["experts"])
        self.runs = measured(runs, self.loss(runs["params"], runs["tokens"], runs["experts"]), seed)

    @staticmethod
    def total(params, experts):
        return params * (1 + 2 / 3 * (experts - 1))

    def loss(self, params, tokens, experts):
        return chinchilla(params * experts**self.power, tokens)
