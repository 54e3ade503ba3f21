"""kill -9 at chosen and at random moments, against a real MLflow server."""

import torch

from tests.callbacks.killed import BUDGETS, STEPS
from tests.callbacks.launch import python
from tests.callbacks.toy import ROWS, alone, assert_same, validation_loss, weights_of


def test_a_run_killed_seven_times_ends_as_if_it_never_was(served_store, tmp_path, cli):
    store = served_store
    finished = python(tmp_path, "-m", "tests.callbacks.killed", store.experiment, store.uri)
    assert finished.stdout.split() == ["-9"] * 7 + ["0"], finished.stderr
    assert cli("sync").code == 0

    assert_same(torch.load("final.pt"), weights_of(alone(STEPS).model))
    (trunk,) = store.runs("trunk")
    assert trunk.info.status == "FINISHED"
    assert set(store.history(trunk, "tokens")) == {(step, step * ROWS) for step in range(1, STEPS + 1)}

    assert len(store.runs("point")) == len(BUDGETS)
    points = store.points().sort_values("tokens")
    assert (list(points.tokens), set(points.left_out)) == (BUDGETS, {""})
    windows = [(16, 20), (24, 30), (32, 40)]
    assert list(points.loss) == [validation_loss(alone(end, (start, end)).model) for start, end in windows]
