"""Runs in LightGBM's own environment: reads runs as JSON, and writes its forecasts and its time."""

import json
import sys
import time

import lightgbm  # type: ignore[import-not-found]
import numpy as np

# With these settings it ranks the unseen 1M mixtures as well as the RegMix notebook reports.
SETTINGS = {"objective": "regression", "learning_rate": 0.01, "seed": 42, "verbosity": -1, "num_threads": 1}
ROUNDS = 1000

if __name__ == "__main__":
    job, times = json.load(sys.stdin), []
    weights, loss = np.array(job["weights"]), np.array(job["loss"])
    for _ in range(5):
        started = time.process_time()
        model = lightgbm.train(SETTINGS, lightgbm.Dataset(weights, loss), ROUNDS)
        times.append(time.process_time() - started)
    forecasts = [model.predict(np.array(each)).tolist() for each in job["targets"]]
    json.dump({"forecasts": forecasts, "seconds": min(times)}, sys.stdout)
