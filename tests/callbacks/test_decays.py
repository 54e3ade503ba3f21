"""The decay reaches every optimizer, whatever it is wrapped in, and may be the user's own."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch.optim import SGD, AdamW, Optimizer

from sl_tracker.callbacks import ScalingRun
from tests.callbacks import toy
from tests.callbacks.toy import RATE, ROWS, Job, assert_same, loss_of, make_batch, schedule, weights_of

WINDOW = (16, 20)


def halves(model):
    return [AdamW(model[:2].parameters(), RATE), SGD(model[2:].parameters(), RATE, momentum=0.9)]


class Container(Optimizer):
    """Only steps the optimizers inside it."""

    def __init__(self, model):
        super().__init__(model.parameters(), {})
        self.inner = halves(model)

    def step(self):
        for each in self.inner:
            each.step()


class SharingGroups(Container):
    def __init__(self, model):
        super().__init__(model)
        self.param_groups = [group for each in self.inner for group in each.param_groups]


class CopyingRates(Optimizer):
    """Hands its own rate on, as ZeroRedundancyOptimizer does."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": RATE})
        self.inner, self.copy = [self], AdamW(model.parameters())

    def step(self):
        self.copy.param_groups[0]["lr"] = self.param_groups[0]["lr"]
        self.copy.step()


def plain_holder(model):
    holder = SimpleNamespace(inner=halves(model))
    holder.step = lambda: [each.step() for each in holder.inner]
    return holder


def made_anew_on_every_step(model):
    holder = SimpleNamespace(inner=[SGD(model.parameters(), RATE)])
    holder.step = lambda: SGD(model.parameters(), holder.inner[0].param_groups[0]["lr"]).step()
    return holder


def train(make, steps, share, **keywords):
    toy.seed_all()
    model = toy.make_model()
    optimizer = make(model)

    def step(batch):
        loss_of(model, batch).backward()
        optimizer.step()
        model.zero_grad()

    def evaluate():
        return toy.validation_loss(model)

    run = keywords and ScalingRun(model, optimizer, step, evaluate=evaluate, tokens_per_step=1, **keywords)
    for done in range(steps):
        for each in optimizer.inner:
            each.param_groups[0]["lr"] = RATE * share(done)
        (run.step if run else step)(make_batch())
    return weights_of(model), evaluate(), run


@pytest.mark.parametrize("decay_last", [False, True])
@pytest.mark.parametrize(
    "make", [Container, SharingGroups, CopyingRates, plain_holder, made_anew_on_every_step]
)
def test_each_rate_is_decayed_exactly_once(make, decay_last, offline):
    weights, _, run = train(make, 20, schedule(), budgets=[20], decay_last=decay_last)
    decayed, loss, _ = train(make, 20, schedule(window=WINDOW))
    assert [(point.problem, point.loss) for point in run.points] == [("", loss)]
    assert_same(weights, decayed if decay_last else train(make, 20, schedule())[0])
    assert offline.facts["lr"] == RATE


class OwnRate(AdamW):
    def __init__(self, model):
        super().__init__(model.parameters())
        self.inner = []

    def step(self):
        self.param_groups[0]["lr"] = RATE
        super().step()


def last_layer_by_hand(model):
    holder = SimpleNamespace(inner=[AdamW(model[:2].parameters())])

    def step():
        holder.inner[0].step()
        model[4].weight.data -= RATE * model[4].weight.grad

    holder.step = step
    return holder


@pytest.mark.parametrize(
    ("make", "problem"), [(OwnRate, "its own learning rate"), (last_layer_by_hand, "4.weight")]
)
def test_a_decay_of_the_trunk_that_misses_a_weight_gives_no_point(make, problem, offline):
    assert problem in train(make, 20, schedule(), budgets=[20], decay_last=True)[2].points[0].problem


def test_a_weight_that_is_updated_by_hand_only_later_costs_its_point(offline):
    def make(model):
        holder = SimpleNamespace(inner=[AdamW(model[:2].parameters())], steps=0)

        def step():
            holder.inner[0].step()
            holder.steps += 1
            model[4].weight.data -= RATE * model[4].weight.grad * (holder.steps > 10)

        holder.step = step
        return holder

    assert "no rate can decay" in train(make, 20, schedule(), budgets=[20])[2].points[0].problem


def test_master_weights_count_as_the_models(offline):
    def make(model):
        masters = [param.detach().clone() for param in model.parameters()]
        holder = SimpleNamespace(inner=[AdamW(masters)])

        def step():
            for master, param in zip(masters, model.parameters(), strict=True):
                master.grad = param.grad
            holder.inner[0].step()
            for master, param in zip(masters, model.parameters(), strict=True):
                param.data.copy_(master)

        holder.step = step
        return holder

    (point,) = train(make, 20, schedule(), budgets=[20])[2].points
    assert (point.problem, point.loss) == ("", train(make, 20, schedule(window=WINDOW))[1])


@pytest.mark.parametrize("decay_last", [False, True])
def test_a_shape_a_floor_and_a_hook_of_the_users_own(decay_last, offline):
    class Following(Job):
        progress = staticmethod(lambda: 0.0)

        def step(self, batch):
            self.model[3].p = 0.2 * (1 - self.progress())
            return super().step(batch)

        def on_decay(self, progress):
            self.optimizer.param_groups[0]["weight_decay"] *= 1 - progress

    def shape(progress):
        return math.cos(progress * math.pi / 2)

    job = Following()
    run = job.run(
        budgets=[20 * ROWS], decay_shape=shape, decay_floor=0.1, on_decay=job.on_decay, decay_last=decay_last
    )
    job.progress = lambda: run.decay_progress
    job.train(20, run)
    assert job.optimizer.param_groups[0]["weight_decay"] == 0.01
    assert offline.facts["decay_shape"].startswith("function 1 0.9952 ")

    scratch = Following(schedule(window=WINDOW, shape=lambda p: 0.1 + 0.9 * shape(p)))
    for done in range(20):
        progress = max(done - 16, 0) / 4
        scratch.progress = lambda progress=progress: progress
        scratch.optimizer.param_groups[0]["weight_decay"] = 0.01 * (1 - progress)
        scratch.train(1)
    assert_same(job.evaluated, [weights_of(scratch.model)])


def test_a_sweep_of_one_groups_rate_is_a_sweep(store):
    for rate in (0.003, 0.01, 0.03):
        toy.seed_all()
        model = toy.make_model()
        matrices = [param for param in model.parameters() if param.dim() == 2]
        others = [param for param in model.parameters() if param.dim() == 1]
        optimizers = [AdamW(others, 0.001), torch.optim.Muon(matrices, rate)]

        def step(batch, model=model, optimizers=optimizers):
            loss_of(model, batch).backward()
            for each in optimizers:
                each.step()
                each.zero_grad()

        place = {"experiment": store.experiment, "tracking_uri": store.uri, "tokens_per_step": ROWS}
        evaluate = lambda model=model: toy.validation_loss(model)  # noqa: E731
        with ScalingRun(model, optimizers, step, evaluate=evaluate, budgets=[10 * ROWS], **place) as run:
            while not run.done:
                run.step(make_batch())

    points = store.points().sort_values("lr")
    assert list(points.lr) == list(points.lr_group_1) == [0.003, 0.01, 0.03]
    assert list(points.lr_group_0) == [0.001] * 3
    assert sum(points.left_out == "") == 1
    assert store.history(store.runs("trunk")[-1], "lr_group_1") == [(10, 0.03)]
