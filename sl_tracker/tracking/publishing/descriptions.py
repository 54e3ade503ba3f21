"""The Markdown that MLflow's UI shows on an experiment, a registered model and its versions.

Each starts with the caveat and then the answer, since the UI shows one line until it is unfolded. Users write
in the same fields, so only text of our own is ever replaced.
"""

import re
from collections.abc import Collection, Sequence

from mlflow.entities import Run

from sl_tracker.analysis.study import MlflowUi
from sl_tracker.tracking import keys
from sl_tracker.tracking.mlflow_internals import current_workspace
from sl_tracker.tracking.reading.registry import ALIAS, OUR_WORDS
from sl_tracker.tracking.reading.series import metric_of, study_of

# These characters can start markup, a list, an emoji or an automatic link.
_MARKUP = re.compile(r"[\\`*_\[\]<>&|~#$@]|:(?=\S)|(?<=www)\.|\A[-+=]|\A\d(?=\d*[.)] )", re.IGNORECASE)
_LABEL, _OVERVIEW = "Latest analysis of ", "Overview of all studies"
_OUR_LINK = re.compile(
    rf"\[(?:[^\[\]]*{_LABEL}|{_OVERVIEW})[^\[\]]*\]\(#/experiments/(?P<experiment>[^/()\s]+)/[^()\s]*\)\n*"
)
_WITHDRAWN = re.compile(r"\A\*\*Withdrawn: [^*]*\*\*\n*")
# The first form is that of version 0.1.0.
_ABOUT_MODEL = re.compile(rf"{OUR_WORDS}(: `params`[^\n]* out\.| for .*?```python\n.*?```)", re.DOTALL)


def escape_markdown(text: str) -> str:
    """Make one line that any Markdown renderer shows as it is.

    Entities work everywhere, unlike backslashes.
    """
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", " ".join(text.split()))


def address_of(run: Run, artifact: str = "") -> str:
    """Give an address relative to the UI's own page, so that it holds however the UI is reached."""
    return MlflowUi("", current_workspace()).run_url(run.info.experiment_id, run.info.run_id, artifact)


def caveat_of(run: Run) -> str:
    tags = run.data.tags
    if keys.WITHDRAWN in tags:
        return f"Withdrawn: {tags[keys.WITHDRAWN]}"
    return str(tags.get(keys.CAVEAT) or (f"Warning: {tags[keys.WARNINGS]}." if keys.WARNINGS in tags else ""))


def answer_of(run: Run) -> str:
    """The caveat, the recommendation and its conditions. A withdrawn law recommends nothing."""
    answer = [run.data.params[keys.HEADLINE], run.data.tags.get(keys.GIVEN)]
    return " ".join(filter(None, [caveat_of(run), *([] if keys.WITHDRAWN in run.data.tags else answer)]))


def marked(description: str, withdrawn: str) -> str:
    """Put the reason why a law was withdrawn at the head of a description, or with "" take it away."""
    notice = f"**Withdrawn: {escape_markdown(withdrawn)}**\n\n" if withdrawn else ""
    return (notice + _WITHDRAWN.sub("", description))[: keys.LONGEST_VALUE]


def analysis_link(run: Run, model: str) -> str:
    study, metric = study_of(run), metric_of(run)
    name = study if metric == "loss" else f"{study} ({metric})"
    if not study or keys.WITHDRAWN in run.data.tags:
        name = model
    elif keys.CHOSEN_MODEL in run.data.tags:
        # The study may have another model too, whose alias is on another answer.
        name = f"{name} in {model}"
    return f"[{escape_markdown(answer_of(run))} · {_LABEL}{escape_markdown(name)}]({address_of(run)})"


def overview_link(run: Run, page: str) -> str:
    metric = "" if metric_of(run) == "loss" else f" ({escape_markdown(metric_of(run))})"
    return f"[{_OVERVIEW}{metric}]({address_of(run, page)})"


def describe_experiment(description: str, links: Sequence[str], experiment_ids: Collection[str]) -> str:
    """Put `links` first, in the place of all our links to runs of these experiments.

    Links that do not fit beside the team's own text are dropped, from the last.
    """
    rest = _OUR_LINK.sub(lambda link: "" if link["experiment"] in experiment_ids else link[0], description)
    rest, kept = rest.strip("\n") if rest != description else rest, list(links)
    while len(text := "\n\n".join(filter(None, [*kept, rest]))) > keys.LONGEST_VALUE and kept:
        kept.pop()
    return text


def describe_model(description: str, model: str, run: Run, experiments: str) -> str:
    """Bring our part of a registered model's description up to date with its latest analysis."""
    study = f"the study {study_of(run)} in " if study_of(run) else ""
    size = run.data.tags.get(keys.SIZE_UNIT, "parameters")
    about = (
        f"{OUR_WORDS} for {escape_markdown(f'{study}{experiments}')}. It forecasts "
        f"{escape_markdown(metric_of(run))} from `params` (N, in {escape_markdown(size)}) and `tokens` (D), "
        "as numbers or as text such as `7B`. `low` and `high` bound the 95% interval, or that of the "
        "request's parameter `level`. "
        f"The alias `{ALIAS}` is on the newest version that passed its checks.\n\n"
        f"```python\nmlflow.pyfunc.load_model({f'models:/{model}@{ALIAS}'!r})"
        ".predict([{'params': '7B', 'tokens': '2T'}])\n```"
    )
    return _ABOUT_MODEL.sub(lambda _: about, description, count=1) if description else about
