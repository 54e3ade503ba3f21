"""torchtitan's Llama, optimizer container and schedulers, in four pipeline stages on two ranks.

test_trainer_libraries.py runs this under torchrun. Any failure ends it with a traceback.
"""

import dataclasses
import math
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import ScheduleInterleaved1F1B
from torch.nn.functional import cross_entropy
from torch.utils.flop_counter import FlopCounterMode
from torchtitan.components.optimizer import LRSchedulersContainer, default_adamw
from torchtitan.distributed import pipeline_parallel
from torchtitan.models import llama3
from torchtitan.models.common.attention import ScaledDotProductAttention

from sl_tracker.callbacks import ScalingRun
from tests.callbacks.leave_group import leave_group
from tests.callbacks.toy import assert_same, weights_of

ROWS, CONTEXT, VOCABULARY, LAYERS = 4, 8, 2048, 2
WINDOW, STEPS = (6, 10), 11


def make_llama():
    config = llama3.llama3_configs["debugmodel"](attn_backend="flex")
    # Flex attention has no backward pass on a CPU.
    for layer in config.layers:
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
        layer.attention.rope = dataclasses.replace(layer.attention.rope, max_seq_len=CONTEXT)
    torch.manual_seed(0)
    model = dataclasses.replace(config, layers=config.layers[:LAYERS]).build()
    model.init_states(buffer_device=torch.device("cpu"))
    return model


def loss_of(logits, labels):
    return cross_entropy(logits.flatten(0, 1), labels.flatten())


def batches(seed):
    generator = torch.Generator().manual_seed(seed)
    while True:
        ids = torch.randint(VOCABULARY, (ROWS, CONTEXT + 1), generator=generator)
        yield {"input": ids[:, :-1]}, ids[:, 1:]


class Trainer:
    """Has the outline of torchtitan's trainer, whose step draws from an iterator that it is given."""

    def __init__(self, mesh, decays):
        names = pipeline_parallel._generate_llm_fqn_per_model_part(4, LAYERS)
        self.stages, self.model_parts = pipeline_parallel._pipeline_module_split(
            make_llama(), mesh, "Interleaved1F1B", torch.device("cpu"), names
        )
        self.schedule = ScheduleInterleaved1F1B(self.stages, 2, loss_fn=loss_of)
        config = dataclasses.replace(default_adamw(lr=1e-3), implementation="for-loop")
        self.optimizers = config.build(model_parts=self.model_parts)

        def share(done):
            progress = min((done - WINDOW[0]) / (WINDOW[1] - WINDOW[0]), 1)
            return 1 - math.sqrt(progress) if decays and progress > 0 else min(1, (done + 1) / 2)

        self.lr_schedulers = LRSchedulersContainer(self.optimizers, share)

    def run_schedule(self, run, batch):
        (inputs, labels), losses = batch, []
        if dist.get_rank() == 0:
            run(inputs["input"])
        else:
            run(target=labels, losses=losses)
        return torch.stack(losses).mean().item() if losses else None

    def train_step(self, data_iterator):
        self.optimizers.zero_grad()
        loss = self.run_schedule(self.schedule.step, next(data_iterator))
        self.optimizers.step()
        self.lr_schedulers.step()
        return loss

    @torch.no_grad()
    def validate(self):
        loss = [self.run_schedule(self.schedule.eval, next(batches(seed=1)))]
        dist.broadcast_object_list(loss, src=1)
        return loss[0]

    def train(self, step, steps):
        data = batches(seed=0)
        for _ in range(steps):
            step(data)
        return [weights_of(part) for part in self.model_parts]


def main():
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("pp",))
    trainer, plain, scratch = (Trainer(mesh, decays) for decays in (False, False, True))
    with ScalingRun(
        trainer.model_parts,
        trainer.optimizers,
        trainer.train_step,
        tracking_uri=sys.argv[1],
        experiment="torchtitan",
        evaluate=trainer.validate,
        tokens_per_step=ROWS * CONTEXT,
        budgets=[WINDOW[1] * ROWS * CONTEXT],
        decay=0.4,
    ) as run:
        weights = trainer.train(run.step, STEPS)
    assert_same(weights, plain.train(plain.train_step, STEPS))
    scratch.train(scratch.train_step, WINDOW[1])

    whole, (inputs, labels) = make_llama(), next(batches(seed=0))
    with FlopCounterMode(display=False) as counter:
        loss_of(whole(inputs["input"]), labels).backward()
    (point,) = run.points
    assert (point.problem, point.loss) == ("", scratch.validate())
    assert (point.params, point.tokens) == (sum(p.numel() for p in whole.parameters()), 10 * ROWS * CONTEXT)
    assert math.isclose(point.flops, WINDOW[1] * counter.get_total_flops(), rel_tol=0.01)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    leave_group()
