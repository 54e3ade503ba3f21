"""Experiments that never used the callback."""

from pathlib import Path

import pytest
from mlflow.entities import Metric, Param

from sl_tracker import read_points
from sl_tracker.errors import InputError
from sl_tracker.points.table import one_study
from sl_tracker.tracking.client import find_experiment

MAPPING = {"params": "n_params", "tokens": "tokens_seen", "loss": "val_loss"}


def log_run(store, name="run", *, params=(), metrics=(), status="FINISHED", tags=None):
    """A metric is a value at step 100, or (value, step, time)."""
    client = store.client
    experiment_id = find_experiment(client, store.experiment, create=True).experiment_id
    run_id = client.create_run(experiment_id, run_name=name, tags=tags).info.run_id
    params = {"n_params": "124M", **dict(params)}
    metrics = {"tokens_seen": 2e9, "val_loss": 3.0, "train_loss": 2.9, **dict(metrics)}
    entries = {
        key: x if isinstance(x, tuple) else (x, 100, 100) for key, x in metrics.items() if x is not None
    }
    client.log_batch(
        run_id,
        [Metric(key, value, time, step) for key, (value, step, time) in entries.items()],
        [Param(key, str(value)) for key, value in params.items()],
    )
    client.update_run(run_id, status)
    return run_id


def test_without_a_mapping_the_likely_keys_and_the_flags_are_listed(cli, store):
    log_run(store)

    result = cli(
        "predict", "--experiment", "ladder", "--tracking-uri", store.uri, "--params", "1B", "--tokens", "1T"
    )

    assert result.code == 1
    assert "loss: likely keys are val_loss (such as 3), train_loss (such as 2.9)" in result.err
    assert "--column params=n_params --column tokens=tokens_seen --column loss=val_loss" in result.err


def test_a_mistyped_key_is_named(store):
    log_run(store)
    with pytest.raises(
        InputError, match=r"(?s)no run has the key 'val_los' that loss.*likely keys are val_loss"
    ):
        store.points(columns=MAPPING | {"loss": "val_los"})


def test_a_mapped_experiment_is_fitted_from_the_command_line(cli, store):
    for params in (1e6, 1e7, 1e8, 1e9):
        for tokens in (1e9, 1e10, 1e11):
            loss = 1.7 + 400 / params**0.34 + 400 / tokens**0.28
            log_run(store, params={"n_params": params}, metrics={"tokens_seen": tokens, "val_loss": loss})
    flags = [word for pair in MAPPING.items() for word in ("--column", "=".join(pair))]
    source = ["--experiment", "ladder", "--tracking-uri", store.uri, "--law", "chinchilla", "--draws", 50]

    result = cli("predict", *source, *flags, "--params", "10B", "--tokens", "1T", "--json")

    assert result.json["loss"] == pytest.approx(1.7 + 400 / 1e10**0.34 + 400 / 1e12**0.28, rel=1e-4)


def test_keys_with_our_own_names_need_no_mapping_unless_the_loss_is_in_doubt(store):
    plain = {"tokens": 2e9, "loss": 3.0, "val_loss": None, "train_loss": None}
    log_run(store, params={"params": 1e8}, metrics=plain)
    assert store.points()["loss"].tolist() == [3.0]

    log_run(store, params={"params": 1e8}, metrics=plain | {"eval_loss": 3.1})
    with pytest.raises(InputError, match="--column loss=eval_loss"):
        store.points()


@pytest.mark.parametrize(
    ("columns", "params", "tokens"),
    [
        ({"params": "12*layers*width*width + 1e+3*width"}, 12 * 2 * 100**2 + 1e5, 2e9),
        ({"tokens": "step*params.width*1k"}, 124e6, 100 * 100 * 1000),
        ({"tokens": None, "flops": "compute"}, 124e6, 1e9),
        ({"params": None, "flops": "compute"}, 62e6, 2e9),
    ],
)
def test_sizes_can_be_worked_out(store, columns, params, tokens):
    log_run(store, params={"layers": 2, "width": 100}, metrics={"compute": 6 * 124e6 * 1e9, "width": 7.0})
    columns = {
        ours: key and key.replace("*width", "*params.width") for ours, key in (MAPPING | columns).items()
    }

    [row] = store.points(columns={ours: key for ours, key in columns.items() if key}).to_dict("records")

    assert (row["params"], row["tokens"], row["train_loss"]) == (params, tokens, 2.9)


def test_a_size_in_millions_must_be_said_to_be(store):
    log_run(store, params={"n_params": 124})
    with pytest.raises(InputError, match=r"params=n_params\*1e6"):
        store.points(columns=MAPPING)
    assert store.points(columns=MAPPING | {"params": "n_params*1e6"})["params"].tolist() == [124e6]


def test_only_finished_runs_with_a_full_schedule_count(store):
    log_run(store, "decayed", params={"lr": 0.01}, metrics={"lr-AdamW": 0.001})
    log_run(store, "loss with no step", metrics={"val_loss": (3.0, 0, 200)})
    log_run(store, "constant", params={"lr": 0.01}, metrics={"lr-AdamW": 0.01})
    log_run(store, "stale", metrics={"val_loss": (3.0, 50, 50)})
    log_run(store, "killed", status="KILLED")
    log_run(store, "infinite", metrics={"val_loss": float("inf")})
    log_run(store, "nan", metrics={"val_loss": float("nan")})
    log_run(store, "keyless", metrics={"tokens_seen": None})
    log_run(store, "tagged", tags={"sl.left_out": ""})

    points = store.points(columns=MAPPING)

    assert dict(zip(points["name"], points["left_out"].str.partition(" (")[0], strict=True)) == {
        "decayed": "",
        "loss with no step": "",
        "constant": "not annealed: its learning rate ended at 100% of the peak",
        "stale": "not annealed: its last val_loss is from step 50 of 100",
        "killed": "unfinished: its status is killed",
        "infinite": "diverged: its loss is not finite",
        "nan": "diverged: its loss is not finite",
        "keyless": "it has no key 'tokens_seen'",
        "tagged": "tagged sl.left_out",
    }
    taken = store.points(columns=MAPPING | {"annealed": "1"}).query("left_out == ''")
    assert set(taken["name"]) == {"decayed", "loss with no step", "constant", "stale"}


def test_runs_on_different_data_are_apart_unless_the_user_maps_the_study(store):
    for dataset in ("c4", "pile"):
        log_run(store, params={"dataset": dataset, "group": "all"})

    with pytest.raises(InputError, match="'data=c4', 'data=pile'"):
        one_study(store.points(columns=MAPPING), None)
    assert set(store.points(columns=MAPPING | {"study": "group"})["study"]) == {"all"}


def test_a_password_in_the_name_of_a_data_set_stays_out_of_the_points(store):
    log_run(store, params={"dataset": "s3://reader:a-long-secret@bucket/c4"})
    log_run(store, tags={"sl.data": "s3://reader:a-long-secret@bucket/pile"})
    table = store.points(columns=MAPPING).to_csv()
    assert ("bucket/c4" in table, "bucket/pile" in table, "a-long-secret" in table) == (True, True, False)


def test_runs_and_tables_doubt_the_same_units(store):
    log_run(store, metrics={"tokens_seen": 2500.0})
    Path("runs.csv").write_text("n_params,tokens_seen,val_loss\n124M,2500,3")
    for read in (lambda: store.points(columns=MAPPING), lambda: read_points("runs.csv")):
        with pytest.raises(InputError, match="it makes 2e-05 tokens per parameter"):
            read()
