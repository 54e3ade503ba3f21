"""What an analysis is asked for, parsed and checked once before any work starts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sl_tracker.errors import InputError
from sl_tracker.fitting.fit_settings import FitSettings
from sl_tracker.laws.forms import law_named
from sl_tracker.planning.request import Amount, PlanRequest, read_amount


@dataclass(frozen=True)
class AnalysisOptions:
    """The keywords of `sl_tracker.analyze`, which describes them, passed inward as one object."""

    settings: FitSettings = field(default_factory=FitSettings)
    study: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    flops: float | None = None
    plan: PlanRequest = field(default_factory=PlanRequest)
    model: str | None = None
    ui_url: str | None = None

    @classmethod
    def parse(
        cls,
        settings: FitSettings,
        study: str | None = None,
        columns: Mapping[str, str] | None = None,
        flops: Amount | None = None,
        plan: Mapping[str, Any] | None = None,
        model: str | None = None,
        ui_url: str | None = None,
    ) -> "AnalysisOptions":
        """Check values that may come from a settings file, and so may have any type."""
        law_named(settings.law)
        columns, plan = {} if columns is None else columns, {} if plan is None else plan
        for name, text in {"study": study, "model": model, "ui_url": ui_url}.items():
            if not isinstance(text, str | None):
                raise InputError(f"{name} must be text, not {text!r}")
        if not isinstance(columns, Mapping) or not all(
            isinstance(key, str | None) for key in columns.values()
        ):
            raise InputError(f"columns must map our names to yours, such as loss='val', not {columns!r}")
        if model is not None and not re.fullmatch(r"\w[\w.-]{0,99}", model, re.ASCII):
            raise InputError(f"model must be up to 100 letters, digits, '_', '.' or '-', not {model!r}")
        if ui_url is not None and not re.fullmatch(r"https?://[^\s@]+", ui_url):
            raise InputError("ui_url must be an http or https address that holds no credentials")
        if not isinstance(plan, Mapping):
            raise InputError(f"plan must hold keywords of plan, not {plan!r}")
        request = PlanRequest.parse(plan)
        budget = None if flops is None else read_amount("flops", flops)
        if budget and request.has_question:
            request = replace(request, flops=budget)
        return cls(settings, study, columns, budget, request, model, ui_url)

    @property
    def mapping(self) -> dict[str, str] | None:
        """The columns for a reader, with the metric in the place of the loss."""
        return self.settings.columns(self.columns)
