"""Checks that the steps in a log are the optimizer's, since its tokens and its schedule rest on that."""

import numpy as np

from sl_tracker.errors import InputError
from sl_tracker.limits import MAX_SCHEDULE_STEPS
from sl_tracker.numerics import Array
from sl_tracker.sources.logs.formats import Log

# Fewer entries than this show no pattern.
_FEWEST = 3
# More losses than this in a row come from a run that logs one at every step.
_MOST_EVALUATIONS = 1000
# A logging interval may well be a multiple of a batch that has fewer tokens than this.
_LEAST_BATCH = 2048


def with_optimizer_steps(log: Log) -> Log:
    """Weights & Biases' own "Step" counts calls of `wandb.log`, unless the training code sets it."""
    counter = next((key for key in ("train/global_step", "trainer/global_step") if key in log.histories), "")
    if not log.has_own_axis and counter:
        steps, log.has_own_axis = log.histories.pop(counter), True
        for key, history in log.histories.items():
            done = steps.at(history.steps).round() + (counter == "trainer/global_step")
            log.histories[key] = history.of(zip(done, history.values, strict=True))
    elif not log.has_own_axis and _counts_calls(log):
        raise _against_calls(log)
    return log


def check_axis(name: str, log: Log, evaluated: Array, batch: float, *, is_assumed: bool) -> None:
    """Refuse a log whose steps count its evaluations or its tokens.

    Args:
        name: The run's name.
        log: Its log.
        evaluated: The steps of its losses.
        batch: The tokens that each of its steps is taken for.
        is_assumed: Whether its tokens are its steps times a batch, with no count or formula to vouch for it.
    """
    is_numbered = len(evaluated) >= _FEWEST and evaluated[0] <= 1 and (np.diff(evaluated) == 1).all()
    if is_numbered and not log.has_own_axis:
        raise _against_calls(log)
    if is_numbered and is_assumed and len(evaluated) <= _MOST_EVALUATIONS:
        raise InputError(
            f"{name!r} has a loss at each of the steps {evaluated[0]:.0f} to {evaluated[-1]:,.0f}, so they "
            "may count evaluations or epochs and not the optimizer's steps; say how many tokens lie between "
            f"two of them, as in --column 'tokens=step*{batch:.0f}' if it is one optimizer step"
        )
    gaps = np.concatenate([np.diff(each.steps[each.steps > 1]) for each in log.histories.values()])
    is_in_batches = batch >= _LEAST_BATCH and len(gaps) >= _FEWEST and not (gaps % round(batch)).any()
    if (is_in_batches and is_assumed) or (log.last_step > MAX_SCHEDULE_STEPS and batch >= 2):
        raise InputError(
            f"the steps of {name!r} run to {log.last_step:,.0f} and seem to count tokens, not the "
            f"optimizer's steps of {batch:,.0f} tokens each; log against the optimizer's step, or read the "
            "final losses alone with --column tokens=step"
        )


def _against_calls(log: Log) -> InputError:
    return InputError(
        f'the charts of {str(log.path)!r} are against "Step", which counts calls of wandb.log there; set '
        "their X axis to the optimizer's step, such as train/global_step, and export them again. If none was "
        'logged, put the updates done in that column of the files and head it "global_step"'
    )


def _counts_calls(log: Log) -> bool:
    """A counter of calls leaves no number out, and gives each evaluation a number that no other entry has."""
    sparse, *_, dense = sorted((each.steps for each in log.histories.values()), key=len) + [np.array([])] * (
        len(log.histories) < 2
    )
    both = np.union1d(sparse, dense)
    return (
        1 < len(sparse) <= len(dense)
        and len(both) == len(sparse) + len(dense)
        and np.median(np.diff(both)) <= 2
    )
