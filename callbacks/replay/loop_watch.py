"""Notices what the loop has changed between two steps. This runs twice on every step of a window."""

import operator
from collections import deque
from itertools import compress, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sl_tracker.callbacks.replay.container_watch import LONGEST_WATCHED, ContainerWatch, differing
from sl_tracker.callbacks.replay.loop_edits import Edit, Encoder, extremes_of
from sl_tracker.callbacks.state.checksums import TensorChecksums, checksum, has_values
from sl_tracker.callbacks.state.containers import ABSENT, SCALARS, Attributes
from sl_tracker.callbacks.state.found import Found
from sl_tracker.callbacks.state.snapshot import Snapshot, tensors_to_copy
from sl_tracker.callbacks.state.tensor_store import TensorStore
from sl_tracker.callbacks.torch_internals import has_step_hooks, local, norms_of, versions_of

# Switching a schedule-free optimizer to evaluation and back moves each weight by a rounding error.
_ROUNDING = 1e-6
_HASHED_IN_FULL = 4096  # bytes of a tensor that is neither a weight nor a buffer
_SAMPLE = TensorChecksums.SAMPLE_BYTES
_GRAD = operator.attrgetter("grad")
_SAME_SUM = 1e-5
_LENGTH, _IS_LEAF, _SUMS = "its length", "whether it is a leaf", "its sum, its least and its greatest"
_NO_GRADIENTS: Edit = ("clear_gradients", None)


class _Gradients(NamedTuple):
    """The gradients that a step has left. Holding the tensors would keep them from being freed."""

    ids: list[int]  # of each weight's gradient, or of None
    versions: list[int]  # of those that there are
    # An edit of them all through `data` shows in the first and the last: in their hashes on the host, and
    # in their norms on an accelerator.
    ends: Any


class LoopWatch:
    """`mark` notes how a call left things, and `edits` tells what has changed since."""

    def __init__(self, fork: Snapshot, store: TensorStore) -> None:
        self._store = store
        self._containers = ContainerWatch(fork.found, Encoder(fork.found, store))
        self._paths, tensors, whole = _watched_tensors(fork)
        self._rounds = any(hasattr(each, "eval") for each in fork.found.optimizers if has_step_hooks(each))
        self._checksums = TensorChecksums(tensors, whole, use_norms=self._rounds)
        self._tensors = tensors
        # One text for each group, which the edits of all steps share.
        self._names = ["\n".join(self._paths[at] for at in group) for group in self._checksums.normed]
        self._reading = self._checksums.read()
        self._trained = fork.found.trained()
        self._gradients = self._read_gradients()

    def mark(self, containers: bool = True, tensors: bool = True) -> None:
        if containers:
            self._containers.mark()
        if tensors:
            self._containers.mark_new_values(by_step=containers)
            self._reading, self._gradients = self._checksums.read(), self._read_gradients()

    def edits(self, tensors: bool = True) -> list[Edit]:
        edits = self._containers.edits()
        if tensors:
            edits += self._containers.edits_of_new_values() + self._tensor_edits() + self._gradient_edits()
        return edits

    def _tensor_edits(self) -> list[Edit]:
        before, now = self._reading, self._checksums.read()
        self._reading = now
        edits: list[Edit] = []
        if before[:3] != now[:3]:
            hashes, versions, addresses = (differing(*pair) for pair in zip(before[:3], now[:3], strict=True))
            changed = hashes | ((versions | addresses) - self._checksums.decided_by_values)
            edits += [
                ("fill", self._paths[at], extremes_of(self._tensors[at], self._store)) for at in changed
            ]
        else:
            versions = set()
        for group, names, old, new in zip(
            self._checksums.normed, self._names, before[3], now[3], strict=True
        ):
            # Whether the norms differ is looked at in the branch, since here it would make the host wait.
            differ = ~torch.isclose(old, new, rtol=_ROUNDING * self._rounds, atol=0, equal_nan=True)
            known = {at: extremes_of(self._tensors[at], self._store) for at in versions.intersection(group)}
            values = {self._paths[at]: extremes for at, extremes in known.items()}
            edits.append(("fill_where", self._store.put(differ), names, values))
        return edits

    def _read_gradients(self) -> _Gradients | None:
        grads = list(map(_GRAD, self._trained.values()))
        present = list(compress(grads, map(operator.is_not, grads, repeat(None))))
        if not present:
            return None
        first, last = local(present[0]), local(present[-1])
        ends = (
            (checksum(first, _SAMPLE), checksum(last, _SAMPLE)) if first.is_cpu else _norms_of_ends(present)
        )
        return _Gradients(list(map(id, grads)), versions_of(present), ends)

    def _gradient_edits(self) -> list[Edit]:
        before, now = self._gradients, self._read_gradients()
        self._gradients = now
        if now is None:
            return [_NO_GRADIENTS]
        edits: list[Edit] = []
        if id(None) in now.ids:
            edits.append(("clear_gradients", [p for p, each in self._trained.items() if each.grad is None]))
        if before is not None and before[:2] == now[:2] and isinstance(now.ends, Tensor):
            edits.append(("compare_gradients", self._store.put(before.ends), self._store.put(now.ends)))
        elif before is None or not _is_part_of(now, before):
            present = [each.grad for each in self._trained.values() if each.grad is not None]
            edits.append(("compare_gradients", None, self._store.put(_norms_of_ends(present))))
        return edits


def _is_part_of(now: _Gradients, before: _Gradients) -> bool:
    """Whether the loop has left the gradients alone, except perhaps for clearing some."""
    if now.ids == before.ids:
        return bool(now.versions == before.versions and now.ends == before.ends)
    marks = [
        set(zip(filter(id(None).__ne__, each.ids), each.versions, strict=True)) for each in (now, before)
    ]
    return marks[0] <= marks[1]


def _norms_of_ends(grads: list[Tensor]) -> Tensor:
    ends = [local(each).to_dense() for each in (grads[0], grads[-1])]
    return norms_of([each.to(ends[0].device) if has_values(each) else ends[0].new_zeros(1) for each in ends])


def summary_of(found: Found) -> dict[tuple[str, Any], Any]:
    """For a checkpoint: plain values by their places, the lengths of containers, and sums of tensors."""
    encode = Encoder(Found(), TensorStore())
    summary: dict[tuple[str, Any], Any] = {}
    for path in found.in_step(found.containers):
        container = found.containers[path]
        if found.scopes[path].in_bulk:
            continue
        if found.objects.get(path) is container.owner and not isinstance(container, Attributes):
            summary[path, _LENGTH] = len(container.owner)
        if summary.get((path, _LENGTH), 0) <= LONGEST_WATCHED and not isinstance(
            container.owner, set | deque
        ):
            contents = container.read()
            for key, each in contents.items() if isinstance(contents, dict) else enumerate(contents):
                if type(key) in SCALARS and _is_plain(each):
                    summary[path, key] = encode(each)
    for path in found.in_step(tensors_to_copy(found, ())):
        summary[path, _IS_LEAF] = found.tensors[path].is_leaf
        tensor = local(found.tensors[path]).detach()
        is_dense = has_values(tensor) and tensor.layout is torch.strided and tensor.numel()
        if is_dense and not found.scopes[path].in_bulk and not tensor.is_complex():
            numbers = tensor if tensor.dtype in (torch.float64, torch.int64) else tensor.float()
            summary[path, _SUMS] = [each.item() for each in (numbers.abs().sum(), *numbers.aminmax())]
    return summary


def edits_across_restart(before: dict[tuple[str, Any], Any], found: Found) -> list[Edit]:
    """No watch ran between the checkpoint and now, so the summary from then is compared with today's."""
    edits: list[Edit] = [("restart",)]
    weights, moments = set(map(id, found.optimized())), found.moment_paths()
    for (path, key), now in summary_of(found).items():
        then = before.get((path, key), ABSENT)
        if repr(then) == repr(now):  # as text, so that NaN equals NaN
            continue
        if key == _LENGTH:
            edits += [("replace", path, [])] if now == 0 and then is not ABSENT else []
        elif key == _IS_LEAF:
            edits += [("detach", path)] if then is False else []
        elif key != _SUMS:
            edits.append(("set", path, key, now))
        elif id(found.tensors[path]) in weights or path.startswith(moments):
            # The order of a sum may differ between machines.
            edited = then is not ABSENT and not np.allclose(then, now, rtol=_SAME_SUM, atol=0)
            edits += [("fill", path, torch.tensor(now[1:], dtype=torch.float64))] if edited else []
        # A batch that was fetched ahead is often fetched anew, and the branch can go on with its own.
        elif now[1] == now[2] and (then is not ABSENT or found.tensors[path].numel() == 1):
            edits.append(("fill", path, torch.tensor(now[1:], dtype=torch.float64)))
    return edits


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return type(value) in SCALARS or issubclass(type(value), np.number)


def unwatched_paths(fork: Snapshot) -> list[str]:
    """What is too large to look at in full on every step. It is compared once, at the window's end."""
    found = fork.found
    moments, buffers = found.moment_paths(), found.buffer_ids()
    return [
        *found.in_step(fork.pickles),
        *(
            path
            for path in found.in_step(fork.copies)
            if not path.startswith(moments)
            if found.scopes[path].in_bulk or not _is_hashed_in_full(found.tensors[path], buffers)
        ),
        *(
            path
            for path in found.in_step(fork.contents)
            if found.scopes[path].in_bulk or len(fork.contents[path]) > LONGEST_WATCHED
        ),
    ]


def _watched_tensors(fork: Snapshot) -> tuple[list[str], list[Tensor], list[bool]]:
    """Their paths, this rank's parts of them, and whether each is checked in full."""
    found = fork.found
    moments, buffers = found.moment_paths(), found.buffer_ids()
    paths = [
        path
        for path in found.in_step(found.tensors)
        if path not in fork.checksums and not found.scopes[path].in_bulk
        if path in fork.copies or has_values(local(found.tensors[path]))
    ]
    whole = [
        not path.startswith(moments) and _is_hashed_in_full(found.tensors[path], buffers) for path in paths
    ]
    return paths, [local(found.tensors[path]) for path in paths], whole


def _is_hashed_in_full(tensor: Tensor, buffers: set[int]) -> bool:
    if isinstance(tensor, nn.Parameter) or id(tensor) in buffers or (tensor.requires_grad and tensor.is_leaf):
        return True
    return tensor.is_cpu and tensor.numel() * tensor.element_size() <= _HASHED_IN_FULL
