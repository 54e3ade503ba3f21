"""Whether the losses of several studies mean the same thing."""

from collections.abc import Mapping

from sl_tracker.errors import InputError
from sl_tracker.fitting.result import Fit
from sl_tracker.points.table import usable

# Loss per token changes with either of these, whatever the recipe.
_FACTS = {"validation_set": "validation sets", "tokenizer": "tokenizers"}


def check_comparable(fits: Mapping[str, Fit]) -> list[str]:
    """Refuses what is known to differ, and gives a note on what could not be checked."""
    for setting in ("metric", "ceiling", "count"):
        values = {name: getattr(fit.settings, setting) for name, fit in fits.items()}
        if len(set(values.values())) > 1:
            raise InputError(f"the laws must be fitted with the same {setting}, not {_listed(values)}")
    notes = []
    metric = next(iter(fits.values())).settings.metric
    for column, plural in _FACTS.items():
        recorded = {name: found for name, fit in fits.items() if (found := _recorded(fit, column))}
        if len(set().union(*recorded.values())) <= 1:
            continue
        listed = _listed({name: ", ".join(sorted(values)) for name, values in recorded.items()})
        if metric == "loss":
            raise InputError(
                f"these losses do not compare, because they come from different {plural}: {listed}. "
                "Score every study the same way (in bits per byte, if tokenizers differ) and name that "
                "column with --metric"
            )
        notes.append(f"The studies have different {plural} ({listed}); {metric} must not depend on that.")
    if not same_validation_set(fits) and not notes:
        notes.append(
            "Not every study records a validation_set. This holds only if all were scored on the same one."
        )
    return notes


def same_validation_set(fits: Mapping[str, Fit]) -> bool:
    recorded = [_recorded(fit, "validation_set") for fit in fits.values()]
    return all(recorded) and len(set().union(*recorded)) == 1


def _recorded(fit: Fit, column: str) -> set[str]:
    return set(usable(fit.points)[column].dropna().astype(str)) - {""} if column in fit.points else set()


def _listed(values: Mapping[str, object]) -> str:
    return "; ".join(f"{value!r} in {name!r}" for name, value in values.items())
