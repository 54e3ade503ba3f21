"""Errors that users can act on. The command line prints these without a traceback."""

from collections.abc import Collection, Iterable


class SlTrackerError(Exception):
    """Something went wrong, and the message says what to do about it."""


class InputError(SlTrackerError, ValueError):
    """An argument, a table or a file is wrong."""


class TooFewPoints(InputError):
    """The points are sound, but there are not enough of them to fit a law yet."""


def refuse_unknown(names: Iterable[str], known: Collection[str], complaint: str) -> None:
    """Check the keys of a mapping or a settings file, which no signature can check."""
    for name in names:
        if name not in known:
            raise InputError(f"{complaint} {name!r}; choose from {', '.join(known)}")
