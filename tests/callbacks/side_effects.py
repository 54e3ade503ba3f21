"""Kinds of state and of side effect, from which test_any_step.py composes training jobs.

Each is a function that adds to a job: things that its step, its loop and its evaluation do, and values that
the user can see afterwards. `when` is the step on which something happens that happens only once.
"""

import array
import collections
import contextvars
import copy
import dataclasses
import datetime
import functools
import io
import itertools
import json
import multiprocessing
import queue
import random
import sys
import tempfile
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from shutil import rmtree
from types import ModuleType, SimpleNamespace

import numpy as np
import pandas as pd
import safetensors.torch
import torch
import torchmetrics
from scipy.stats import qmc
from sklearn.preprocessing import StandardScaler
from torch.utils.data import DataLoader
from tqdm import tqdm

from tests.callbacks.toy import make_batch

COUNTED = {}  # the point must count, and be right
DOUBTFUL = {}  # the point may also be left out, or the run refused in its first steps


def counted(trait):
    COUNTED[trait.__name__] = trait


def doubtful(trait):
    DOUBTFUL[trait.__name__] = trait


# State that the step changes. Each `job.shift` adds its number to the step's targets.


@counted
def a_counter_from_the_standard_library(job, when):
    counts = collections.Counter()
    job.shift(lambda: (counts.update("a"), counts["a"] / 10)[1])
    job.show(lambda: dict(counts))


@counted
def quasi_random_engines(job, when):
    sobol, halton = torch.quasirandom.SobolEngine(1), qmc.Halton(1, rng=0)
    job.shift(lambda: sobol.draw().item() + halton.random().item())


@counted
def a_scaler_that_learns(job, when):
    scaler = StandardScaler()
    job.shift(lambda: scaler.partial_fit([[job.last_loss]]).mean_.item())
    job.show(lambda: scaler.mean_.item())


@counted
def a_data_frame(job, when):
    table = pd.DataFrame({"calls": [0.0]})

    def shift():
        table.loc[0, "calls"] += 0.1
        return table["calls"].sum()

    job.shift(shift)
    job.show(lambda: table["calls"].sum())


@counted
def buffers_written_in_c(job, when):
    raw, numbers, shared = bytearray(1), array.array("d"), multiprocessing.Value("i", 0)

    def shift():
        raw[0] += 1
        numbers.append(job.last_loss)
        shared.value += 1
        return (raw[0] + sum(numbers) + shared.value) / 50

    job.shift(shift)
    job.show(lambda: [bytes(raw), list(numbers), shared.value])


@counted
def a_large_array(job, when):
    memory = np.zeros(2**22 + 8, dtype=np.uint8)

    def shift():
        memory[-1] += 1
        return memory[-1] / 20

    job.shift(shift)
    job.show(lambda: int(memory[-1]))


@doubtful
def a_large_array_written_once(job, when):
    memory = torch.zeros(2**22 + 8, dtype=torch.uint8)
    job.shift(lambda: memory.data[-1].add_(job.done == when).item())
    job.show(lambda: memory[-1].item())


@counted
def attributes_with_computed_names(job, when):
    class Notes:
        pass

    notes = Notes()

    def shift():
        name = f"slot{job.done % 3}"
        setattr(notes, name, getattr(notes, name, 0) + 0.1)
        return getattr(notes, name)

    job.shift(shift)
    job.show(lambda: dict(vars(notes)))


@counted
def state_behind_calls(job, when):
    variable, singleton = contextvars.ContextVar("calls", default=0), functools.cache(lambda: [0])
    local, _ = threading.local(), singleton()

    def shift(default=[0]):  # noqa: B006
        variable.set((variable.get() or 0) + 1)
        local.calls = getattr(local, "calls", 0) + 1
        singleton()[0] += 1
        default[0] += 1
        shift.calls += 1
        return (variable.get() + local.calls + singleton()[0] + default[0] + shift.calls) / 100

    shift.calls = 0
    job.shift(shift)


@counted
def objects_that_resist_inspection(job, when):
    class Frozen(dict):
        __setitem__ = clear = None

        def __iter__(self):
            raise TypeError

    class Tally:
        calls = 0

    tally = Tally()
    proxy, gone, settings = weakref.proxy(tally), weakref.proxy(Tally()), Frozen(size=0.1)

    def shift():
        proxy.calls += 1
        return proxy.calls * settings["size"] * (gone is not None)

    job.shift(shift)
    job.show(lambda: tally.calls)


@counted
def a_module_imported_inside_the_step(job, when):
    sys.modules["tally_of_calls"] = module = ModuleType("tally_of_calls")
    module.__file__, module.calls = "tally_of_calls.py", 0

    def shift():
        import tally_of_calls

        tally_of_calls.calls += 1
        return tally_of_calls.calls / 20

    job.shift(shift)


@counted
def rows_of_data_that_the_step_changes(job, when):
    rows = [[0] for _ in range(1500)]
    job.shift(lambda: rows[job.done % 3].append(1) or len(rows[0]) / 10)
    job.show(lambda: rows[:3])


@counted
def a_file_that_is_read(job, when):
    file = io.BufferedReader(io.BytesIO(bytes(range(200))))
    job.shift(lambda: file.read(1)[0] / 20)
    job.show(file.tell)


@counted
def own_generators(job, when):
    generators = random.Random(1), np.random.default_rng(1), torch.Generator().manual_seed(1)

    def draw():
        return (
            generators[0].random() + generators[1].random() + torch.rand((), generator=generators[2]).item()
        )

    job.shift(draw)
    job.after(lambda: job.done % 3 or draw())


@counted
def an_average_that_the_step_keeps(job, when):
    averaged = torch.optim.swa_utils.AveragedModel(job.model)
    job.in_step(lambda: job.done % 2 or averaged.update_parameters(job.model))
    job.scored = averaged
    job.show(averaged.state_dict)


@counted
def a_hook_that_the_step_adds(job, when):
    job.in_step(lambda: job.done == when and job.model[2].register_forward_hook(lambda *call: call[2] * 0.9))


@counted
def a_setting_of_pytorch(job, when):
    job.in_step(lambda: setattr(torch.backends.cudnn, "benchmark", job.done % 2 == 0))
    job.in_evaluation(lambda: job.run and torch.use_deterministic_algorithms(True, warn_only=True))
    job.shift(torch.are_deterministic_algorithms_enabled)
    job.shift(lambda: float(job.done > 0 and torch.backends.cudnn.benchmark))


@counted
def views_of_its_data_fetched_one_step_ahead(job, when):
    data = torch.rand(40)
    ahead = [data[:4]]

    def shift():
        now, start = ahead[0].sum().item(), random.randrange(8)
        ahead[0] = data[start : start + 4]
        return now

    job.shift(shift)


@counted
def a_large_shard_that_is_replaced(job, when):
    shards = [torch.zeros(2**22 + 1, dtype=torch.uint8)]
    job.in_step(lambda: job.done == when and shards.__setitem__(0, shards[0] + 1))
    job.shift(lambda: shards[0][job.done].item() * (job.done > when - 2))


@counted
def gradients_left_for_the_loop_to_clear(job, when):
    job.in_step(lambda: job.model[0].weight.sum().backward())
    job.after(job.model.zero_grad)


# Iterators.


@counted
def a_recorded_iterator(job, when):
    def numbers():
        while True:
            yield torch.rand(()).item()

    source = job.recorded(numbers())
    job.shift(lambda: sum(next(source) for _ in range(1 + job.done % 2)))
    job.after(lambda: job.done == when and next(source))


@counted
def an_iterator_that_is_only_named(job, when):
    source, inside = itertools.count(), False
    job.shift(lambda: next(source) if inside else 0)
    job.after(lambda: next(source))
    job.show(lambda: next(source))


@doubtful
def an_iterator_used_once(job, when):
    held = (functools.partial(next, (each for each in range(100))),)
    job.shift(lambda: held[0]() if job.done == when else 0)
    job.show(held[0])


@doubtful
def a_queue(job, when):
    waiting = queue.Queue()
    for number in range(100):
        waiting.put(number)
    take = waiting.get
    job.shift(lambda: take() / 50 if job.done >= when else 0)
    job.show(waiting.qsize)


@doubtful
def an_evaluation_that_takes_the_loops_data(job, when):
    source = itertools.cycle([0.1, 0.2, 0.3])
    job.after(lambda: setattr(job, "offset", next(source)))
    job.in_evaluation(lambda: next(source))


@counted
def an_evaluation_with_an_iterator_of_its_own(job, when):
    sources = (make_batch() for _ in itertools.count()), iter(DataLoader(range(100))), itertools.cycle([1, 2])
    job.in_evaluation(lambda: [next(source) for source in sources])


# What the loop does between steps.


@counted
def numbers_set_by_the_loop(job, when):
    settings = {"weights": [0.0, 0.0]}

    def change():
        settings["weights"][job.done % 2] += 0.1
        job.optimizer.param_groups[0]["weight_decay"] = job.done / 50
        if job.done == when:
            settings["weights"] = [np.float32(0.3), 0.0]

    job.after(change)
    job.shift(lambda: float(sum(settings["weights"])))


@counted
def sums_reset_by_the_loop(job, when):
    total, recent, metric, logged = torch.zeros(3), [], torchmetrics.MeanMetric(), []
    job.in_step(
        lambda: (total.add_(job.last_loss), recent.append(job.last_loss), metric.update(job.last_loss))
    )
    job.shift(lambda: (total.sum().item() + sum(recent)) / 20)

    def reset():
        if job.done % 3 == 0:
            logged.append(metric.compute().item())
            total.data.zero_(), recent.clear(), metric.reset()

    job.after(reset)
    job.show(lambda: logged)


@counted
def a_carried_state_that_the_loop_zeroes(job, when):
    carried = {"state": torch.ones(2)}

    def shift():
        carried["state"] = carried["state"] * 0.9 + job.last_loss
        return carried["state"].mean().item() / 10

    job.shift(shift)
    job.after(lambda: job.done == when and carried["state"].zero_())


@counted
def an_optimizer_reset_by_the_loop(job, when):
    job.after(lambda: job.done == when and job.optimizer.state.clear())


@counted
def weights_swapped_out_and_back(job, when):
    def swap():
        kept = copy.deepcopy(job.model.state_dict())
        job.model.load_state_dict({name: each * 0 for name, each in kept.items()})
        job.model.load_state_dict(kept)

    job.after(lambda: job.done == when and swap())


@counted
def plain_objects_made_by_the_loop(job, when):
    @dataclasses.dataclass
    class Meter:
        total: float = 0.0
        weight: float = 1.0

    class LatePhase(Meter):
        pass

    notes = SimpleNamespace(meter=Meter(), bar=tqdm(disable=True), random=np.random.default_rng(0), at=None)

    def shift():
        notes.meter.total += job.last_loss
        notes.bar.set_postfix(at=str(notes.at))
        return (
            notes.meter.total * notes.meter.weight / 20
            + isinstance(notes.meter, LatePhase)
            + notes.random.random()
        )

    def renew():
        notes.at, notes.random = datetime.datetime.now(), np.random.default_rng(job.done)
        notes.meter.weight = 1 / job.done
        if job.done == when:
            notes.meter, notes.bar, job.model[3] = LatePhase(), tqdm(disable=True), torch.nn.Dropout(0.05)

    job.shift(shift)
    job.after(renew)


@counted
def a_carried_state_that_the_loop_detaches(job, when):
    carried = {"state": (torch.zeros(16),)}

    def shift():
        carried["state"] = (carried["state"][0] / 2 + job.model[0].bias,)
        return carried["state"][0].mean()

    job.shift(shift)
    job.after(lambda: carried.update(state=tuple(each.detach() for each in carried["state"])))


@counted
def a_log_that_the_loop_reopens(job, when):
    logs = [tempfile.TemporaryFile("w")]  # noqa: SIM115

    def reopen():
        logs[0].close()
        logs[0] = tempfile.TemporaryFile("w")  # noqa: SIM115

    job.in_step(lambda: print(job.last_loss, file=logs[0]))
    job.after(lambda: job.done in (when, when + 2) and reopen())


@counted
def autocast_switched_by_the_loop(job, when):
    def switch():
        torch.set_autocast_enabled("cpu", job.done == when)

    job.after(switch)
    job.in_step(lambda: torch.set_autocast_enabled("cpu", False))


@doubtful
def a_layer_with_weights_added_by_the_loop(job, when):
    job.after(lambda: job.done == when and job.model.insert(5, torch.nn.Linear(1, 1)))


@doubtful
def a_hook_with_state_added_by_the_loop(job, when):
    def add():
        calls = []
        job.model[2].register_forward_hook(lambda *call: call[2] * 0.9 ** len(calls.append(0) or calls))

    job.after(lambda: job.done == when and add())


@doubtful
def rows_of_data_changed_late(job, when):
    rows = [{"weight": torch.ones(1), "uses": 0} for _ in range(1500)]

    def shift():
        row = rows[job.done % 2]
        row["uses"] += job.done >= when
        return row["weight"].mul_(0.5 if job.done >= when else 1).item() + row["uses"] / 10

    job.shift(shift)
    job.show(lambda: rows[:2])


@doubtful
def weights_shrunk_through_data(job, when):
    job.after(lambda: job.done == when and job.model[0].weight.data[3].mul_(0.5))


@doubtful
def weights_given_other_memory(job, when):
    job.after(lambda: job.done == when and setattr(job.model[0].bias, "data", job.model[0].bias.data * 0.5))


@doubtful
def one_weight_clamped(job, when):
    job.after(lambda: job.done == when and job.model[4].bias.data.mul_(0.5))


@doubtful
def moments_shrunk(job, when):
    def shrink():
        for state in job.optimizer.state.values():
            state["exp_avg"].data.mul_(0.5)

    job.after(lambda: job.done == when and shrink())


@doubtful
def statistics_updated_by_the_loop(job, when):
    job.after(lambda: job.done == when and job.model(make_batch()[0] + 3))


@doubtful
def gradients_added_by_the_loop(job, when):
    job.after(lambda: job.done == when and job.model[0].weight.square().sum().backward())


@doubtful
def a_teacher_kept_by_the_loop(job, when):
    teacher = copy.deepcopy(job.model[0]).requires_grad_(False)
    job.shift(lambda: teacher(torch.ones(4)).mean().item())
    job.after(lambda: job.done == when and teacher.load_state_dict(job.model[0].state_dict()))


@doubtful
def targets_computed_by_the_loop(job, when):
    targets = np.zeros(4000)

    def compute():
        targets[-16:] = job.model[0].bias.detach().numpy()

    job.shift(lambda: targets[-1])
    job.after(lambda: job.done == when and compute())


@doubtful
def a_long_list_edited_in_the_middle(job, when):
    weights = [0.0] * 1000
    job.shift(lambda: weights[500])
    job.after(lambda: job.done == when and weights.__setitem__(500, 1.0))


@doubtful
def a_step_that_raises_halfway(job, when):
    def fail():
        if job.fails:
            job.model[0].weight.data.mul_(0.9)
            raise ArithmeticError

    job.before_update(fail)
    job.failing_step = when


# What an evaluation does.


@counted
def an_evaluation_that_changes_what_the_loop_reads(job, when):
    job.in_evaluation(lambda: setattr(job, "offset", job.offset + 1))


@counted
def an_evaluation_that_wrecks_the_model(job, when):
    job.after_scoring(
        lambda: (job.optimizer.state.clear(), job.model.double(), job.model[0].weight.data.zero_())
    )


# Checkpoints that the step saves.


def saves(job, write):
    job.in_step(lambda: job.done % 3 == 2 and write(job.model.state_dict(), job.folder))


@counted
def checkpoints_by_torch_save(job, when):
    def write(weights, folder):
        torch.save(weights, folder / "partial.pt")
        (folder / "partial.pt").replace(folder / f"step-{job.done}.pt")
        if job.done > 3:
            (folder / f"step-{job.done - 3}.pt").unlink()
        (folder / "latest.pt").unlink(missing_ok=True)
        (folder / "latest.pt").symlink_to(f"step-{job.done}.pt")

    saves(job, write)


@counted
def checkpoints_by_safetensors(job, when):
    def write(weights, folder):
        (partial := folder / "partial").mkdir()
        safetensors.torch.save_file(weights, partial / "model.safetensors")
        (partial / "loss.json").write_text(json.dumps(job.last_loss))
        rmtree(folder / "whole", ignore_errors=True)
        partial.rename(folder / "whole")

    saves(job, write)


@counted
def checkpoints_by_open(job, when):
    def write(weights, folder):
        np.save(folder / f"loss-{job.last_loss:.6f}.npy", weights["0.weight"].numpy())
        with open(folder / "weights.json", "w") as file:  # noqa: PTH123
            json.dump(weights["0.bias"].tolist(), file)
        assert json.loads(Path(folder, "weights.json").read_text()) == weights["0.bias"].tolist()

    saves(job, write)


@counted
def checkpoints_to_open_and_temporary_files(job, when):
    def write(weights, folder):
        file.seek(0)
        torch.save(weights, file)
        file.flush()
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as partial:
            torch.save(weights, partial)
        Path(partial.name).replace(folder / f"loss-{job.last_loss:.6f}.pt")

    file = (job.folder / "open.pt").open("wb")
    saves(job, write)


@doubtful
def a_step_that_goes_back_to_a_checkpoint(job, when):
    path = job.folder / "good.pt"
    job.in_step(lambda: job.done == when and job.model.load_state_dict(torch.load(path)))
    job.in_step(lambda: job.done in (0, when + 1) and torch.save(job.model.state_dict(), path))


@counted
def checkpoints_from_other_threads(job, when):
    def write(weights, folder):
        thread = threading.Thread(target=torch.save, args=(weights, folder / "thread.pt"))
        thread.start()
        thread.join()
        pool.submit(torch.save, weights, folder / "pool.pt").result()

        saver.waiting.put((weights, folder / "worker.pt"))
        saver.waiting.join()

    def work():
        while True:
            torch.save(*saver.waiting.get())
            saver.waiting.task_done()

    pool, saver = ThreadPoolExecutor(1), SimpleNamespace(waiting=queue.Queue())
    threading.Thread(target=work, daemon=True).start()
    saves(job, write)
