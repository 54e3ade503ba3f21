"""Errors that users can act on. The command line prints these without a traceback."""


class SlTrackerError(Exception):
    """Something went wrong, and the message says what to do about it."""


class InputError(SlTrackerError, ValueError):
    """An argument, a table or a file is wrong."""


class TooFewPoints(InputError):
    """The points are sound, but there are not enough of them to fit a law yet."""
