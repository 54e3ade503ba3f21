"""Refit jobs in processes of their own, which share nothing but the store."""

import multiprocessing
import os
import signal
import sys
import tempfile

from mlflow import MlflowClient
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

from sl_tracker.cli.main import main
from sl_tracker.tracking.publishing import publisher
from tests.publishing.ladders import without_drawing

WRITES = [(publisher, "end_run"), (LocalArtifactRepository, "log_artifacts")] + [
    (MlflowClient, name)
    for name in dir(MlflowClient)
    if name.startswith(("create_", "log_", "set_", "delete_"))
]
# Imports are paid for once, and no job inherits a connection.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [publisher.__name__, "sl_tracker.tracking.analyze", "mlflow.store.tracking.sqlalchemy_store"]
)


def start(store, folder, *, die_after=0, barrier=None):
    """The job is killed after that many writes, or waits for the others just before it registers."""
    job = CONTEXT.Process(
        target=_job, args=(store.uri, store.experiment, folder, die_after, barrier), daemon=True
    )
    job.start()
    return job


def finish(job):
    job.join(180)
    return job.exitcode


def _job(uri, experiment, folder, die_after, barrier):
    tempfile.tempdir = tempfile.mkdtemp(dir=folder)
    os.chdir(tempfile.tempdir)
    publisher.write_analysis = without_drawing
    done = []

    def watched(name, write):
        def call(*args, **options):
            if barrier and name == "create_model_version" and name not in done:
                barrier.wait(120)
            try:
                return write(*args, **options)
            finally:
                done.append(name)
                if len(done) == die_after:
                    os.kill(os.getpid(), signal.SIGKILL)

        return call

    for owner, name in WRITES:
        setattr(owner, name, watched(name, getattr(owner, name)))
    sys.exit(main(["refit", "--experiment", experiment, "--tracking-uri", uri, "--draws", "100"]))
