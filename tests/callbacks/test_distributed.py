"""Two real processes under torchrun; the cases are in on_ranks.py."""

import json
from types import SimpleNamespace

import pytest

from tests.callbacks.launch import torchrun
from tests.callbacks.on_ranks import BUDGET, CASES
from tests.stores import Store


@pytest.fixture(scope="module")
def launched(tmp_path_factory, new_database):
    folder = tmp_path_factory.mktemp("ranks")
    uri = new_database(folder)
    finished = torchrun(folder, "-m", "tests.callbacks.on_ranks", uri)
    verdicts = [json.loads(path.read_text()) for path in sorted(folder.glob("verdicts-*.json"))]
    return SimpleNamespace(uri=uri, verdicts=verdicts, log=finished.stderr[-3000:])


@pytest.mark.parametrize("name", CASES)
def test_on_both_ranks(name, launched):
    assert [verdicts.get(name) for verdicts in launched.verdicts] == ["passed"] * 2, launched.log


@pytest.mark.parametrize("experiment", ["ddp", "fsdp2", "dcp", "fork", "resume-False"])
def test_the_ranks_make_one_trunk_and_one_point(experiment, launched):
    store = Store(launched.uri, experiment)
    assert len(store.runs("trunk")) == 1
    assert [(point.tokens, point.left_out) for point in store.points().itertuples()] == [(BUDGET, "")]
