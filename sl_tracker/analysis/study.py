"""A study as the pipeline receives it from any source, and the names and addresses that are made for it."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import pandas as pd

from sl_tracker.analysis.ledger import History, TrunkForecast
from sl_tracker.analysis.options import AnalysisOptions
from sl_tracker.analysis.watch import Watch
from sl_tracker.curves.estimates import add_estimates, wants_estimates
from sl_tracker.curves.law import CurveLaw
from sl_tracker.curves.of_study import curve_law_of
from sl_tracker.fitting.fit_settings import FitSettings
from sl_tracker.fitting.input_columns import with_inputs
from sl_tracker.plain import digest
from sl_tracker.points.curves import no_curves
from sl_tracker.points.table import by_study, one_study
from sl_tracker.sources.reading import Reading

_LONGEST_SLUG = 60


class MlflowUi(NamedTuple):
    """Where links to runs point. Without a `url` they are relative to the UI's own page."""

    url: str = ""
    workspace: str = ""

    def run_url(self, experiment_id: str, run_id: str, artifact: str = "") -> str:
        """Give the address of a run's page, or of one of its artifacts."""
        path = f"experiments/{quote(experiment_id, safe='')}/runs/{quote(run_id, safe='')}"
        if artifact:
            path += f"/artifacts/{quote(artifact)}"
        base = self.url.rstrip("/") + "/" if self.url else ""
        workspace = f"&workspace={quote(self.workspace, safe='')}" if self.workspace else ""
        # Without workflowType, MLflow 3 opens its GenAI view, which has no page for a training run.
        return f"{base}#/{path}?workflowType=machine_learning{workspace}"


@dataclass
class Study:
    """One study's points. A source that also has curves or earlier analyses supplies them in a subclass.

    They are properties so that a source fetches them only if they are needed.
    """

    name: str
    points: pd.DataFrame
    title: str = ""
    ui: MlflowUi = field(default_factory=MlflowUi)

    @cached_property
    def histories(self) -> pd.DataFrame:
        """The study's rows of the curves table."""
        return no_curves()

    @cached_property
    def curve_law(self) -> CurveLaw | None:
        """The law of the study's finished curves, if they give one."""
        return curve_law_of(self.histories, self.points)

    def points_to_fit(self, settings: FitSettings) -> pd.DataFrame:
        """Give the points, with estimates for any runs that were never annealed."""
        if not wants_estimates(self.points, settings):
            return self.points
        return add_estimates(self.points, self.histories, self.curve_law, settings)

    @cached_property
    def watch(self) -> Watch:
        """Where the running trunks stand."""
        return Watch({})

    @cached_property
    def trunk_forecasts(self) -> dict[str, list[TrunkForecast]]:
        """What was forecast for each trunk while it ran, by its `run`."""
        return {}

    @cached_property
    def history(self) -> History | None:
        """The earlier analyses, if there are any."""
        return None


class FileStudy(Study):
    """A study in a table or in logs."""

    def __init__(self, name: str, points: pd.DataFrame, title: str, reading: Reading) -> None:
        super().__init__(name, points, title)
        self._reading = reading

    @cached_property
    def histories(self) -> pd.DataFrame:
        return self._reading.curves_of(self.name)


def studies_of_table(file: str, options: AnalysisOptions, runs: str | None = None) -> list[Study]:
    reading = Reading(file, options.mapping, options.settings.higher_is_better, runs)
    studies = chosen_studies(with_inputs(reading.points, options.settings, options.columns), options.study)
    return [FileStudy(name, rows, Path(file).absolute().name, reading) for name, rows in studies.items()]


def chosen_studies(points: pd.DataFrame, study: str | None) -> dict[str, pd.DataFrame]:
    return by_study(points if study is None else one_study(points, study))


def slug(*parts: str) -> str:
    """Make users' names safe for folders, addresses and MLflow's filters.

    One plain word stays as it is, and anything else gains a digest so that distinct names stay distinct.
    """
    word = "-".join(re.findall(r"\w+", " ".join(parts), re.ASCII))[:_LONGEST_SLUG]
    return word if word and (word,) == parts else f"{word or 'unnamed'}-{digest(*parts)[:6]}"
