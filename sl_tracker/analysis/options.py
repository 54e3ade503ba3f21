"""What an analysis of every study is asked for, checked before any work starts."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from sl_tracker.errors import InputError
from sl_tracker.fitting.settings import Settings
from sl_tracker.laws.forms import law_named
from sl_tracker.planning.amounts import positive
from sl_tracker.planning.request import Request

_TEXTS = ("study", "model", "ui_url", "law", "count", "metric")


@dataclass(frozen=True)
class Options:
    settings: Settings = field(default_factory=Settings)
    study: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    # The budget to plan for, and further keywords of `plan`.
    flops: float | None = None
    plan: Mapping[str, Any] = field(default_factory=dict)
    model: str | None = None
    ui_url: str | None = None
    out: str | os.PathLike[str] | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        """From flat keywords, the fit's settings among them. None stands for the default."""
        values = {name: value for name, value in given.items() if value is not None}
        of_fit, own = ([known.name for known in fields(kind)] for kind in (Settings, cls))
        if unknown := [name for name in values if name not in (known := [*own[1:], *of_fit])]:
            raise InputError(f"there is no setting {unknown[0]!r}; there are {', '.join(known)}")
        if "flops" in values:
            values["flops"] = positive("flops", values["flops"])
        if wrong := [name for name in _TEXTS if not isinstance(values.get(name, ""), str)]:
            raise InputError(f"{wrong[0]} must be text, not {values[wrong[0]]!r}")
        return cls(Settings(**{name: values.pop(name) for name in of_fit if name in values}), **values)

    def __post_init__(self) -> None:
        law_named(self.settings.law)
        if not isinstance(self.columns, Mapping) or not all(
            isinstance(v, str) for v in self.columns.values()
        ):
            raise InputError(f"columns must map our names to yours, such as loss='val', not {self.columns!r}")
        if not isinstance(self.plan, Mapping) or "flops" in self.plan:
            raise InputError(f"plan must hold keywords of plan other than flops, not {self.plan!r}")
        Request.of({"flops": 1, **self.plan})
        if self.model is not None and not re.fullmatch(r"\w[\w.-]{0,99}", self.model, re.ASCII):
            raise InputError(f"model must be up to 100 letters, digits, '_', '.' or '-', not {self.model!r}")
        if self.ui_url is not None and not re.fullmatch(r"https?://[^\s@]+", self.ui_url):
            raise InputError("ui_url must be an http or https address that holds no credentials")

    @cached_property
    def mapping(self) -> dict[str, str] | None:
        return self.settings.columns(self.columns)
