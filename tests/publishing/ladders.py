"""Ladders that follow a known law, logged as the callback's records would be."""

import math
import random
import uuid

from sl_tracker.tracking.spool.destination import Destination
from sl_tracker.tracking.spool.files import Header
from sl_tracker.tracking.spool.writer import now

SIZES = (1e7, 3e7, 1e8, 3e8, 1e9)
BUDGETS = (1e9, 2e9, 4e9, 8e9)
EVALUATIONS = [5e8 * step for step in range(1, 17)]


def true_loss(params, tokens):
    wobble = random.Random(f"{params} {tokens}").gauss(0, 0.001)
    return (1.8 + 480 / params**0.35 + 2100 / tokens**0.37) * math.exp(wobble)


class Trunk:
    def __init__(self, store, params, name=None, **facts):
        self.params, self.facts = params, facts
        header = Header(uuid.uuid4().hex, "", store.experiment, "", "", name or f"n{params:.0e}", True, now())
        self.destination = Destination(store.client, header)
        self._send(kind="facts", facts={"params": str(params), **facts})
        self.run_id = self.destination._run.info.run_id

    def _send(self, **record):
        self.destination.send([{"time": now(), **record}])

    def evaluate(self, tokens, factor=1.0):
        """Un-annealed, so a few percent above the law."""
        losses = {at: 1.04 * factor * true_loss(self.params, at) for at in tokens}
        self.destination.send(
            [
                {
                    "kind": "metrics",
                    "time": now(),
                    "step": int(at / 1e6),
                    "metrics": {"tokens": at, "loss": x, "lr": 0.001},
                }
                for at, x in losses.items()
            ]
        )
        return self

    def branch(self, budgets=BUDGETS, factor=1.0):
        for tokens in budgets:
            loss = factor * true_loss(self.params, tokens)
            metrics = {
                "params": self.params,
                "tokens": tokens,
                "flops": 6 * self.params * tokens,
                "loss": loss,
            }
            self._send(
                kind="point",
                budget=int(tokens),
                step=int(tokens / 1e6),
                metrics=metrics,
                facts=self.facts,
                problem="",
            )
        return self

    def plan(self, budgets=BUDGETS):
        """Say, as the callback does, that each of these budgets ends in a decay."""
        facts = {
            "budgets": " ".join(f"{each:.0f}" for each in budgets),
            "decay": "0.2",
            "decay_shape": "sqrt",
        }
        self._send(kind="facts", facts=facts)
        return self

    def end(self):
        self._send(kind="end", failed=False)
        return self


def log_ladder(store, sizes=SIZES, **facts):
    return [Trunk(store, params, **facts).plan().evaluate(EVALUATIONS).branch().end() for params in sizes]


def current(store, model=None):
    """The id of the run that the alias points to."""
    return store.client.get_model_version_by_alias(model or f"{store.experiment}-law", "current").run_id


def analysis_ids(store):
    return [run.info.run_id for run in store.runs("analysis")]


def without_drawing(analysis, folder):
    """Stands in for write_analysis where the report, which takes seconds to draw, is not under test."""
    folder.mkdir()
    analysis.fit.save(folder / "fit.json")
