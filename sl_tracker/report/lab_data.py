"""Gives the page's budget lab all that it needs: the law's tables, the request, and two empty charts."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from sl_tracker.analysis.alternatives import PlanAlternatives
from sl_tracker.analysis.budget_lab import BUDGETS, Tables, build_lab
from sl_tracker.fitting.repeated_data import Corpus, corpus_size
from sl_tracker.fitting.result import Fit
from sl_tracker.laws.forms import CustomLaw
from sl_tracker.planning.cluster import Cluster, cluster_for
from sl_tracker.planning.hardware import ACCELERATORS, find_accelerator
from sl_tracker.planning.planner import NEGLIGIBLE
from sl_tracker.planning.request import PlanRequest
from sl_tracker.points.sizes import format_size
from sl_tracker.report.chart import BLUE, INK, Area, Axis, Chart, Dots, Line, axis_of, power_of_ten, star
from sl_tracker.report.plotly_figures import Cards, Json, plotly_figure

# These constraints have no field in the lab, which keeps them as the analysis has them.
_KEPT = {
    "tokens_per_param": "{} tokens per parameter",
    "unique_tokens": "a corpus of {} unique tokens",
    "max_epochs": "at most {} epochs",
}


def lab_json(fit: Fit, plans: PlanAlternatives, cards: Cards) -> Json:
    request, plan, sample = plans.request, plans.plan, fit.sample
    lab = build_lab(fit, request, plan)
    devices = [
        _device(plan.hardware),
        *({"name": a.name, "gpu": a.name, "peak": a.peak} for a in ACCELERATORS),
    ]
    kept = [
        text.format(format_size(request.given[name])) for name, text in _KEPT.items() if name in request.given
    ]
    return {
        "law": _tables(lab.law, 12),
        "regimes": [_tables(tables, 5) | _repeats(tradeoff.corpus) for tradeoff, tables in lab.regimes],
        "budgets": BUDGETS,
        "negligible": NEGLIGIBLE,
        "cost": asdict(fit.cost),
        "request": _keywords(request, plan.hardware),
        # The command needs a flag only where the lab differs from what `plan` would assume.
        "defaults": _keywords(PlanRequest(), cluster_for(fit.points, PlanRequest())),
        "isCustom": isinstance(fit.law, CustomLaw),
        "devices": list({device["name"]: device for device in devices}.values()),
        "kept": ", ".join(kept),
        "run": {"params": plan.params, "tokens": plan.tokens},
        "largest": [values.max() for values in (sample.params, sample.tokens, sample.flops)],
        "trusted": list(fit.trusted_range.values()),
        "supported": list(fit.supported_reach.values()),
        "safeEpochs": plan.repetition.safe_epochs if plan.repetition else None,
        "corpus": _finite(corpus_size(fit.points)),
        "sizeUnit": fit.settings.size_unit,
        "dataUnit": fit.data_unit,
        "ceiling": fit.settings.ceiling,
    } | {name: plotly_figure(chart, cards) for name, chart in _charts(fit).items()}


def _keywords(request: PlanRequest, cluster: Cluster) -> Json:
    hardware = {
        "gpu": _device(cluster)["gpu"],
        "gpus": cluster.gpus,
        "mfu": cluster.mfu,
        "price": cluster.price,
    }
    return asdict(request) | hardware


def _device(cluster: Cluster) -> Json:
    """Describe a device, with the value of `gpu` that stands for it: its name, or else its peak."""
    gpu = cluster.gpu if find_accelerator(cluster.gpu) else cluster.peak
    return {"name": cluster.gpu, "gpu": gpu, "peak": cluster.peak}


def _finite(value: Any) -> float | None:
    return float(value) if np.isfinite(value) else None


def _tables(tables: Tables, decimals: int) -> Json:
    values = {
        name: np.where(np.isfinite(table), table.round(decimals).astype(object), np.array(None)).tolist()
        for name, table in tables.values.items()
    }
    return values | {"params": tables.params.tolist(), "tokens": tables.tokens.tolist()}


def _repeats(corpus: Corpus | None) -> Json:
    names = ("suited_params", "token_repeats", "param_repeats")
    return {name: _finite(getattr(corpus, name)[0, 0]) for name in names} if corpus else {}


def _charts(fit: Fit) -> dict[str, Chart]:
    """Lay out the two charts. The page fills in their marks and sets their ranges."""
    layers = (
        Area([], []),
        Line([], [], color=BLUE, width=2.2),
        Dots([], [], "", INK, "diamond", 8),
        star(1, 1),
    )
    sizes, losses = axis_of(fit, "params", 1), replace(axis_of(fit, "loss", 1), log=False)
    budgets = Axis.around("Budget, FLOPs", 1, text=power_of_ten)
    return {"valley": Chart("", sizes, losses, layers), "ridge": Chart("", budgets, sizes, layers)}
