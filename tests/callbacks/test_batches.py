"""Batches come back from the tape as they went in."""

from collections import OrderedDict, defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import BatchEncoding

from sl_tracker.callbacks.state.batches import freeze, thaw
from sl_tracker.callbacks.state.tensor_store import TensorStore, for_checkpoint
from tests.callbacks.toy import ROWS, Job, assert_same

DTYPES = [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64]
tensors = st.builds(
    lambda shape, dtype, turned: (torch.rand(shape) * 3).to(dtype).permute(list(range(len(shape)))[::turned]),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from(DTYPES),
    st.sampled_from([1, -1]),
)
trees = st.recursive(
    tensors | st.none() | st.integers(-9, 9) | st.sampled_from(["tensor", "text"]),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


@given(batch=trees, on_disk=st.booleans())
def test_any_nesting_survives_a_checkpoint(batch, on_disk, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp()
    torch.save(for_checkpoint(freeze(batch, TensorStore(folder if on_disk else None))), folder / "batch.pt")
    assert_same(thaw(torch.load(folder / "batch.pt")), batch)


@pytest.mark.parametrize("kind", [OrderedDict, lambda items: defaultdict(list, items), BatchEncoding])
def test_mappings_keep_their_kind(kind):
    batch = kind({"b": torch.ones(2), "a": np.arange(3)})
    back = thaw(freeze(batch, TensorStore()))
    assert (type(back), list(back), back["a"].tolist()) == (type(batch), ["b", "a"], [0, 1, 2])


def test_layout_and_attributes_are_kept():
    images = torch.randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    back = thaw(freeze(SimpleNamespace(images=images), TensorStore("store"))).images
    assert torch.equal(back, images)
    assert back.stride() == images.stride()
    assert back.data_ptr() != images.data_ptr()


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_data_in_a_read_only_file_is_never_written_to(offline):
    np.save("data.npy", np.random.default_rng(0).normal(size=(200, 5)).astype("float32"))
    job, data = Job(), torch.from_numpy(np.load("data.npy", mmap_mode="r"))
    plain_step = job.step
    job.step = lambda start: plain_step(data[start : start + ROWS].split([4, 1], dim=1))
    run = job.run(budgets=[20 * ROWS])
    for start in range(20):
        run.step(start)
    assert run.points[0].problem == ""
