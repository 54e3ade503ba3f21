"""Runs every diagnostic on a fit."""

from sl_tracker.fitting import design_checks, residual_checks
from sl_tracker.fitting.diagnostics import Diagnostic
from sl_tracker.fitting.result import Fit


def diagnose(fit: Fit) -> list[Diagnostic]:
    """The serious ones first."""
    found = [*design_checks.check(fit), *residual_checks.check(fit)]
    return sorted(found, key=lambda diagnostic: not diagnostic.serious)
