"""Lightning and Transformers in real processes: on two ranks, and killed with kill -9."""

from pathlib import Path

import pytest
import torch

from tests.callbacks import killed_in_frameworks as killed
from tests.callbacks.fronts import tokens_after, true_loss, window_of
from tests.callbacks.launch import python
from tests.callbacks.toy import assert_same, schedule
from tests.stores import Store


def test_two_ranks_score_each_example_once(tmp_path, store):
    finished = python(tmp_path, "-m", "tests.callbacks.validating_on_ranks", store.uri)
    assert finished.returncode == 0, finished.stderr[-6000:]


def test_jobs_that_are_killed_end_as_if_they_never_were(served_store, tmp_path, cli):
    finished = python(tmp_path, "-m", killed.__name__, served_store.experiment, served_store.uri)
    assert finished.returncode == 0, finished.stderr[-6000:]
    exits = [code for set_up in killed.SET_UPS for code in Path(set_up, "exits").read_text().split()]
    expected = ["-9" if death else "0" for deaths in killed.SET_UPS.values() for death in deaths]
    assert exits == expected, finished.stderr[-6000:]
    assert cli("sync").code == 0

    windows = [window_of(budget, killed.DECAY) for budget in killed.BUDGETS]
    for set_up in killed.SET_UPS:

        def alone(steps, window=None, set_up=set_up):
            job, front = killed.make_job(set_up, steps, share=schedule(window=window))
            return job.train(front)

        assert_same(torch.load(f"{set_up}/final.pt"), alone(killed.STEPS).weights)
        store = Store(served_store.uri, f"{served_store.experiment}-{set_up}")
        (trunk,) = store.runs("trunk")
        assert trunk.info.status == "FINISHED", set_up
        steps = range(1, killed.STEPS + 1)
        assert set(store.history(trunk, "tokens")) == {(step, tokens_after(step)) for step in steps}
        # Each life of a framework's own logger makes a run, which is no point.
        points = store.points().dropna(subset="tokens").sort_values("tokens")
        assert list(points.left_out) == ["", ""], set_up
        assert list(points.tokens) == [tokens_after(end) for _, end in windows]
        losses = [true_loss(alone(window[1], window).model) for window in windows]
        assert list(points.loss) == pytest.approx(losses, rel=1e-6)
