"""A local worker, `python -m sl_tracker.running.worker`, which runs the jobs of one slot in turn.

Standard input brings the training and then each job, pickled. The worker ends when that closes, but not
before its job has, so a job outlives a driver that is killed. SIGTERM stops the job, and SIGUSR1 kills it.
"""

import fcntl
import os
import pickle
import signal
import sys
from pathlib import Path

from sl_tracker.running.training import Function, JobProcess
from sl_tracker.tracking.spool.sender_link import start_link_for_forks

LOCK_FILE = "running.lock"


def serve() -> None:
    orders = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
    training, uri, workspace = pickle.load(orders)
    if isinstance(training, Function):
        start_link_for_forks(uri, workspace)
    training.prepare()
    while orders.peek():
        job = pickle.load(orders)
        Path(job.folder).mkdir(parents=True, exist_ok=True)
        # The job inherits the lock, which so shows that it runs even if this worker has been killed.
        with Path(job.folder, LOCK_FILE).open("w") as lock:
            os.set_inheritable(lock.fileno(), True)
            fcntl.flock(lock, fcntl.LOCK_EX)
            process = JobProcess(training, job)
            signal.signal(signal.SIGTERM, lambda *_, process=process: process.stop())
            signal.signal(signal.SIGUSR1, lambda *_, process=process: process.kill())
            failed = process.wait() != 0
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, signal.SIG_DFL)
        if failed and isinstance(training, Function):
            # The job may have died in the middle of an order to the sender.
            start_link_for_forks(uri, workspace)


if __name__ == "__main__":
    serve()
    os._exit(0)  # Unloading PyTorch would take a second, and there is nothing to save.
