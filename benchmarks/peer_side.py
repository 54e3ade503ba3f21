"""Runs inside the peer's own environment: reads jobs as JSON, writes its forecasts and fitting times."""

import json
import sys
import time
import warnings

import polars as pl
from simple_scaling_laws import fit

NAMES = {"params": "model_size__n", "tokens": "dataset_size__d", "loss": "test_loss__l"}
QUANTILES = {"loss": "median", "low": "q025", "high": "q975"}


def answer(job: dict) -> dict:
    known = pl.DataFrame({theirs: job["known"][ours] for ours, theirs in NAMES.items()})
    # The peer refuses a run with several token counts, so each branch is a run of its own.
    known = known.with_columns(training_run_id=pl.int_range(pl.len()).cast(pl.String))
    started = time.perf_counter()
    model = fit(known, n_draws=job["draws"])
    seconds = time.perf_counter() - started
    targets = {NAMES[name]: [float(value) for value in job["targets"][name]] for name in ("params", "tokens")}
    forecast = model.predict(pl.DataFrame(targets), kind="new-run")
    columns = {ours: forecast[f"{NAMES['loss']}__{theirs}"].to_list() for ours, theirs in QUANTILES.items()}
    return columns | {"seconds": seconds}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    json.dump([answer(job) for job in json.load(sys.stdin)], sys.stdout)
