"""N and FLOPs, the latter against PyTorch's own counter."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from sl_tracker import InputError
from sl_tracker.callbacks import ScalingRun
from sl_tracker.callbacks.counting.flops import attention_per_token
from tests.callbacks.fronts import make_lm

WIDTH, VOCABULARY = 16, 50


class Tied(nn.Module):
    def __init__(self, recompute=None):
        super().__init__()
        self.table, self.qkv = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight, self.recompute = self.table.weight, recompute

    def attend(self, hidden):
        return scaled_dot_product_attention(*self.qkv(hidden)[:, None].chunk(3, -1), is_causal=True)[:, 0]

    def features(self, ids):
        hidden = self.table(ids)
        if self.recompute is None:
            return self.attend(hidden)
        return checkpoint(self.attend, hidden, use_reentrant=self.recompute)

    def forward(self, ids, head=True):
        return self.head(self.features(ids)) if head else self.features(ids)


def mixtral(experts="grouped_mm"):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    config = transformers.MixtralConfig(
        num_attention_heads=2,
        num_key_value_heads=1,
        num_local_experts=8,
        experts_implementation=experts,
        **sizes,
    )
    return transformers.MixtralForCausalLM(config)


def frozen_llama():
    model = make_lm("llama").requires_grad_(False)
    model.model.layers[0].self_attn.v_proj.requires_grad_(True)
    return model


def stock_transformer():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=True)
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), layer, nn.Linear(WIDTH, VOCABULARY))


def convolutions():
    return nn.Sequential(
        nn.Conv2d(3, 8, 5, stride=2),
        nn.BatchNorm2d(8),
        nn.ConvTranspose2d(8, 4, 2),
        nn.Flatten(),
        nn.Linear(196, 3),
    )


def ids(length=12):
    return torch.randint(VOCABULARY, (3, length))


def loss_of(model, batch):
    output = model(batch)
    return getattr(output, "logits", output).square().mean()


def count_params(model):
    """The counts of a model that has taken no step."""
    run = ScalingRun(model, torch.optim.SGD(model.parameters()))
    return run._trunk.counter.params


def pytorchs_count(model, batches):
    # The counter does not know the CPU's fused attention, and on a GPU it adds what that computes twice.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        for batch in batches:
            loss_of(model, batch).backward()
    return counter.get_total_flops()


def our_count(model, batches, loss=loss_of, **keywords):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

    def step(batch):
        loss(model, batch).backward()
        optimizer.step()

    with ScalingRun(model, optimizer, step, **{"tokens_per_step": torch.numel} | keywords) as run:
        for batch in batches:
            run.step(batch)
    return run.flops


@pytest.mark.parametrize(
    ("model", "reference"),
    [
        (Tied, Tied),
        (lambda: Tied(recompute=False), Tied),
        (lambda: Tied(recompute=True), Tied),
        (lambda: make_lm("gpt2"),) * 2,
        (lambda: make_lm("llama"),) * 2,
        (frozen_llama,) * 2,
        (stock_transformer,) * 2,
        (mixtral, lambda: mixtral("eager")),
    ],
)
def test_language_models_at_varying_lengths(model, reference, offline, caplog):
    batches = [ids(8), ids(16), ids(3)]
    assert our_count(model(), batches) == pytest.approx(pytorchs_count(reference(), batches), rel=0.02)
    assert "FLOPs" not in caplog.text


def test_convolutions_are_counted_by_the_image(offline):
    batches = [torch.randn(rows, 3, 16, 16) for rows in (4, 4, 2)]
    flops = our_count(convolutions(), batches, tokens_per_step=len, unit="images")
    assert flops == pytest.approx(pytorchs_count(convolutions(), batches), rel=1e-9)
    assert offline.logs[-1]["tokens"] == 10


def test_recurrent_layers(offline):
    model = nn.LSTM(5, 7, batch_first=True)
    flops = our_count(model, [torch.randn(3, 4, 5)], loss=lambda model, batch: model(batch)[0].sum())
    assert flops == 6 * 3 * 4 * (4 * 7 * (5 + 7))


@pytest.mark.parametrize(
    ("layer", "apply", "flops"),
    [
        (nn.Bilinear(4, 4, 5), lambda layer, x: layer(x, x), 6 * 30 * 4 * 4 * 5),
        (nn.Linear(4, 5), lambda layer, x: torch.cdist(x, layer.weight), 6 * 30 * 4 * 5),
        (nn.Identity(), lambda _, x: torch.sparse.mm(torch.eye(30).to_sparse(), x), 4 * 30 * 4),
        (nn.Identity(), lambda _, x: torch.eye(30).to_sparse() @ x, 4 * 30 * 4),
        (nn.LSTM(4, 7).requires_grad_(False), lambda layer, x: layer(x)[0], 4 * 30 * 4 * 7 * (4 + 7)),
    ],
)
def test_less_common_products(layer, apply, flops, offline):
    model = nn.Sequential(nn.Linear(4, 4), layer)
    model.forward = lambda x: apply(layer, model[0](x))
    assert our_count(model, [torch.randn(30, 4)]) == 4 * 30 * 4 * 4 + flops


@pytest.mark.parametrize("pack", [lambda *pair: pair, lambda y, x: {0: y, 1: x}, lambda y, x: [[y], x]])
def test_later_steps_follow_the_input_when_the_labels_come_first(pack, offline):
    inputs = [ids(3), ids(8), ids(8), ids(16), ids(8)]
    batches = [pack(each[:, 0], each) for each in inputs]
    flops = our_count(Tied(), batches, lambda model, batch: loss_of(model, batch[1]), tokens_per_step=3)
    assert flops == pytest.approx(pytorchs_count(Tied(), inputs))


def test_a_head_applied_outside_the_model_still_counts(offline):
    def loss(model, batch):
        return cross_entropy((model(batch, head=False) @ model.head.weight.T).flatten(0, 1), batch.flatten())

    assert our_count(Tied(), [ids()], loss) == pytorchs_count(Tied(), [ids()])


def test_the_formula_serves_where_no_forward_pass_can_be_seen(offline, caplog):
    flops = our_count(make_lm("llama"), [ids()], torch.compile(loss_of, backend="eager"))
    assert flops == pytest.approx(pytorchs_count(make_lm("llama"), [ids()]), rel=0.02)
    assert "sl-tracker" not in caplog.text
    assert offline.facts["flops_formula"].startswith("6·")


def test_overrides(offline):
    assert our_count(Tied(), [ids()], flops_per_token="1k", active_params=1000, peak_flops="2T") == 36_000
    assert (offline.facts["params"], offline.facts["peak_source"]) == (1000, "given")


def test_mfu_is_speed_over_peak(offline):
    our_count(Tied(), [ids()] * 3, flops_per_token=1000, peak_flops=1e9, log_every=3)
    assert offline.logs[-1]["mfu"] == pytest.approx(offline.logs[-1]["tokens_per_second"] * 1000 / 1e9)


def test_a_copy_of_the_model_made_before_the_first_step_is_not_counted(offline):
    model = Tied()
    run = ScalingRun(model, torch.optim.SGD(model.parameters()), tokens_per_step=36)
    copy.deepcopy(model)(ids())
    loss_of(model, ids()).backward()
    run.step()
    assert run.flops == pytorchs_count(Tied(), [ids()])


@pytest.mark.parametrize(("context", "causal_share"), [(4096, 0.08), (32768, 0.67)])
def test_attention_costs_twice_its_causal_share(context, causal_share):
    model = nn.Module()
    model.config = transformers.GPT2Config(n_embd=4096, n_head=32, n_layer=32)
    dense = 6 * 32 * 12 * 4096**2
    assert sum(attention_per_token(model, context).values()) / dense / 2 == pytest.approx(
        causal_share, abs=0.005
    )


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_tied_weights_count_once(device):
    with torch.device(device):
        params = count_params(Tied())
    table, block = VOCABULARY * WIDTH, 3 * WIDTH * (WIDTH + 1)
    assert (params.total, params.embedding, params.head, params.non_embedding) == (
        table + block,
        table,
        table,
        block,
    )


def test_frozen_weights_count_and_an_untied_head_is_no_layer():
    model = frozen_llama()
    params = count_params(model)
    assert (params.total, params.trainable) == (model.num_parameters(), WIDTH * WIDTH)
    assert params.non_embedding == params.total - 2 * VOCABULARY * WIDTH


def test_only_the_chosen_experts_are_active(offline):
    params = count_params(mixtral())
    assert params.total - params.active == 2 * 6 * (3 * WIDTH * 32)

    block = nn.Module()
    block.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))
    with pytest.raises(InputError, match="pass active_params="):
        ScalingRun(block, torch.optim.SGD(block.parameters())).log_point(2.0, tokens=100)
    block.top_k = 1
    assert count_params(block).active == 20


def test_points_use_the_active_count_and_carry_the_others(offline):
    model = mixtral()
    params = count_params(model)
    ScalingRun(model, torch.optim.SGD(model.parameters())).log_point(2.0, tokens=100)
    assert offline.points[0].params == params.active
    assert offline.facts["total_params"] == model.num_parameters()
    assert offline.facts["non_embedding_params"] == params.active - 2 * VOCABULARY * WIDTH
