"""An iterator that a step may draw its own batches from."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, Self, TypeVar

T = TypeVar("T")


class RecordedIterator(Generic[T]):
    """What `ScalingRun.recorded` gives. On the trunk it hands out the items of the iterator inside.

    In a branch it hands out the items that the trunk's step drew, so the iterator itself is never touched.
    """

    def __init__(self, items: Iterable[T], draw: Callable[[Callable[[], T]], T]) -> None:
        self._iterator = iter(items)
        self._draw = draw

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        return self._draw(self._iterator.__next__)

    def __getattr__(self, name: str) -> Any:
        """Its other attributes, such as `state_dict`, are those of the iterator inside."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._iterator, name)
