"""Fills in a plan from the run that was chosen."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from sl_tracker.fitting.result import Fit
from sl_tracker.fitting.summary import data_unit
from sl_tracker.planning.choice import Choice
from sl_tracker.planning.cluster import Cluster
from sl_tracker.planning.corpus import Repetition
from sl_tracker.planning.measured import swept_points
from sl_tracker.planning.notes import notes_on, safe_epochs
from sl_tracker.planning.request import Request
from sl_tracker.planning.result import Match, Plan
from sl_tracker.planning.targets import Scale
from sl_tracker.planning.tuning import tune

_PRICES = [f"{name}{end}" for name in ("extra_loss", "wasted") for end in ("", "_low", "_high")]


def answer(
    fit: Fit,
    request: Request,
    choice: Choice,
    cluster: Cluster,
    repetition: Repetition | None,
    scale: Scale | None,
    remarks: tuple[str, ...],
) -> Plan:
    fields: dict[str, Any] = choice.intervals()
    params, tokens, flops = (fields[name] for name in ("params", "tokens", "flops"))
    fields |= {
        name: value.item() for name, value in fit.reach(*np.array([[params], [tokens], [flops]])).items()
    }
    epochs = request.unique_tokens and tokens / request.unique_tokens
    if epochs and repetition:
        fields["bet"] |= epochs > 1.001 * safe_epochs(repetition)
    valley = choice.tradeoff.first(1).valley(choice.spent(params, tokens), request.within)
    gpu_hours = request.hours and request.hours * cluster.gpus
    result = Plan(
        **fields,
        **_prices(choice),
        **{f"dollars{end}": cluster.dollars(fields[f"flops{end}"]) for end in ("", "_low", "_high")},
        tokens_per_param=tokens / params,
        serving_flops=choice.tradeoff.serving_flops(params).item(),
        count=fit.settings.count,
        unit=data_unit(fit),
        gpu_hours=cluster.gpu_hours(flops),
        days=cluster.days(flops),
        hardware=cluster,
        needed_mfu=request.flops and gpu_hours and cluster.mfu * cluster.gpu_hours(request.flops) / gpu_hours,
        within=request.within,
        valley_low=valley[0].item(),
        valley_high=valley[1].item(),
        match=_match(fit, request, params, flops),
        score=scale.score_at(choice.tradeoff.loss(params, tokens)) if scale else None,
        epochs=epochs,
        repetition=repetition,
        tuning=tune(swept_points(fit), params, tokens, flops),
        notes=(),
    )
    return replace(result, notes=(*remarks, *notes_on(result, fit, request)))


def _prices(choice: Choice) -> dict[str, Any]:
    tradeoff = choice.tradeoff
    capped = choice.run[0] >= 0.9999 * tradeoff.max_params
    if tradeoff.sizes is None and tradeoff.tokens_per_param is None and not capped:
        return dict.fromkeys(_PRICES, 0.0) | {"candidates": pd.DataFrame()}
    table = choice.prices()
    chosen = {name: float(table[name].iloc[choice.winners[0]]) for name in _PRICES}
    return chosen | {"candidates": pd.DataFrame() if tradeoff.sizes is None else table}


def _match(fit: Fit, request: Request, params: float, flops: float) -> Match | None:
    if request.match is None:
        return None
    their_params, their_tokens = request.match
    ours, theirs = fit.cost([params, their_params]).tolist()
    return Match(their_params, their_tokens, flops / (theirs * their_tokens), ours / theirs)
