"""Turns a number of parameters into a model that can be built: a transformer of the usual proportions."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from math import ceil, floor, inf, log

from sl_tracker.errors import InputError

# Depth is this power law of width, which gives 12 layers at 768, 23 at 2,048 and 35 at 4,096.
_DEPTH_FACTOR, _DEPTH_POWER = 0.2, 0.62
# The depth may be this factor off the rule, to come nearer to a size. Being off has this weight.
_DEPTH_LEEWAY, _DEPTH_WEIGHT = 1.35, 0.15
# Widths from each of these up have heads of that dimension, and are multiples of it.
_HEAD_WIDTHS = {16: 8, 64: 16, 128: 32, 256: 64, 2048: 128}
_WIDEST = 65_536
# A shape stands for a size that is within this factor of its own.
_FURTHEST = 1.5


@dataclass(frozen=True)
class Transformer:
    """A decoder with a feed-forward layer of four times its width, and one embedding table that is its head.

    Positions have no parameters, and the few of the norms are not counted.
    """

    width: int
    depth: int
    heads: int
    vocabulary: int
    context: int

    def __str__(self) -> str:
        return f"{self.width}x{self.depth}"

    @property
    def embedding_params(self) -> int:
        return self.vocabulary * self.width

    @property
    def non_embedding_params(self) -> int:
        return 12 * self.depth * self.width**2

    @property
    def params(self) -> int:
        return self.non_embedding_params + self.embedding_params

    @property
    def flops_per_token(self) -> int:
        return 6 * self.params + 12 * self.depth * self.width * self.context

    def count(self, kind: str) -> float:
        """Give its N, for a law whose N counts `kind`."""
        return float(getattr(self, "params" if kind == "total_params" else kind))


@dataclass(frozen=True)
class TransformerFamily:
    """The transformers of one vocabulary and context that are at most half embedding.

    `count` says what their N counts.
    """

    vocabulary: int
    context: int
    count: str

    @cached_property
    def _shapes(self) -> dict[float, Transformer]:
        """The shapes by their N."""
        shapes, width = [], min(_HEAD_WIDTHS)
        while width <= _WIDEST:
            head = max(head for start, head in _HEAD_WIDTHS.items() if start <= width)
            usual = _usual_depth(width)
            for depth in range(ceil(usual / _DEPTH_LEEWAY), floor(usual * _DEPTH_LEEWAY) + 1):
                shapes.append(Transformer(width, depth, width // head, self.vocabulary, self.context))
            width += head * ceil(width / head / 64)
        if not (sound := [shape for shape in shapes if 2 * shape.embedding_params <= shape.params]):
            raise InputError(
                f"with a vocabulary of {self.vocabulary:,}, every model would be mostly embedding"
            )
        # Of shapes with the same N, the one with the more usual depth is kept.
        return {shape.count(self.count): shape for shape in sorted(sound, key=_off_depth, reverse=True)}

    @cached_property
    def _sizes(self) -> list[float]:
        return sorted(self._shapes)

    @property
    def smallest(self) -> float:
        return self._sizes[0]

    def exactly(self, params: float) -> Transformer | None:
        return self._shapes.get(params)

    def nearest(self, params: float, most: float = inf) -> float | None:
        """Give the N of the shape that is nearest, and at most `most`. A size far from all has none."""
        start, end = (
            bisect_right(self._sizes, size) for size in (params / _FURTHEST, min(_FURTHEST * params, most))
        )
        return min(
            self._sizes[start:end],
            key=lambda size: abs(log(size / params)) + _DEPTH_WEIGHT * _off_depth(self._shapes[size]),
            default=None,
        )


def _off_depth(shape: Transformer) -> float:
    return abs(log(shape.depth / _usual_depth(shape.width)))


def _usual_depth(width: int) -> float:
    return float(_DEPTH_FACTOR * width**_DEPTH_POWER)


def largest_vocabulary(params: float) -> float:
    """Give the vocabulary at which a usual transformer of this size is half embedding."""
    width = (params / 2 / 12 / _DEPTH_FACTOR) ** (1 / (2 + _DEPTH_POWER))
    return float(params / 2 / width)
