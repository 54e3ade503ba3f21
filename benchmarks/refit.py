"""The cost of refit at 1,000 and 10,000 runs on SQLite, against a bare paged search of the same runs.

python -m benchmarks.refit
"""

import math
import multiprocessing
import random
import resource
import time
import uuid
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from mlflow import MlflowClient
from sqlalchemy import MetaData, create_engine

from benchmarks.timing import print_table
from sl_tracker.analysis.options import AnalysisOptions
from sl_tracker.tracking import keys
from sl_tracker.tracking.analyze import refit

REPEATS = {1_000: 5, 10_000: 1}
BUDGETS = [1e9 * 1.5**index for index in range(9)]
EXPERIMENT = "ladder"


def ladder(runs):
    """(tags, params, metric histories) of trunks with nine points each, keyed as the callback keys them."""
    rng = random.Random(0)
    for index in range(runs // (1 + len(BUDGETS))):
        size, trunk = 1e7 * 1.3 ** (index % 20), uuid.uuid4().hex
        facts = {"run": f"trunk {index}", "seed": index, "lr": 1e-3, "batch_tokens": 2**19, "data": "web"}
        facts |= {"total_params": size, "active_params": size, "non_embedding_params": 0.8 * size}
        params = {keys.FACT + name: str(fact) for name, fact in facts.items()}
        rows = []
        for tokens in BUDGETS:
            loss = (1.8 + 480 / size**0.35 + 2100 / tokens**0.37) * math.exp(rng.gauss(0, 0.003))
            rows.append({"params": size, "tokens": tokens, "flops": 6 * size * tokens, "loss": loss})
        curve = {name: [row[name] for row in rows] for name in ("tokens", "flops", "loss")}
        curve |= {keys.EVALUATED_TOKENS: BUDGETS, "loss": [1.04 * loss for loss in curve["loss"]]}
        histories = {keys.TRUNK_METRIC + name: values for name, values in curve.items()}
        yield trunk, keys.marks(keys.TRUNK) | {keys.ID: trunk}, params | {"sl.params": str(size)}, histories
        for row in rows:
            tags = {
                keys.ID: uuid.uuid4().hex,
                keys.PARENT: trunk,
                keys.TRUNK_ID: trunk,
                keys.TRUNK_EXPERIMENT: "1",
            }
            metrics = {keys.POINT_METRIC + name: [value] for name, value in row.items()}
            yield uuid.uuid4().hex, keys.marks(keys.POINT) | tags, params, metrics


def fill(folder, runs):
    """Straight into MLflow's tables: through its client, 10,000 runs would take minutes."""
    uri = f"sqlite:///{folder}/mlflow.db"
    experiment = MlflowClient(uri).create_experiment(EXPERIMENT, f"{folder}/artifacts")
    rows = {name: [] for name in ("runs", "tags", "params", "metrics", "latest_metrics")}
    for index, (run_id, tags, params, histories) in enumerate(ladder(runs)):
        run = {"run_uuid": run_id}
        times = {"start_time": index + 1, "end_time": index + 1, "artifact_uri": f"{folder}/{run_id}"}
        state = {"status": "FINISHED", "lifecycle_stage": "active", "user_id": ""}
        rows["runs"].append(run | times | state | {"name": f"run {index}", "experiment_id": experiment})
        for table, pairs in (("tags", tags), ("params", params)):
            rows[table] += [run | {"key": key, "value": value} for key, value in pairs.items()]
        for key, values in histories.items():
            metric = run | {"key": key, "timestamp": 1, "is_nan": False}
            rows["metrics"] += [metric | {"step": step, "value": x} for step, x in enumerate(values)]
            rows["latest_metrics"].append(rows["metrics"][-1])
    with create_engine(uri).begin() as connection:
        schema = MetaData()
        schema.reflect(connection, only=list(rows))
        for table, values in rows.items():
            connection.execute(schema.tables[table].insert(), values)
    return uri


def bare_search(uri):
    client, runs, token = MlflowClient(uri), [], None
    while token or not runs:
        page = client.search_runs(["1"], page_token=token)
        runs, token = runs + page, page.token


def run_refit(uri):
    outcome = refit([EXPERIMENT], uri, AnalysisOptions()).only
    return outcome.status, outcome.report


def timed(job, uri):
    client = MlflowClient(uri)
    client.search_experiments(), client.search_registered_models()
    memory, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    result = job(uri)
    seconds = time.perf_counter() - start
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory) / 1024, result


def in_new_process(job, uri):
    """Seconds, added peak memory in MB, and the result; the store is open before the clock starts."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([refit.__module__, "mlflow.store.tracking.sqlalchemy_store"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(timed, job, uri).result()


def measure(runs):
    with TemporaryDirectory() as folder:
        uri = fill(folder, runs)
        full, memory, (status, report) = in_new_process(run_refit, uri)
        assert status == "analyzed", status
        pairs = [[in_new_process(job, uri) for job in (bare_search, run_refit)] for _ in range(REPEATS[runs])]
        assert {again[2][0] for _, again in pairs} == {"unchanged"}
        bare, unchanged = (min(pair[side][0] for pair in pairs) for side in (0, 1))
        return {
            "Bare paged `search_runs` (s)": bare,
            "Unchanged refit (s)": unchanged,
            "Unchanged refit / bare search (target: 1.3 at most)": unchanged / bare,
            "Full analysis (s)": full,
            "Full analysis beyond the search (s; target: 10 at most for 1,000 runs)": full - bare,
            "Memory added by a full analysis (MB)": memory,
            "Report (MB; target: under 8)": Path(report).stat().st_size / 1e6,
        }


def main():
    small, large = map(measure, REPEATS)
    rows = [(name, f"{x:.2f}", f"{large[name]:.2f}", f"{large[name] / x:.1f}×") for name, x in small.items()]
    print_table(["", "1,000 runs", "10,000 runs", "Growth (target: 12× at most)"], rows)


if __name__ == "__main__":
    main()
