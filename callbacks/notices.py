"""What the callback tells the user. Never `warnings.warn`, which a filter can turn into a crash."""

import logging
import sys

_LOG = logging.getLogger("sl_tracker")


def warn(message: str) -> None:
    _LOG.warning("sl-tracker: %s", message)


def tell(message: str) -> None:
    print(f"sl-tracker: {message}", file=sys.stderr)


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:300]
