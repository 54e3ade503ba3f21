"""N, tokens and FLOPs over real pipeline and tensor ranks; the cases are in counting_on_ranks.py."""

import json
from functools import cache

import pytest
import torch
import torch.distributed as dist

from sl_tracker.callbacks.core.ranks import Ranks
from tests.callbacks.counting_on_ranks import CASES
from tests.callbacks.launch import torchrun


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    @cache
    def launched(ranks):
        folder = tmp_path_factory.mktemp("counting")
        finished = torchrun(folder, f"--nproc-per-node={ranks}", "-m", "tests.callbacks.counting_on_ranks")
        return [json.loads(path.read_text()) for path in folder.glob("verdicts-*.json")], finished.stderr

    return launched


@pytest.mark.parametrize(("ranks", "name"), [(ranks, name) for ranks in CASES for name in CASES[ranks]])
def test_on_every_rank(ranks, name, launch):
    verdicts, log = launch(ranks)
    assert [each.get(name) for each in verdicts] == ["passed"] * ranks, log[-3000:]


@pytest.mark.parametrize(
    ("backends", "model", "sent_from"),
    [("cuda:nccl", "cpu", "cuda"), ("cuda:nccl", "cuda:1", "cuda:1"), ("cpu:gloo,cuda:nccl", "cpu", "cpu")],
)
def test_collectives_use_a_device_that_the_backend_supports(backends, model, sent_from, monkeypatch):
    answers = {"is_initialized": True, "get_rank": 0, "get_world_size": 2, "get_backend_config": backends}
    for name, answer in answers.items():
        monkeypatch.setattr(dist, name, lambda *_, answer=answer: answer)
    assert Ranks(None, torch.device(model)).device == torch.device(sent_from)
