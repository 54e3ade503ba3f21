"""Cases that test_counting_on_ranks.py runs under torchrun, all in one launch for each number of ranks."""

import copy
import json
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.nn.parallel import DistributedDataParallel

from sl_tracker import InputError
from sl_tracker.callbacks import ScalingRun
from sl_tracker.callbacks.trunk import run_log
from tests.callbacks.leave_group import leave_group

CASES = {2: {}, 4: {}}
ROWS, LENGTH, WIDTH, SIZE, VOCABULARY, STEPS = 4, 6, 16, 4, 50, 3
TOKENS = ROWS * LENGTH
BLOCK, TABLE = 4 * WIDTH * WIDTH + 4 * WIDTH, VOCABULARY * WIDTH
FACTS = {}


def case(ranks):
    return lambda function: CASES[ranks].setdefault(function.__name__, function)


class Recorder:
    def __init__(self, **_):
        self.describe = FACTS.update
        self.log = self.point = self.close = lambda *_, **__: None

    def state_dict(self):
        return {"trunk": "0" * 32}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        heads = (each(x).unflatten(-1, (-1, SIZE)).transpose(1, 2) for each in (self.q, self.k, self.v))
        return x + self.o(scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


def layers(blocks=2):
    torch.manual_seed(0)
    table = nn.Embedding(VOCABULARY, WIDTH)
    return nn.Sequential(table, *(Block() for _ in range(blocks)), nn.Linear(WIDTH, VOCABULARY, bias=False))


def flops_per_token(blocks=2):
    return blocks * (6 * 4 * WIDTH * WIDTH + 12 * WIDTH * LENGTH) + 6 * TABLE


def batches(replica=0):
    return torch.randint(VOCABULARY, (STEPS, ROWS, LENGTH), generator=torch.Generator().manual_seed(replica))


def loss_of(logits, ids):
    return cross_entropy(logits.flatten(0, 1), ids.flatten())


def alone():
    return [dist.new_group([rank]) for rank in range(dist.get_world_size())][dist.get_rank()]


def train(model, backward=None, data=None, **keywords):
    FACTS.clear()
    optimizer = torch.optim.SGD(
        nn.ModuleList(model if isinstance(model, list) else [model]).parameters(), foreach=False
    )

    def step(ids):
        backward(ids) if backward else loss_of(model(ids), ids).backward()
        optimizer.step()
        optimizer.zero_grad()

    with ScalingRun(model, optimizer, step, **{"tokens_per_step": TOKENS} | keywords) as run:
        for ids in batches() if data is None else data:
            run.step(ids)
    return run


def check(run, blocks=2, replicas=1, tables=2):
    assert (run.params, run.tokens) == (blocks * BLOCK + tables * TABLE, replicas * STEPS * TOKENS)
    assert run.flops / run.tokens == pytest.approx(flops_per_token(blocks))
    if dist.get_rank() == 0:
        assert (FACTS["head_params"], FACTS["non_embedding_params"]) == (TABLE, blocks * BLOCK)
        assert FACTS["flops_per_token"] == pytest.approx(flops_per_token(blocks))


def with_dtensor(model, mesh):
    plan = {name: ColwiseParallel() for name in "qkv"} | {"o": RowwiseParallel()}
    for block in model:
        if isinstance(block, Block):
            parallelize_module(block, mesh, plan)
    return model


class Sum(torch.autograd.Function):
    """Sums over the ranks in the forward pass or in the backward pass, as Megatron's two operators do."""

    @staticmethod
    def forward(ctx, x, forward):
        ctx.forward, x = forward, x.clone()
        dist.all_reduce(x, group=Sum.group) if forward else None
        return x

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        None if ctx.forward else dist.all_reduce(gradient, group=Sum.group)
        return gradient, None


class RowLinear(nn.Linear):
    def forward(self, x):
        return Sum.apply(x @ self.weight.T, True) + self.bias


def by_hand(model, zeros=False, rank=None, group=None):
    Sum.group, rank = group, dist.get_rank(group) if rank is None else rank
    for block in model[1:-1]:
        for layer in (block.q, block.k, block.v):
            layer.weight, layer.bias = (
                nn.Parameter(each.chunk(2)[rank].clone()) for each in layer.parameters()
            )
            layer.register_forward_pre_hook(lambda _, args: Sum.apply(args[0], False))
        whole, block.o = block.o, RowLinear(WIDTH // 2, WIDTH)
        block.o.weight, block.o.bias = nn.Parameter(whole.weight.chunk(2, 1)[rank].clone()), whole.bias
        for each in (block.q.bias, block.k.bias, block.v.bias, block.o.bias, block.o.weight) if zeros else ():
            nn.init.zeros_(each)
    return model


def pipeline(parts, indices, kind, group=None):
    """The backward pass of a schedule of two micro-batches."""
    count = 2 * len(parts)
    stages = [
        pipelining.PipelineStage(part, index, count, torch.device("cpu"), group=group)
        for part, index in zip(parts, indices, strict=True)
    ]
    schedule = getattr(pipelining, f"Schedule{kind}")(
        stages if len(stages) > 1 else stages[0], 2, loss_fn=loss_of
    )
    target = batches()[0]
    return lambda ids: schedule.step(*[ids] * (0 in indices), target=target if count - 1 in indices else None)


def half(model, rank):
    return [model[:2], model[2:]][rank]


@case(2)
def dtensor_layers():
    mesh = init_device_mesh("cpu", (2,))
    for keywords in ({"data_group": alone()}, {}, {"tokens_per_step": torch.numel}):
        check(train(with_dtensor(layers(), mesh), **keywords))
    run = train(with_dtensor(layers(), mesh), flops_per_token=5)
    assert (run.tokens, run.flops) == (STEPS * TOKENS, 5 * STEPS * TOKENS)


@case(2)
def layers_split_by_hand():
    check(train(by_hand(layers()), data_group=alone()))
    check(train(by_hand(layers())))
    check(train(by_hand(layers(), zeros=True), data_group=alone()))
    check(train(by_hand(layers()), flops_per_token=flops_per_token()))


@case(2)
def shards_that_cannot_be_told_from_copies_are_refused():
    with pytest.raises(InputError, match="pass active_params= and flops_per_token="):
        train(by_hand(layers(), rank=0), data_group=alone())
    run = train(by_hand(layers(), rank=0), data_group=alone(), active_params=9000, flops_per_token=7)
    assert (run.params, run.flops) == (9000, 7 * STEPS * TOKENS)


@case(2)
def copies_count_once():
    check(train(layers(), data_group=alone()))
    check(train(DistributedDataParallel(layers())), replicas=2)
    model = [DistributedDataParallel(half(layers(), index)) for index in range(2)]
    run = train(model, lambda ids: loss_of(model[1](model[0](ids)), ids).backward(), batches(dist.get_rank()))
    check(run, replicas=2)


@case(2)
def unrelated_weights_on_one_batch_are_refused():
    model = layers()
    torch.manual_seed(dist.get_rank())
    model[1].q.reset_parameters()
    with pytest.raises(InputError, match="pass active_params="):
        train(model, data_group=alone())
    with pytest.raises(InputError, match="pass data_group="):
        train(model)


@case(2)
def fsdp2_ranks_have_batches_of_their_own():
    model, mesh = layers(), init_device_mesh("cpu", (2,))
    for module in (model[1], model[2], model):
        fully_shard(module, mesh=mesh)
    check(train(model), replicas=2)


@case(2)
def pipeline_schedules():
    rank = dist.get_rank()
    for kind, keywords in [("GPipe", {"data_group": alone()}), ("1F1B", {})]:
        part = half(layers(), rank)
        check(train(part, pipeline([part], [rank], kind), **keywords))


@case(2)
def interleaved_stages_in_a_list():
    rank = dist.get_rank()
    for kind in ("Interleaved1F1B", "InterleavedZeroBubble"):
        model = layers(4)
        parts = [model[:2], model[2], model[3], model[4:]][rank::2]
        check(train(parts, pipeline(parts, [rank, rank + 2], kind)), blocks=4)


@case(2)
def only_the_first_stage_sees_the_batch():
    rank = dist.get_rank()
    part = half(layers(), rank)
    data = [None] * STEPS if rank else batches()
    check(train(part, pipeline([part], [rank], "GPipe"), data, tokens_per_step=torch.numel))
    with pytest.raises(InputError, match="pass tokens_per_step="):
        train(part, pipeline([part], [rank], "GPipe"), data, tokens_per_step=None)


@case(2)
def weights_tied_across_stages():
    rank, model = dist.get_rank(), layers()
    model[-1].weight = model[0].weight
    part = half(model, rank)
    check(train(part, pipeline([part], [rank], "GPipe")), tables=1)


@case(2)
def each_rank_is_given_the_whole_model():
    rank, model = dist.get_rank(), layers()
    check(train(model, pipeline([half(model, rank)], [rank], "GPipe")))


@case(2)
def stages_that_look_alike():
    rank, block = dist.get_rank(), layers()[1]
    stage = pipelining.PipelineStage(block, rank, 2, torch.device("cpu"))
    schedule = pipelining.ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
    data = torch.ones(STEPS, ROWS, LENGTH, WIDTH)
    run = train(block, lambda x: schedule.step(target=x) if rank else schedule.step(x), data)
    assert (run.params, run.tokens) == (2 * BLOCK, STEPS * TOKENS)


@case(2)
def a_pipeline_written_by_hand():
    rank = dist.get_rank()
    part = half(layers(), rank)

    def backward(ids):
        received = torch.empty(ROWS, LENGTH, WIDTH)
        if rank == 0:
            dist.send((hidden := part(ids)).detach(), 1)
            dist.recv(received, 1)
            hidden.backward(received)
        else:
            dist.recv(received, 0)
            loss_of(part(received.requires_grad_()), ids).backward()
            dist.send(received.grad, 0)

    check(train(part, backward, data_group=alone()))
    with pytest.raises(InputError, match="pass data_group="):
        train(part, backward)


@case(2)
def one_stage_is_unfrozen_later():
    rank = dist.get_rank()
    part = half(layers(), rank)
    part[-1].requires_grad_(rank == 0)
    backward = pipeline([part], [rank], "GPipe")

    def data():
        for step in range(102):
            part.requires_grad_(True) if step == 100 else None
            yield batches()[0]

    assert train(part, backward, data()).flops == TOKENS * (102 * flops_per_token() - 100 * 2 * TABLE)


@case(2)
def one_ranks_unknown_kernel_refuses_the_run_on_all():
    class Scan(torch.autograd.Function):
        forward = staticmethod(lambda _, x: torch.from_numpy(x.detach().numpy().copy()))
        backward = staticmethod(lambda _, gradient: gradient)

    model = layers()
    if dist.get_rank():
        model[1].register_forward_hook(lambda _, __, output: Scan.apply(output))
    with pytest.raises(InputError, match="what Scan computes; pass flops_per_token="):
        train(model)


@case(2)
def experts_spread_over_the_ranks():
    class Spread(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts, self.top_k = nn.ModuleList(nn.Linear(4, 4) for _ in range(2)), 1

        def forward(self, x):
            dist.all_to_all_single(received := torch.empty_like(x), x)
            return torch.cat([each(rows) for each, rows in zip(self.experts, received.chunk(2), strict=True)])

    torch.manual_seed(dist.get_rank())
    model = Spread()
    run = train(model, lambda x: model(x).sum().backward(), torch.randn(STEPS, TOKENS, 4))
    assert (run.params, run.tokens, FACTS.get("total_params", 80)) == (20, 2 * STEPS * TOKENS, 80)


@case(4)
def pipeline_with_data_parallel():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pipeline", "data"))
    rank, replica = mesh.get_coordinate()
    for sharded, keywords in [(True, {"data_group": mesh.get_group("data")}), (True, {}), (False, {})]:
        part = copy.deepcopy(half(layers(), rank))
        part = fully_shard(part, mesh=mesh["data"]) if sharded else part
        backward = pipeline([part], [rank], "1F1B", mesh.get_group("pipeline"))
        check(train(part, backward, batches(replica), tokens_per_step=torch.numel, **keywords), replicas=2)


@case(4)
def counting_leaves_a_sharded_pipeline_as_it_was():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pipeline", "data"))
    rank, replica = mesh.get_coordinate()
    counted, plain = (fully_shard(half(layers(), rank), mesh=mesh["data"]) for _ in range(2))
    train(counted, pipeline([counted], [rank], "1F1B", mesh.get_group("pipeline")), batches(replica))
    backward = pipeline([plain], [rank], "1F1B", mesh.get_group("pipeline"))
    optimizer = torch.optim.SGD(plain.parameters(), foreach=False)
    for ids in batches(replica):
        backward(ids)
        optimizer.step()
        optimizer.zero_grad()
    for ours, theirs in zip(counted.parameters(), plain.parameters(), strict=True):
        assert torch.equal(ours.to_local(), theirs.to_local())


@case(4)
def tensor_parallel_with_fsdp2():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    for keywords in ({"data_group": mesh.get_group("data")}, {}):
        model = fully_shard(with_dtensor(layers(), mesh["tensor"]), mesh=mesh["data"])
        check(train(model, data=batches(mesh.get_coordinate()[0]), **keywords), replicas=2)
        model = fully_shard(by_hand(layers(), group=mesh.get_group("tensor")), mesh=mesh["data"])
        check(train(model, data=batches(mesh.get_coordinate()[0]), **keywords), replicas=2)


@case(4)
def pipeline_with_tensor_parallel():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pipeline", "tensor"))
    rank = mesh.get_coordinate()[0]
    part = with_dtensor(half(layers(), rank), mesh["tensor"])
    check(train(part, pipeline([part], [rank], "GPipe", mesh.get_group("pipeline"))))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    run_log.Recorder = Recorder
    cases, verdicts = CASES[dist.get_world_size()], {}
    for name in sys.argv[1:] or cases:
        try:
            cases[name]()
            verdicts[name] = "passed"
        except (Exception, pytest.fail.Exception):
            verdicts[name] = traceback.format_exc()
            raise
        finally:
            Path(f"verdicts-{dist.get_rank()}.json").write_text(json.dumps(verdicts))
    leave_group()
