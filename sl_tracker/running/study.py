"""`run_study`, which checks its arguments and hands them to a driver."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sl_tracker.design.exploration import decide_with_inputs, outline_with_inputs
from sl_tracker.design.jobs import Job
from sl_tracker.design.study_settings import StudySettings
from sl_tracker.errors import InputError
from sl_tracker.planning.request import Amount, read_whole_number
from sl_tracker.running.driver import Driver, Place
from sl_tracker.running.launched_job import current_job
from sl_tracker.running.launcher import Launcher
from sl_tracker.running.local import LocalLauncher, visible_gpus
from sl_tracker.running.outcome import StudyResult, dry_run_of, ended_study
from sl_tracker.running.progress import Progress
from sl_tracker.running.slurm import SlurmLauncher
from sl_tracker.running.training import Command, read_training
from sl_tracker.tracking import keys
from sl_tracker.tracking.address import resolve_uri
from sl_tracker.tracking.mlflow_internals import current_workspace
from sl_tracker.tracking.study_journal import Journal

_SLURM_WORKERS, _MOST_WORKERS = 8, 256


def run_study(
    train: Callable[[Job], Any] | str | Sequence[str],
    *,
    sizes: Mapping[Any, Amount],
    flops: Amount,
    tokens_per_step: Amount,
    lr: float,
    target_flops: Amount | None = None,
    target_params: Amount | None = None,
    target_tokens: Amount | None = None,
    precision: float | None = None,
    warmup_steps: int | None = None,
    decay: float = 0.2,
    seed: int = 0,
    max_tokens: Amount | None = None,
    inputs: Mapping[str, Sequence[float]] | None = None,
    mixture: Iterable[str] = (),
    experiment: str = "study",
    tracking_uri: str | None = None,
    study: str | None = None,
    workers: int | None = None,
    slurm: Mapping[str, Any] | None = None,
    folder: str | os.PathLike[str] = "sl-tracker-jobs",
    dry_run: bool = False,
) -> StudyResult:
    """Tune the learning rate, train a ladder, publish a forecast, and check it with one larger run.

    All state is in MLflow. The same call continues a study that was stopped in any way, launches nothing for
    one that has finished, and takes a finished one further if it has more `flops`.

    Args:
        train: A function that trains one `Job` inside `ScalingRun(..., job=job)`, or its name, as in
            "train.py:train". Or a command, as text or as a list of words, in which `{size}`, `{lr}`, `{seed}`
            and the like are replaced. A callback in the command finds its job by itself.
        sizes: Maps each size that `train` can build to about how many parameters it has.
        flops: The budget for all training. It is never exceeded.
        tokens_per_step: The batch size in tokens, over all ranks.
        lr: A guess at the best learning rate for the smallest size.
        target_flops: The budget of the run to forecast and plan.
        target_params, target_tokens: That run's own N and D, in place of its budget.
        precision: Stop early once the target's 95% interval is within this share of its loss either way.
        warmup_steps: The steps of each job's warm-up. By default the study chooses them.
        decay: The share of each budget over which the rate decays.
        seed: The jobs' seed.
        max_tokens: The most tokens that one job may read, such as the size of the corpus.
        inputs: The range of each further setting to choose, as in `{"weight_decay": (0.01, 1)}`.
        mixture: The names of the weights of a data mixture to choose. `job.inputs` holds these and the
            settings.
        experiment, tracking_uri: The MLflow experiment and store.
        study: Tells this study from others in the same experiment.
        workers: How many jobs run at once. The default is one for each GPU, or 1 without any, or 8 on Slurm.
        slurm: Run the jobs on Slurm, with these options of submitit's `SlurmExecutor`, such as `partition`,
            `time` and `gpus_per_node`. Its entry "sizes" maps a size to options of its own.
        folder: Where the jobs keep their logs and checkpoints. On Slurm the nodes must see it.
        dry_run: Launch nothing and write nothing, but list the first runs with their cost.

    Returns:
        The study, with its `fit`, `plan`, `check`, `spent_flops`, `runs` and `failures`.

    Raises:
        InputError: An argument is wrong, or the budget is too small for these sizes.
        SlTrackerError: Every job fails, the study has ended without a law, or MLflow cannot be reached.

    Example:
        >>> study = sl_tracker.run_study(
        ...     "python train.py --width {size}",
        ...     sizes={128: "1.2M", 192: "3.4M", 256: "7M", 384: "18M", 512: "38M"},
        ...     flops=1e17, target_flops=1e19, tokens_per_step=16_384, lr=3e-3, dry_run=True,
        ... )
        >>> print(study)
    """
    given = locals()
    settings = StudySettings.parse(
        **{name: given[name] for name in inspect.signature(StudySettings.parse).parameters}
    )
    for name, text in {"experiment": experiment, "study": study or "-"}.items():
        if not isinstance(text, str) or not 0 < len(text) <= keys.LONGEST_NAME:
            raise InputError(f"{name} must be text of 1 to {keys.LONGEST_NAME} characters, not {text!r}")
    if current_job() is not None:
        raise InputError('a job has called run_study; put that call under `if __name__ == "__main__":`')
    slots = _count_workers(workers, slurm)
    training, uri, workspace = (
        read_training(train, settings.inputs.names),
        resolve_uri(tracking_uri),
        current_workspace(),
    )
    on_slurm = SlurmLauncher(training, {} if slurm is None else slurm, uri, workspace)
    # This refuses a budget that is too small.
    first = decide_with_inputs(settings, [], [], slots).jobs
    if dry_run:
        return dry_run_of(first, outline_with_inputs(settings), settings.flops)
    launchers: dict[str, Launcher] = {
        "local": LocalLauncher(training, slots, uri, workspace),
        "slurm": on_slurm,
    }
    if slurm is not None:
        on_slurm.check(settings.sizes)
    elif isinstance(training, Command):
        training.require_program()
    place = Place(uri, experiment, study or None, Path(folder).absolute())
    progress = Progress(settings.flops)
    journal = Journal(uri, experiment, study, progress.tell)
    driver = Driver(
        settings, place, journal, launchers, "local" if slurm is None else "slurm", slots, progress
    )
    published = driver.run()
    return ended_study(driver.history, published, settings)


def _count_workers(workers: int | None, slurm: object) -> int:
    if workers is None:
        return _SLURM_WORKERS if slurm is not None else max(len(visible_gpus()), 1)
    if (count := read_whole_number("workers", workers)) > _MOST_WORKERS:
        raise InputError(f"workers must be at most {_MOST_WORKERS}, not {workers}")
    return count
