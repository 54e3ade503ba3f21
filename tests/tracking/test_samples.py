"""What version 1 wrote must go on opening. Add samples for a new version; never edit these."""

import json
import shutil
from pathlib import Path

from mlflow.entities import Metric, Param

SAMPLES = Path(__file__).parent / "samples"


def stored_runs(trunk_run_id):
    return json.loads((SAMPLES / "keys-1.json").read_text().replace("TRUNK_RUN_ID", trunk_run_id))


def test_the_stored_spool_gives_the_stored_keys(store, cli, tmp_path):
    folder = shutil.copytree(SAMPLES, tmp_path / "carried")

    assert cli("sync", "--spool", folder, "--tracking-uri", store.uri).code == 0

    runs = store.runs()
    found = [{"status": run.info.status, **run.data.to_dictionary()} for run in runs]
    assert found == stored_runs(runs[0].info.run_id)


def test_the_stored_keys_give_their_points(store):
    client, run_ids = store.client, []
    experiment_id = client.create_experiment(store.experiment)
    for index in range(3):
        stored = stored_runs(run_ids[0] if run_ids else "")[index]
        run_ids.append(client.create_run(experiment_id, index + 1, stored["tags"]).info.run_id)
        metrics = [Metric(key, value, 1, 1) for key, value in stored["metrics"].items()]
        client.log_batch(run_ids[-1], metrics, [Param(*pair) for pair in stored["params"].items()])
        client.update_run(run_ids[-1], stored["status"])

    good, diverged = store.points().to_dict("records")

    expected = {"study": "c4", "run": "small", "params": 1e6, "tokens": 1e6, "flops": 6e12, "loss": 3.125}
    expected |= {"left_out": "", "lr": 0.003, "pass@8": 0.25}
    assert {name: good[name] for name in expected} == expected
    assert (diverged["tokens"], diverged["left_out"]) == (2e6, "diverged")
