"""What recording costs a trainer, apart from any front end: python -m benchmarks.recorder"""

import os
import resource
import socket
import statistics
import tempfile
import time
from functools import partial

from benchmarks.timing import print_table
from sl_tracker.tracking.spool.recorder import Recorder

METRICS = {"tokens": 1e9, "flops": 6e18, "lr": 3e-4, "tokens_per_second": 123456.7, "mfu": 0.4123}


def cost_of(log, calls=200):
    """The median time of a call on the calling thread, with 10 ms between calls."""
    times = []
    for step in range(calls):
        time.sleep(0.01)
        start = time.perf_counter()
        log(step)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def share_of_a_loop(recorder, steps=1000):
    """CPU time of all threads but for the loop's own sleeping, which bounds what the GIL can cost it."""

    def loop(log):
        start = time.process_time()
        for step in range(steps):
            time.sleep(0.01)
            if step % 10 == 0:
                log(step, METRICS)
        return time.process_time() - start

    return (loop(recorder.log) - loop(lambda step, metrics: None)) / (steps * 0.01)


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def against_a_hung_server():
    """Growth of memory from 100,000 records to a million, and the wait at the end."""
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        recorder = Recorder(experiment="hung", tracking_uri=f"http://127.0.0.1:{deaf.getsockname()[1]}")
        for step in range(1_000_000):
            recorder.log(step, METRICS)
            if step == 100_000:
                early = peak_megabytes()
        start = time.monotonic()
        recorder.close()
        return peak_megabytes() - early, time.monotonic() - start


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"SL_TRACKER_SPOOL": folder, "MLFLOW_DISABLE_TELEMETRY": "true"}
        os.chdir(folder)
        # First, because loading MLflow would raise the peak of memory.
        growth, wait = against_a_hung_server()
        recorder = Recorder(experiment="cost", tracking_uri=f"sqlite:///{folder}/ours.db")
        share = share_of_a_loop(recorder)
        ours = cost_of(partial(recorder.log, metrics=METRICS))
        recorder.close()

        import mlflow

        mlflow.set_tracking_uri(f"sqlite:///{folder}/theirs.db")
        with mlflow.start_run():
            theirs = cost_of(lambda step: mlflow.log_metrics(METRICS, step, synchronous=False))
            mlflow.flush_async_logging()

    rows = {
        "`Recorder.log` of five metrics": f"{ours * 1e6:.1f} µs",
        "`mlflow.log_metrics(synchronous=False)`": f"{theirs * 1e6:.0f} µs, {theirs / ours:.0f}× as long",
        "CPU of logging and the writer thread, 10 ms steps, every tenth logged": f"{share:.2%}",
        "Growth of peak memory from 100,000 to 1,000,000 records, server hung": f"{growth:.1f} MB",
        "Wait at the end, server hung": f"{wait:.1f} s",
    }
    print_table(("Measure", "Result"), rows.items())


if __name__ == "__main__":
    main()
