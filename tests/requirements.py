"""What happens to a test when a program that it needs is not installed."""

import os

import pytest


def unavailable(reason):
    """Skip the test on a developer's machine. Under CI it fails, since a skip there would pass unnoticed."""
    if os.environ.get("CI", "").lower() not in ("", "0", "false"):
        pytest.fail(f"{reason}, and CI must run every test", pytrace=False)
    pytest.skip(reason)
