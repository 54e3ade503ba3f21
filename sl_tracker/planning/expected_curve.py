"""The loss to expect at each step of a planned run, and what another length of decay would gain."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from sl_tracker.curves.form import Positions
from sl_tracker.curves.law import CurveLaw, multiplier
from sl_tracker.curves.schedules import Schedule, Shape
from sl_tracker.curves.usual_schedule import UsualSchedule, steps_at_peak
from sl_tracker.errors import InputError
from sl_tracker.fitting.fitted_law import FittedLaw
from sl_tracker.planning.launch import Launch
from sl_tracker.planning.plans import Plan, describe_decay
from sl_tracker.planning.request import SCHEDULE_KEYWORDS, PlanRequest
from sl_tracker.planning.schedule import SCHEDULES, USUAL_DECAY
from sl_tracker.points.schedules import corners_of
from sl_tracker.points.sizes import format_size

_STEPS = 200
_DECAYS = (0.05, 0.1, 0.2, 0.3, 0.5, 0.75, 1.0)
# The launch's rate is used for the curve if it is within this factor of the one that the curves suggest.
_SAME_RATE = 2
# A list of rates may miss the plan's tokens by this share, since people round their steps.
_SAME_TOKENS = 0.05


@dataclass(frozen=True)
class _Choice:
    """The schedule that was asked for, and the shape and floor with which other decays are tried."""

    schedule: Schedule
    words: str
    tokens_per_step: float
    decay: float | None
    shape: Shape
    floor: float = 0.0


def with_curve(
    plan: Plan, fit: FittedLaw, request: PlanRequest, law: CurveLaw | None, is_needed: bool = False
) -> Plan:
    """Add the expected curve. If there can be none, that is an error only where it was asked for."""
    is_asked = is_needed or not request.given.keys().isdisjoint(SCHEDULE_KEYWORDS)
    if law is None and is_asked:
        raise InputError(
            "an expected curve needs the whole curves of the study's runs, with their learning rates, and "
            "there are too few; name them with --curves (curves= in Python)"
        )
    try:
        return plan if law is None else _with_curve(plan, fit, request, law)
    except InputError as error:
        if is_asked:
            raise InputError(f"there is no expected curve: {error}") from None
        return replace(plan, assumptions=(*plan.assumptions, f"There is no expected curve: {error}."))


def _with_curve(plan: Plan, fit: FittedLaw, request: PlanRequest, law: CurveLaw) -> Plan:
    if fit.effects or fit.settings.count != "params" or fit.settings.higher_is_better:
        raise InputError("curves follow a plain loss, with no further inputs and with N as `params`")
    if (plan.epochs or 0) > 1 or request.quality != 1:
        raise InputError("the curves say nothing of repeated data, or of data of another quality")
    if (launch := plan.launch) is None:
        raise InputError("the plan has no launch settings")
    usual, peak = UsualSchedule.of(law.curves), law.peak_rate(plan.params)
    peak = launch.lr if 1 / _SAME_RATE < launch.lr / peak < _SAME_RATE else peak
    choice = _chosen(request, launch, peak, usual)
    # The law of the final losses extrapolates better, and it describes the study's own schedule.
    own = usual.schedule(launch.steps, peak, launch.warmup_steps)
    end = law.positions(
        plan.params, own, np.array([own.length]), np.array([own.length * launch.tokens_per_step])
    )
    steps = np.unique(np.ceil(np.linspace(0, choice.schedule.length, _STEPS + 1)[1:]).astype(int))
    # The loss falls so fast in the warm-up that the curves say next to nothing of it.
    steps = steps[steps >= _warmup_of(choice.schedule)]
    tokens = steps * choice.tokens_per_step
    mean, covariance = law.joint(
        Positions.join([law.positions(plan.params, choice.schedule, steps, tokens), end])
    )
    variance = covariance.diagonal()[:-1] + covariance[-1, -1] - 2 * covariance[-1, :-1]
    margin, loss = (
        multiplier(plan.level) * np.sqrt(variance.clip(0)),
        plan.loss * np.exp(mean[:-1] - mean[-1]),
    )
    below, above = (
        np.hypot(margin, np.nan_to_num(np.log(each / plan.loss))) for each in (plan.low, plan.high)
    )
    curve = pd.DataFrame(
        {"step": steps, "tokens": tokens, "lr": choice.schedule.at(steps), "loss": loss}
        | {"low": loss * np.exp(-below), "high": loss * np.exp(above)}
    )
    notes = _notes(request, usual, choice, launch)
    decays = _other_decays(law, plan, choice)
    decays.insert(1, "loss", loss[-1] * (1 + decays["change"]))
    return replace(
        plan, schedule=choice.words, curve=curve, decays=decays, assumptions=(*plan.assumptions, *notes)
    )


def _chosen(request: PlanRequest, launch: Launch, peak: float, usual: UsualSchedule) -> _Choice:
    if request.schedule is not None and request.schedule not in SCHEDULES:
        schedule = Schedule(*corners_of(request.schedule))
        planned = launch.steps * launch.tokens_per_step
        batch = request.tokens_per_step or planned / schedule.length
        words = f"your {schedule.length:,} rates, at {format_size(batch)} tokens a step"
        if abs(batch * schedule.length / planned - 1) > _SAME_TOKENS:
            raise InputError(
                f"{words}, cover {format_size(batch * schedule.length)} tokens, and the plan has "
                f"{format_size(planned)}; give {planned / batch:,.0f} rates, or plan for their tokens"
            )
        return _Choice(schedule, words, batch, None, usual.shape)
    shape: Shape = request.decay_shape or usual.shape
    decay, name = request.decay or usual.decay, request.decay_shape or "the study's own"
    if request.schedule == "wsd":
        decay = request.decay or (usual.decay if usual.decay < 1 else USUAL_DECAY)
        shape = name = request.decay_shape or "sqrt"
    elif request.schedule:
        decay, shape = 1.0, (name := request.schedule)
    floor = request.decay_floor or 0.0
    schedule = Schedule.standard(
        launch.steps, peak=peak, warmup=launch.warmup_steps, decay=decay, shape=shape, floor=floor
    )
    words = f"{name} decay {describe_decay(decay)}" + f", to {100 * floor:.3g}% of the peak" * bool(floor)
    return _Choice(schedule, words, launch.tokens_per_step, decay, shape, floor)


def _warmup_of(schedule: Schedule) -> int:
    return min(steps_at_peak(schedule)[0], schedule.length // 2)


def _other_decays(law: CurveLaw, plan: Plan, choice: _Choice) -> pd.DataFrame:
    """Give each length of decay's change in the final loss, as a share, against the chosen schedule."""
    rows, chosen = [], choice.schedule
    warmup = _warmup_of(chosen)
    for decay in sorted({*_DECAYS, choice.decay or 1.0}):
        other = Schedule.standard(
            chosen.length,
            peak=chosen.peak,
            warmup=warmup,
            decay=decay,
            shape=choice.shape,
            floor=choice.floor,
        )
        change = (
            (0.0, 0.0, 0.0)
            if decay == choice.decay
            else law.difference(
                params=plan.params,
                schedule=other,
                baseline=chosen,
                tokens_per_step=choice.tokens_per_step,
                level=plan.level,
            )
        )
        rows.append((decay, *change))
    return pd.DataFrame(rows, columns=["decay", "change", "change_low", "change_high"])


def _notes(request: PlanRequest, usual: UsualSchedule, choice: _Choice, launch: Launch) -> list[str]:
    notes = []
    if not request.given.keys().isdisjoint(SCHEDULE_KEYWORDS):
        notes.append(
            f"The plan's loss is for the study's own decay, {describe_decay(usual.decay)}; "
            "the curve's is for your schedule."
        )
    if choice.decay is None:
        notes.append("The launch settings do not follow your list of rates.")
    elif abs(choice.schedule.peak / launch.lr - 1) > 0.01:
        notes.append(
            f"The curve takes the peak rate that the study's curves suggest, {choice.schedule.peak:.3g}."
        )
    if usual.decays[1] < 1.5 * usual.decays[0]:
        notes.append("The study's decays all have one length, so what another gains is extrapolated.")
    return notes
