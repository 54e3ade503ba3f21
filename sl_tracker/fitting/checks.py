from sl_tracker.fitting.diagnostics import Diagnostic


def diagnose(fit: object) -> list[Diagnostic]:
    return []
