"""A tiny model with dropout and batch norm, and ways to compare runs bit for bit."""

import math
import random

import numpy as np
import torch
from torch import nn

ROWS, WARMUP, RATE = 8, 4, 0.01


def seed_all(seed=0):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def make_model():
    return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 1))


def make_batch(generator=None, rows=ROWS):
    inputs = torch.randn(rows, 4, generator=generator)
    return inputs, inputs.prod(1, keepdim=True)


def loss_of(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def validation_loss(model):
    model.eval()
    with torch.no_grad():
        return loss_of(model, make_batch(torch.Generator().manual_seed(1), 32)).item()


def schedule(warmup=WARMUP, window=None, shape=lambda p: 1 - math.sqrt(p)):
    """The share of the peak rate after `done` steps; `window` is the (start, end) of a decay."""

    def share(done):
        if window and done >= window[0]:
            return shape(min(1, (done - window[0]) / (window[1] - window[0])))
        return min(1.0, (done + 1) / warmup)

    return share


def weights_of(model):
    return {name: tensor.detach().clone() for name, tensor in model.state_dict().items()}


def assert_same(left, right):
    """Equal to the last bit, through dicts and lists."""
    if isinstance(left, dict):
        assert left.keys() == right.keys()
        left, right = list(left.values()), [right[key] for key in left]
    if isinstance(left, list | tuple):
        for pair in zip(left, right, strict=True):
            assert_same(*pair)
    elif isinstance(left, torch.Tensor):
        assert torch.equal(left.to_dense(), right.to_dense())
    else:
        assert left == right


def next_random_numbers():
    return random.random(), np.random.random(), torch.rand(1).item()


class Job:
    """An ordinary training job, written as a class."""

    def __init__(self, share=None):
        seed_all()
        self.model = make_model()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=RATE)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, share or schedule())
        self.evaluated = []

    def step(self, batch):
        loss = loss_of(self.model, batch)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        return loss.detach()

    def evaluate(self):
        self.evaluated.append(weights_of(self.model))
        return validation_loss(self.model)

    def run(self, **keywords):
        from sl_tracker.callbacks import ScalingRun

        keywords = {"evaluate": self.evaluate, "tokens_per_step": ROWS} | keywords
        return ScalingRun(self.model, self.optimizer, self.step, **keywords)

    def train(self, steps, run=None):
        for _ in range(steps):
            (run.step if run else self.step)(make_batch())
        return self

    def state(self):
        parts = (self.model, self.optimizer, self.scheduler)
        return [part.state_dict() for part in parts] + [torch.get_rng_state()]

    def load(self, state):
        for part, saved in zip((self.model, self.optimizer, self.scheduler), state, strict=False):
            part.load_state_dict(saved)
        torch.set_rng_state(state[-1])
        return self


def alone(steps, window=None):
    """The job without the callback: a trunk, or a from-scratch run that decays over `window`."""
    return Job(schedule(window=window)).train(steps)
