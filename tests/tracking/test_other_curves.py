"""The curves of MLflow runs that never used the callback."""

import pytest
from mlflow.entities import Metric

from sl_tracker import load_curves
from tests.logs.written import BATCH, LADDER, PEAK, rates_of


@pytest.mark.parametrize("tokens", ["step*batch", "steps*batch", "seen"])
def test_a_mapping_applies_to_every_evaluation(store, tokens):
    client = store.client
    experiment = client.create_experiment(store.experiment)
    for run in LADDER[:2]:
        run_id = client.create_run(experiment, run_name=run.name).info.run_id
        entries = [*run.entries(), *((step, "seen", step * BATCH) for step in (130, run.steps))]
        client.log_batch(run_id, [Metric(key, value, step, step) for step, key, value in entries])
        for key, value in {"size": run.params, "batch": BATCH, "steps": run.steps}.items():
            client.log_param(run_id, key, value)
        client.set_terminated(run_id)
    client.set_tag(run_id, "sl.left_out", "a bad node")

    columns = {"params": "size", "tokens": tokens, "loss": "val/loss"}
    curves, run = load_curves(store.experiment, tracking_uri=store.uri, columns=columns), LADDER[0]

    assert curves["loss"].tolist() == [run.loss(step) for step in range(50, 501, 50)]
    assert curves["tokens"].tolist() == pytest.approx((BATCH * curves["step"]).tolist())
    assert rates_of(curves, run.name) == pytest.approx(run.rates, abs=0.011 * PEAK)
    assert curves["annealed"].tolist() == [False] * 9 + [True]
