"""Finds the input that makes a model sparse, and how the total parameters follow from it."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sl_tracker.effects.space import InputSpace
from sl_tracker.numerics import Array

# Sparsity is written as a number of experts, as the share of parameters that is idle, or as the share that is
# active. Each way has the value of a dense model, and gives the idle parameters for each active one.
_FORMS: dict[str, tuple[float, Callable[[Array], Array]]] = {
    "count": (1.0, lambda x: x - 1),
    "idle share": (0.0, lambda x: x / (1 - x)),
    "active share": (1.0, lambda x: (1 - x) / x),
}
_NAMED_EXPERTS = re.compile(r"(?i)((n|num|number|total|routed|local|moe|of)[\W_]*)*experts")
# A model is sparse if its total exceeds N by this share, which uncounted embeddings seldom do for all sizes.
_SPARSE = 0.01
# The relation must explain this share of the variance in the log of the idle parameters.
_EXPLAINED = 0.7
# A total that misses the relation by this much in log belongs to another architecture.
_UNUSUAL = 0.25


def with_dense_as_one(name: str, values: Array) -> Array:
    """Many configs give a dense model zero experts, and it has one."""
    return np.where(values == 0, 1, values) if _NAMED_EXPERTS.fullmatch(name) else values


@dataclass(frozen=True)
class Sparsity:
    """Total parameters as N·(1 + idle), where log idle is linear in the settings and in log N.

    Attributes:
        name: The input that sets the sparsity.
        form: How it does, as a key of `_FORMS`.
        coefficients: Those of `_columns`. There are none if the runs did not record their total parameters.
    """

    name: str
    form: str
    coefficients: tuple[float, ...] = ()

    @classmethod
    def of(cls, space: InputSpace, total_params: Array) -> "Sparsity | None":
        """`total_params` has each run's count, or NaN. The answer is None if no input looks like sparsity."""
        idle = total_params / np.exp(space.log_scales[:, 0]) - 1
        found = {}
        for at, name in enumerate(space.settings):
            for form, (dense, to_idle) in _FORMS.items():
                values = space.tried[:, at]
                is_sparse = (values != dense) & (idle > _SPARSE)
                with np.errstate(divide="ignore"):
                    amounts = to_idle(values)
                if not (0 <= amounts.min() <= amounts.max() < np.inf) or is_sparse.sum() < 2:
                    continue
                observed, alone = np.log(idle[is_sparse]), np.log(amounts[is_sparse])
                if (misfit := np.var(observed - alone)) <= (1 - _EXPLAINED) * np.var(observed) + 1e-6:
                    columns = cls(name, form)._columns(space, space.tried, space.tried_logs)[is_sparse]
                    # Plans lie beyond the largest size, so the fit leans towards it.
                    fitted = _robust_fit(columns, observed - alone, np.exp(space.tried_logs[is_sparse, 0]))
                    found[-int(is_sparse.sum()), float(misfit)] = cls(name, form, tuple(fitted.tolist()))
        # The input that explains the most runs wins, since a few may be sparse in some other way.
        if found:
            return found[min(found)]
        named = [
            name
            for name, axis in zip(space.settings, space.axes, strict=True)
            if _NAMED_EXPERTS.fullmatch(name) and axis.lowest >= 1
        ]
        return cls(named[0], "count") if named else None

    @property
    def dense(self) -> float:
        """The input's value in a dense model."""
        return _FORMS[self.form][0]

    @property
    def domain(self) -> tuple[float, float]:
        """The least and the most that the input can be. A share stops short of leaving nothing active."""
        return {"count": (1.0, np.inf), "idle share": (0.0, 0.999), "active share": (0.001, 1.0)}[self.form]

    def total_params(self, space: InputSpace, values: Array, params: Array) -> Array:
        """Count all the parameters of models with these inputs. It is NaN if the runs recorded no totals."""
        if not self.coefficients:
            return np.asarray(np.nan * params * values[..., 0])
        columns = self._columns(space, values, space.logs(params, 1.0))
        amounts = _FORMS[self.form][1](values[..., space.names.index(self.name)])
        return np.asarray(params * (1 + amounts * np.exp(columns @ self.coefficients)))

    def is_ablation(self, space: InputSpace, total_params: Array) -> np.ndarray:
        """Find the runs of another architecture: their total is unusual, and that of a repeat is not."""
        misses = np.abs(
            np.log(total_params / self.total_params(space, space.tried, np.exp(space.log_scales[:, 0])))
        )
        return np.asarray(
            (misses > _UNUSUAL) & (np.bincount(space.repeat, misses < _UNUSUAL / 2) > 0)[space.repeat]
        )

    def _columns(self, space: InputSpace, values: Array, logs: Array) -> Array:
        """Give a constant, log N within the sizes that were tried, and the other settings' positions."""
        size = logs[..., 0] - logs[..., 4]
        others = [
            axis.position(values[..., at])
            for at, axis in enumerate(space.axes)
            if space.names[at] != self.name
        ]
        return np.stack(np.broadcast_arrays(size**0, size, *others), axis=-1)


def _robust_fit(columns: Array, values: Array, weights: Array) -> Array:
    """Minimise the Huber loss, so that a few runs of another architecture do not move the relation."""
    trust = np.ones(len(values))
    for _ in range(20):
        root = np.sqrt(weights * trust)
        fitted = np.linalg.lstsq(columns * root[:, None], values * root, rcond=1e-3)[0]
        trust = 1 / np.maximum(np.abs(columns @ fitted - values), _UNUSUAL / 4)
    return np.asarray(fitted)
