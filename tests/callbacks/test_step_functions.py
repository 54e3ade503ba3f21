"""Step functions as people write them. Each is replayed exactly or refused in the first steps.

A style builds a job whose learning rate follows `share`, and gives the step, the loop and whatever the
user can see afterwards.
"""

import copy
import functools
import itertools
import random
import sys
import time
from collections import deque, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from sl_tracker import InputError
from sl_tracker.callbacks import ScalingRun
from tests.callbacks import toy
from tests.callbacks.toy import RATE, ROWS, assert_same, loss_of, make_batch, schedule, weights_of

STEPS, WINDOW = 24, (16, 20)
STYLES = {}


def style(build):
    STYLES[build.__name__] = build
    return build


def update(model, optimizer, batch):
    loss = loss_of(model, batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def each_batch(call):
    for _ in range(STEPS):
        call(make_batch())


def scheduled(optimizer, share):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, share)


def set_rate(optimizer, rate):
    for group in optimizer.param_groups:
        group["lr"] = rate


@style
def unregistered_scheduler_and_scaler(model, optimizer, share):
    scheduler = scheduled(optimizer, share)
    scaler = torch.amp.GradScaler("cpu", init_scale=3.0, growth_factor=1.7, growth_interval=3)

    def step(batch):
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model, batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scheduler.step()

    return step, each_batch, lambda: [scaler.state_dict(), scheduler.last_epoch]


@style
def scheduler_stepped_by_the_loop(model, optimizer, share):
    scheduler = scheduled(optimizer, share)

    def loop(call):
        for _ in range(STEPS):
            call(make_batch())
            scheduler.step()

    return functools.partial(update, model, optimizer), loop, scheduler.get_last_lr


@style
def rate_and_momentum_set_by_the_loop(model, optimizer, share):
    def loop(call):
        for done in range(STEPS):
            set_rate(optimizer, RATE * share(done))
            optimizer.param_groups[0]["betas"] = (0.5 + done / 100, 0.99)
            model[3].p = done / 100
            call(make_batch())

    return lambda batch: update(model, optimizer, batch), loop, lambda: model[3].p


@style
def rate_from_a_counter_of_its_own(model, optimizer, share):
    done, losses, recent, totals = 0, [], deque([1.0], maxlen=3), {"loss": 0.0, "sum": torch.zeros(())}

    def step(batch):
        nonlocal done
        set_rate(optimizer, RATE * share(done))
        losses.append(update(model, optimizer, (batch[0] / max(recent), batch[1])))
        recent.append(losses[-1])
        totals["loss"] += losses[-1]
        totals["sum"] += losses[-1]
        done += 1

    return step, each_batch, lambda: [done, losses, list(recent), totals]


@style
def script_with_globals(model, optimizer, share):
    script = {"__name__": "__main__", "model": model, "optimizer": optimizer, "share": share}
    script |= {"update": update, "set_rate": set_rate, "RATE": RATE, "make_batch": make_batch}
    source = f"""
calls = 0
def step(batch):
    global calls
    calls += 1
    set_rate(optimizer, RATE * share(iteration))
    update(model, optimizer, (batch[0] * (1 + iteration % 3), batch[1]))
def loop(call):
    global iteration
    for iteration in range({STEPS}):
        call(make_batch())
"""
    exec(source, script)
    return script["step"], script["loop"], lambda: [script["calls"], script["iteration"]]


@style
def rate_in_a_tensor(model, optimizer, share):
    rate = optimizer.param_groups[0]["lr"] = torch.tensor(RATE, dtype=torch.float64)

    def loop(call):
        for done in range(STEPS):
            rate.fill_(RATE * share(done))
            call(make_batch())

    return (
        lambda batch: update(model, optimizer, batch),
        loop,
        lambda: optimizer.param_groups[0]["lr"] is rate,
    )


@style
def rate_set_inside_a_closure(model, optimizer, share):
    done = SimpleNamespace(steps=0)

    def step(batch):
        def closure():
            set_rate(optimizer, RATE * share(done.steps))
            optimizer.zero_grad()
            loss_of(model, batch).backward()

        optimizer.step(closure)
        done.steps += 1

    return step, each_batch, lambda: done.steps


@style
def gradients_left_for_the_loop_to_read(model, optimizer, share):
    scheduler, norms = scheduled(optimizer, share), []

    def step(batch):
        optimizer.zero_grad(set_to_none=False)
        loss_of(model, batch).backward()
        optimizer.step()
        scheduler.step()

    def loop(call):
        for _ in range(STEPS):
            call(make_batch())
            norms.append(model[0].weight.grad.norm())

    return step, loop, lambda: norms


@style
def gradients_cleared_by_the_loop(model, optimizer, share):
    scheduler = scheduled(optimizer, share)

    def step(batch):
        loss_of(model, batch).backward()
        optimizer.step()

    def loop(call):
        for _ in range(STEPS):
            call(make_batch())
            optimizer.zero_grad()
            scheduler.step()

    return step, loop, list


@style
def unregistered_averages(model, optimizer, share):
    scheduler, twin = scheduled(optimizer, share), copy.deepcopy(model).requires_grad_(False)
    averaged = torch.optim.swa_utils.AveragedModel(model)

    class Shadow:
        __slots__ = ("updates", "values")

        def update(self):
            self.updates += 1
            for name, param in model.named_parameters():
                self.values[name] = 0.9 * self.values.get(name, 0) + 0.1 * param.detach()

    shadow = Shadow()
    shadow.updates, shadow.values = 0, {}

    def step(batch):
        update(model, optimizer, batch)
        scheduler.step()
        averaged.update_parameters(model)
        shadow.update()
        for slow, fast in zip(twin.parameters(), model.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.1)

    return step, each_batch, lambda: [weights_of(twin), weights_of(averaged), shadow.values, shadow.updates]


@style
def second_model_and_optimizer(model, optimizer, share):
    critic = nn.Linear(1, 1)
    second = torch.optim.SGD(critic.parameters(), lr=0.1, momentum=0.9)
    pairs = [(each, scheduled(each, share)) for each in (optimizer, second)]

    def step(batch):
        (critic(model(batch[0])) - batch[1]).square().mean().backward()
        for each, scheduler in pairs:
            each.step()
            each.zero_grad()
            scheduler.step()

    return step, each_batch, lambda: [weights_of(critic), second.state_dict()]


@style
def generators_shared_with_the_loop(model, optimizer, share):
    scheduler = scheduled(optimizer, share)
    own, numpys, pythons = torch.Generator().manual_seed(5), np.random.default_rng(5), random.Random(5)

    def step(batch):
        noise = numpys.normal() + pythons.gauss() + np.random.randn() + random.random()
        update(model, optimizer, (batch[0] + torch.randn(4, generator=own) * float(noise), batch[1]))
        scheduler.step()

    def loop(call):
        for _ in range(STEPS):
            numpys.random(), pythons.random(), np.random.rand(), random.random()
            call(make_batch(own))

    return step, loop, lambda: [own.get_state(), numpys.random(), pythons.random()]


@style
def samples_its_own_batch(model, optimizer, share):
    scheduler, (inputs, targets) = scheduled(optimizer, share), make_batch(rows=100)

    class Loader:
        position = 0

        def __next__(self):
            self.position = (self.position + 7) % 50
            rows = torch.randint(50, (ROWS,)) + self.position
            return inputs[rows], targets[rows]

    loader = Loader()

    def step(_):
        update(model, optimizer, next(loader))
        scheduler.step()

    return step, lambda call: [call(None) for _ in range(STEPS)], lambda: loader.position


@style
def edits_a_reused_batch_in_place(model, optimizer, share):
    scheduler = scheduled(optimizer, share)

    @dataclass
    class Batch:
        pair: tuple
        extra: dict

    def step(batch):
        batch.pair.inputs.mul_(float(batch.extra.pop("scale")[0]))
        update(model, optimizer, batch.pair)
        scheduler.step()

    def loop(call):
        pair = namedtuple("Pair", "inputs targets")(*make_batch())
        for _ in range(STEPS):
            pair.inputs.normal_()
            call(Batch(pair, {"scale": np.random.rand(2), "name": "text"}))

    return step, loop, list


@style
def method_of_a_trainer_that_owns_the_iterator(model, optimizer, share):
    class Trainer:
        calls = 0

        def __init__(self):
            self.scheduler = scheduled(optimizer, share)
            self.batches = (make_batch() for _ in range(STEPS))
            self.log = open("log.txt", "w")  # noqa: SIM115, PTH123

        @property
        def device(self):
            return next(model.parameters()).device

        def step(self, batch):
            Trainer.calls += 1
            print(update(model, optimizer, [each.to(self.device) for each in batch]), file=self.log)
            self.scheduler.step()

        def loop(self, call):
            with self.log:
                for batch in self.batches:
                    call(batch)

    trainer = Trainer()
    return trainer.step, trainer.loop, lambda: Trainer.calls


@style
def state_born_inside_the_window(model, optimizer, share):
    scheduler, seen = scheduled(optimizer, share), []
    model[4].register_forward_hook(
        lambda *call: seen.append(call[2].mean().item()) if model.training else None
    )

    def step(batch):
        loss_of(model, batch).backward()
        if scheduler.last_epoch < WINDOW[0] + 2:
            model[0].weight.grad = None
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    return step, each_batch, lambda: seen


@style
def method_of_a_trainer_whose_loop_takes_from_an_iterator(model, optimizer, share):
    class Trainer:
        def __init__(self):
            self.model, self.batches = model, (make_batch() for _ in range(STEPS))

        def update(self, batch):
            self.model.train()
            update(model, optimizer, batch)
            scheduler.step()
            return {"load": next(model.parameters()).device}

        def load(self):
            return next(self.batches)

        def train(self, call):
            for _ in range(STEPS):
                call(self.load())

    scheduler, trainer = scheduled(optimizer, share), Trainer()
    return trainer.update, trainer.train, list


@style
def sums_losses_without_detaching(model, optimizer, share):
    scheduler, total = scheduled(optimizer, share), 0

    def step(batch):
        nonlocal total
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        total += loss

    return step, each_batch, lambda: [total.item()]


@style
def fetches_views_of_its_data_one_step_ahead(model, optimizer, share):
    scheduler, (inputs, targets) = scheduled(optimizer, share), make_batch(rows=2 * ROWS)
    ahead = inputs[:ROWS], targets[:ROWS]

    def step(_):
        nonlocal ahead
        update(model, optimizer, ahead)
        scheduler.step()
        at = random.randrange(ROWS)
        ahead = inputs[at : at + ROWS], targets[at : at + ROWS]

    return step, each_batch, lambda: [inputs, ahead]


@style
def moves_to_another_large_shard_in_the_window(model, optimizer, share):
    scheduler, shard, at = scheduled(optimizer, share), torch.full([2**22 + 1], 1, dtype=torch.uint8), 0

    def step(batch):
        nonlocal shard, at
        update(model, optimizer, (batch[0] * shard[at], batch[1]))
        scheduler.step()
        at += 1
        if at == WINDOW[0] + 2:
            shard = shard + 1

    return step, each_batch, list


@style
def loop_unfreezes_fills_and_resets_in_the_window(model, optimizer, share):
    scheduler, scale, carried = scheduled(optimizer, share), torch.ones(()), None
    model[0].requires_grad_(False)

    def step(batch):
        nonlocal carried
        carried = batch[0] if carried is None else (carried + batch[0]) / 2
        update(model, optimizer, (carried * scale, batch[1]))
        scheduler.step()

    def loop(call):
        nonlocal carried
        for done in range(STEPS):
            if done == WINDOW[0] + 2:
                model[0].requires_grad_(True)
                scale.fill_(2)
                carried = None
            call(make_batch())

    return step, loop, list


@style
def trains_a_tensor_outside_the_model(model, optimizer, share):
    gain = torch.ones(ROWS, 4, requires_grad=True)
    optimizer.add_param_group({"params": [gain]})
    scheduler = scheduled(optimizer, share)

    def step(batch):
        update(model, optimizer, (batch[0] * gain, batch[1]))
        scheduler.step()

    return step, each_batch, lambda: [gain.detach()]


def start(build, share):
    toy.seed_all()
    model = toy.make_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE)
    return model, optimizer, *build(model, optimizer, share)


@pytest.mark.parametrize("snapshot_dir", [None, "snapshots"])
@pytest.mark.parametrize("name", STYLES)
def test_is_replayed_exactly(name, snapshot_dir, offline, caplog):
    model, optimizer, step, loop, seen = start(STYLES[name], schedule())
    branches = []

    def evaluate():
        branches.append(weights_of(model))
        return toy.validation_loss(model)

    keywords = {"tokens_per_step": ROWS, "budgets": [WINDOW[1] * ROWS], "snapshot_dir": snapshot_dir}
    with ScalingRun(model, optimizer, step, evaluate=evaluate, **keywords) as run:
        loop(run.step)
    trunk = [weights_of(model), optimizer.state_dict(), seen(), toy.next_random_numbers()]
    assert [point.problem for point in run.points] == [""]
    assert not caplog.text

    model, optimizer, step, loop, seen = start(STYLES[name], schedule())
    loop(step)
    assert_same(trunk, [weights_of(model), optimizer.state_dict(), seen(), toy.next_random_numbers()])

    model, _, step, loop, _ = start(STYLES[name], schedule(window=WINDOW))
    scratch = []
    loop(lambda batch: (step(batch), scratch.append(weights_of(model))))
    assert_same(branches[0], scratch[WINDOW[1] - 1])


def takes_from_an_iterator(model, optimizer, share):
    batches = iter([make_batch() for _ in range(100)])
    return lambda _: update(model, optimizer, next(batches)), each_batch, list


def takes_from_an_iterator_without_next(model, optimizer, share):
    batches = iter([make_batch() for _ in range(100)])
    return (
        lambda _: [update(model, optimizer, each) for each in itertools.islice(batches, 1)],
        each_batch,
        list,
    )


def is_given_an_iterator_inside_its_batch(model, optimizer, share):
    def loop(call):
        for _ in range(STEPS):
            call({"micro": (make_batch() for _ in range(2))})

    return lambda batch: [update(model, optimizer, each) for each in batch["micro"]], loop, list


def leaves_the_update_to_the_loop(model, optimizer, share):
    def loop(call):
        for _ in range(STEPS):
            call(make_batch())
            optimizer.step()
            optimizer.zero_grad()

    return lambda batch: loss_of(model, batch).backward(), loop, list


def reads_its_batch_from_the_loop(model, optimizer, share):
    batch = None

    def loop(call):
        nonlocal batch
        for _ in range(STEPS):
            batch = make_batch()
            call(None)

    return lambda _: update(model, optimizer, batch), loop, list


def updates_the_weights_by_hand(model, optimizer, share):
    def step(batch):
        loss_of(model, batch).backward()
        for param in model.parameters():
            param.data -= RATE * param.grad
        model.zero_grad()

    return step, each_batch, list


def updates_one_layer_by_hand(model, optimizer, share):
    optimizer.param_groups[0]["params"] = list(model[:4].parameters())

    def step(batch):
        update(model, optimizer, batch)
        for param in model[4].parameters():
            param.data -= RATE * param.grad
        model.zero_grad()

    return step, each_batch, list


def keeps_its_rate_outside_the_groups(model, optimizer, share):
    def ignore_the_groups(optimizer, *_):
        optimizer.param_groups[0]["lr"] = RATE

    def step(batch):
        hook = optimizer.register_step_pre_hook(ignore_the_groups)
        update(model, optimizer, batch)
        hook.remove()

    return step, each_batch, list


def reads_the_clock(model, optimizer, share):
    def step(batch):
        update(model, optimizer, (batch[0], batch[1] + time.perf_counter_ns() % 9973 / 1000))

    return step, each_batch, list


def has_its_weights_clipped_by_the_loop(model, optimizer, share):
    def loop(call):
        for _ in range(STEPS):
            call(make_batch())
            model[0].weight.data.clamp_(-0.1, 0.1)

    return lambda batch: update(model, optimizer, batch), loop, list


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (takes_from_an_iterator, "the iterator train_step.batches,"),
        (takes_from_an_iterator_without_next, "the iterator train_step.batches,"),
        (is_given_an_iterator_inside_its_batch, "pass that iterator itself"),
        (leaves_the_update_to_the_loop, "cannot be replayed"),
        (reads_its_batch_from_the_loop, "the loop changed train_step.batch "),
        (updates_the_weights_by_hand, "no rate can decay"),
        (updates_one_layer_by_hand, "model.4.bias is trained, but not through the rate"),
        (keeps_its_rate_outside_the_groups, "no rate can decay"),
        (reads_the_clock, "cannot be put back"),
        (has_its_weights_clipped_by_the_loop, "the loop changed model.0.weight "),
    ],
)
def test_is_refused_in_the_first_steps(build, message, offline):
    model, optimizer, step, loop, _ = start(build, schedule())
    run = ScalingRun(model, optimizer, step, evaluate=lambda: 1.0, tokens_per_step=ROWS, budgets=[160])
    with pytest.raises(InputError, match=message):
        loop(run.step)
    assert run.steps <= 3


@pytest.mark.parametrize("build", [takes_from_an_iterator, is_given_an_iterator_inside_its_batch])
def test_needs_no_replay_to_decay_in_the_trunk(build, offline):
    model, optimizer, step, loop, _ = start(build, schedule())
    keywords = {"tokens_per_step": ROWS, "budgets": [STEPS * ROWS], "decay_last": True}
    run = ScalingRun(model, optimizer, step, evaluate=lambda: 1.0, **keywords)
    loop(run.step)
    assert [point.problem for point in run.points] == [""]


def test_an_optimizer_that_calls_its_parents_step_is_decayed_once(offline):
    class Own(torch.optim.AdamW):
        def step(self, closure=None):
            return super().step(closure)

    scratch, job = toy.alone(WINDOW[1], WINDOW), toy.Job()
    job.optimizer = Own(job.model.parameters(), lr=RATE)
    job.scheduler = scheduled(job.optimizer, schedule())
    job.train(WINDOW[1], job.run(budgets=[WINDOW[1] * ROWS], decay_last=True))
    assert [point.problem for point in offline.points] == [""]
    assert_same(weights_of(job.model), weights_of(scratch.model))


def test_an_average_that_the_loop_keeps_and_nothing_uses_costs_no_point(offline, caplog):
    job = toy.Job()
    job.model.register_buffer("shadow", torch.zeros(16, 4))
    averaged = torch.optim.swa_utils.AveragedModel(job.model)
    run = job.run(budgets=[160], state=[averaged], evaluate=lambda: toy.validation_loss(job.model))
    for _ in range(20):
        run.step(make_batch())
        averaged.update_parameters(job.model)
        job.model.shadow.lerp_(job.model[0].weight.detach(), 0.1)
    assert [point.loss for point in run.points] == [toy.validation_loss(toy.alone(20, WINDOW).model)]
    assert not caplog.text


@pytest.mark.parametrize("registered", [False, True])
@pytest.mark.parametrize("every", [1, 7, 15, 100])
def test_scoring_a_copy_that_no_branch_reaches_gives_no_point(registered, every, offline):
    job = toy.Job()
    averaged = torch.optim.swa_utils.AveragedModel(job.model)
    keywords = {"evaluate": lambda: toy.validation_loss(averaged), "state": [averaged] * registered}
    try:
        run = job.run(budgets=[160], **keywords)
        for done in range(1, 21):
            run.step(make_batch())
            if done % every == 0:
                averaged.update_parameters(job.model)
        (problem,) = (point.problem for point in run.points)
    except InputError as error:
        assert run.steps == 3
        problem = str(error)
    assert ("state[0]" if registered else "evaluate.averaged") in problem
    assert "inside the step" in problem


@pytest.mark.parametrize("where", ["step", "evaluate"])
def test_an_exit_in_a_branch_ends_only_the_branch(where, offline):
    class Strict(toy.Job):
        def step(self, batch):
            if where == "step" and run.in_branch and run.steps > 3:
                sys.exit(1)
            return super().step(batch)

    job = Strict()
    run = job.run(budgets=[160], evaluate=lambda: sys.exit(1))
    job.train(STEPS, run)
    assert f"{where} raised SystemExit: 1" in run.points[0].problem
    assert_same(job.state(), toy.alone(STEPS).state())


def test_a_badly_behaved_evaluate_leaves_no_trace(offline):
    def train(**keywords):
        job, own = toy.Job(), torch.Generator().manual_seed(3)

        def evaluate():
            loss = loss_of(job.model, make_batch(own))  # in training mode, so batch norm learns from it
            loss.backward()
            toy.next_random_numbers()
            job.model[0].weight.data.zero_()
            job.model.eval()
            torch.set_grad_enabled(False)
            return loss

        call = job.run(evaluate=evaluate, **keywords).step if keywords else job.step
        for _ in range(STEPS):
            call(make_batch(own))
        return [job.state(), toy.next_random_numbers()]

    assert_same(train(budgets=[160], evaluate_every=5), train())
    assert [log["step"] for log in offline.logs if "loss" in log] == [5, 10, 15, 20]


def test_evaluate_keeps_its_own_files_and_leaves_the_programs(offline):
    job = toy.Job()

    def evaluate():
        for name in ("best.pt", "own.pt"):
            torch.save(weights_of(job.model), name)
        return 1.0

    run = job.run(evaluate=evaluate, budgets=[160], evaluate_every=6)
    torch.save(best := weights_of(job.train(8, run).model), "best.pt")
    job.train(12, run)
    assert_same(
        [torch.load("best.pt"), torch.load("own.pt")], [best, weights_of(toy.alone(20, WINDOW).model)]
    )


def test_a_history_shared_with_evaluate_keeps_its_notes_and_only_the_trunks_steps(offline):
    job, history = toy.Job(), {"train": [], "valid": []}

    def evaluate():
        history["valid"].append(toy.validation_loss(job.model))
        history["note"] = "kept"
        return history["valid"][-1]

    def step(batch):
        history["train"].append(job.step(batch))

    with ScalingRun(
        job.model, job.optimizer, step, evaluate=evaluate, tokens_per_step=ROWS, budgets=[160]
    ) as run:
        each_batch(run.step)
    assert (len(history["train"]), history["note"]) == (STEPS, "kept")
    assert history["valid"] == [run.points[0].loss, toy.validation_loss(job.model)]


def test_a_step_may_read_the_runs_counters(offline):
    def train(share, **keywords):
        job = toy.Job(share)

        def step(batch):
            job.step((batch[0] * (1 + run.steps % 3), batch[1] + run.tokens / 100))

        run = ScalingRun(
            job.model, job.optimizer, step, evaluate=job.evaluate, tokens_per_step=ROWS, **keywords
        )
        return job.train(20, run)

    assert_same(
        train(schedule(), budgets=[160]).evaluated, [weights_of(train(schedule(window=WINDOW)).model)]
    )
