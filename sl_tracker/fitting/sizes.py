"""Sizes given to a law's methods: one or many, as numbers or as text."""

import numpy as np
from numpy.typing import ArrayLike

from sl_tracker.errors import InputError
from sl_tracker.laws.forms import Array
from sl_tracker.limits import MAX_SIZE
from sl_tracker.points.sizes import parse_size

Sizes = ArrayLike


def read_sizes(**named: Sizes) -> list[Array]:
    """Flat arrays of one length; a single value is repeated to match the others."""
    arrays = [_read(name, np.ravel(values)) for name, values in named.items()]
    if len({len(array) for array in arrays} - {1}) > 1:
        lengths = " and ".join(f"{len(array)} {name}" for name, array in zip(named, arrays, strict=True))
        raise InputError(f"give one value, or one for each run, not {lengths}")
    return list(np.broadcast_arrays(*arrays))


def _read(name: str, values: np.ndarray) -> Array:
    sizes = (
        values.astype(float) if values.dtype.kind in "iuf" else np.array([*map(parse_size, values.tolist())])
    )
    if not len(sizes):
        raise InputError(f"{name} is empty; give at least one value")
    if (wrong := sizes[~((sizes > 0) & (sizes <= MAX_SIZE))]).size:
        raise InputError(f"{name} must be positive and at most {MAX_SIZE:g}, not {wrong[0]:g}")
    return sizes
