"""FLOPs and N of models with external kernels, windows, experts and unusual weights."""

import pickle

import pytest
import torch
import transformers
from torch import nn
from torch.nn.attention import flex_attention as flex
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.utils._python_dispatch import _disable_current_modes

from sl_tracker import InputError
from sl_tracker.callbacks import ScalingRun
from tests.callbacks.test_counting import Tied, ids, loss_of, our_count, pytorchs_count

ROWS, LENGTH, HEADS, SIZE, VOCABULARY = 3, 12, 2, 8, 50
WIDTH, TOKENS = HEADS * SIZE, ROWS * LENGTH
DENSE = 6 * (3 * WIDTH * WIDTH + WIDTH * VOCABULARY)


def attention_flops(keys=LENGTH):
    return 12 * WIDTH * keys


class Model(nn.Module):
    """`attend` takes queries, keys and values as batch, head, position, size."""

    def __init__(self, attend=scaled_dot_product_attention):
        super().__init__()
        self.table, self.qkv = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.last, self.attend = nn.Linear(WIDTH, VOCABULARY, bias=False), attend

    def features(self, ids):
        query, key, value = self.qkv(self.table(ids)).unflatten(-1, (3, HEADS, SIZE)).permute(2, 0, 3, 1, 4)
        return self.attend(query, key, value).transpose(1, 2).flatten(2)

    def forward(self, ids, head=True):
        return self.last(self.features(ids)) if head else self.features(ids)


def per_token(model, **keywords):
    return our_count(model, [ids()], **keywords) / TOKENS


def filled_unseen(like):
    """As a CUDA kernel fills a tensor: PyTorch sees only that it is allocated."""
    result = torch.empty(like.shape)
    result.numpy()[...] = like.detach().numpy()
    return result


@torch.library.custom_op("counting::visible", mutates_args=())
def visible(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    return scaled_dot_product_attention(a, b, c).contiguous()


@torch.library.custom_op("counting::fwd", mutates_args=())
def opaque(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, window_size_left: int = -1, causal: bool = True
) -> torch.Tensor:
    return filled_unseen(q)


@torch.library.custom_op("counting::mystery", mutates_args=())
def mystery(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    return filled_unseen(a)


visible.register_autograd(lambda _, gradient: (gradient,) * 3)
mystery.register_autograd(lambda _, gradient: (gradient,) * 3)
opaque.register_autograd(lambda _, gradient: (gradient,) * 3 + (None, None))


class FlashAttn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, window_size=(-1, -1), cu_seqlens=None):
        ctx.shape = k.shape
        return filled_unseen(q)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_ones(ctx.shape), gradient.new_ones(ctx.shape), None, None


flash_attn = FlashAttn.apply  # bound before any run exists, as libraries do


def function(name, forward, backward):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name, (torch.autograd.Function,), methods).apply


def positions_first(kernel, *extra):
    return lambda *qkv: kernel(*(each.transpose(1, 2) for each in qkv), *extra).transpose(1, 2)


def packed(*qkv):
    rows = (each.transpose(1, 2).flatten(0, 1) for each in qkv)
    output = flash_attn(*rows, (-1, -1), torch.arange(0, TOKENS + 1, 6))
    return output.unflatten(0, (ROWS, LENGTH)).transpose(1, 2)


def undispatched(*qkv):
    with _disable_current_modes():
        return scaled_dot_product_attention(*qkv)


def band(length, width):
    distance = torch.arange(length)[:, None] - torch.arange(length)
    return (distance >= 0) & (distance < width)


def masked(width, dropout=0.0):
    return lambda q, k, v: scaled_dot_product_attention(q, k, v, band(q.shape[2], width), dropout)


def written_out(q, k, v):
    return (q @ k.mT).masked_fill(~band(LENGTH, 5), -torch.inf).softmax(-1) @ v


def documents(q, k, v):
    document = torch.arange(LENGTH) // 4
    return scaled_dot_product_attention(q, k, v, document[:, None] == document)


def padded(q, k, v):
    return scaled_dot_product_attention(q, k, v, band(LENGTH, LENGTH) & (torch.arange(LENGTH) < 7))


@pytest.mark.parametrize(
    ("attend", "keys"),
    [
        (visible, LENGTH),
        (opaque, LENGTH),
        (positions_first(opaque), LENGTH),
        (positions_first(opaque, 3), 4),
        (flash_attn, LENGTH),
        (positions_first(flash_attn, (4, 0)), 5),
        (packed, 6),
        (undispatched, LENGTH),
        (masked(5), 5),
        (masked(5, dropout=0.1), 5),
        (masked(LENGTH), LENGTH),
        (written_out, 5),
        (padded, LENGTH),
        (documents, LENGTH),
    ],
)
def test_attention_however_it_is_computed(attend, keys, offline, caplog):
    assert per_token(Model(attend)) == pytest.approx(DENSE + attention_flops(keys))
    assert "sl-tracker" not in caplog.text


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("width", [5, LENGTH, None])
def test_flex_attention(width, offline, monkeypatch):
    def rule(_, __, query, key):
        return (query >= key) & (query - key < width)

    mask = width and flex.create_block_mask(rule, None, None, LENGTH, LENGTH, "cpu")
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)  # It refuses gradients on a CPU.
    model = Model(lambda *qkv: flex.flex_attention(*qkv, block_mask=mask))
    assert per_token(model) == DENSE + attention_flops(width or LENGTH)


@pytest.mark.parametrize(
    "attend",
    [mystery, function("ChunkGatedDelta", lambda _, q, k, v: filled_unseen(q), lambda _, x: (x,) * 3)],
)
def test_an_unknown_kernel_is_refused_until_the_flops_are_stated(attend, offline):
    with pytest.raises(InputError, match=r"(mystery|ChunkGatedDelta) computes; pass flops_per_token="):
        per_token(Model(attend))
    assert per_token(Model(attend), flops_per_token=7) == 7


def test_kernels_without_products_cost_nothing(offline):
    rotate = function("Fused", lambda _, q, k: (filled_unseen(q), filled_unseen(k)), lambda _, *both: both)
    mix = function("Mix", lambda _, a, b, c: a * b + c, lambda _, x: (x,) * 3)
    model = Model(lambda q, k, v: scaled_dot_product_attention(*rotate(q, k), mix(q, k, v)))
    assert per_token(model) == DENSE + attention_flops()


def test_an_activation_kernel_with_a_gain_for_each_head_costs_nothing(offline):
    snake = function("Snake", lambda _, x, gain: filled_unseen(x), lambda _, x: (x, None))
    model = Model(lambda *qkv: snake(scaled_dot_product_attention(*qkv), model.gain))
    model.gain = nn.Parameter(torch.ones(1, HEADS, 1, 1))
    assert per_token(model) == DENSE + attention_flops()


def test_a_kernel_that_adds_learned_positions_is_no_linear_layer(offline):
    add = function("Positions", lambda _, x, table: filled_unseen(x), lambda _, x: (x, None))
    model = Model(lambda *qkv: add(scaled_dot_product_attention(*qkv), model.positions))
    model.positions = nn.Parameter(torch.ones(LENGTH, SIZE))
    assert per_token(model) == DENSE + attention_flops()


def test_a_config_with_heads_adds_no_attention_to_a_model_without_any(offline):
    model = Model(lambda q, k, v: (q * k * v).cumsum(2))
    model.config = transformers.GPT2Config(n_embd=WIDTH, n_head=HEADS, n_layer=1)
    assert per_token(model) == DENSE


def llama(kind="Llama", attention="sdpa", **more):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": 1, "head_dim": SIZE}
    config = getattr(transformers, f"{kind}Config")(attn_implementation=attention, **sizes, **heads, **more)
    return getattr(transformers, f"{kind}ForCausalLM")(config)


def traceless(q, k, v):
    return filled_unseen(q) + 0 * (q + k + v)


@pytest.mark.parametrize("kernel", [positions_first(opaque), flash_attn, undispatched, traceless])
def test_llama_with_an_external_kernel(kernel, offline):
    def attend(module, query, key, value, *_, **__):
        return kernel(query, key.expand_as(query), value.expand_as(query)).transpose(1, 2), None

    transformers.AttentionInterface.register("external", attend)
    assert our_count(llama(attention="external"), [ids()]) == pytorchs_count(llama(), [ids()])


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_mistrals_window_at_a_growing_length(attention, offline):
    batches = [ids(8), ids(10), ids(4)]
    outside = sum(2 * 12 * WIDTH * batch.numel() * max(batch.shape[1] - 5, 0) for batch in batches)
    flops = our_count(llama("Mistral", attention, sliding_window=5), batches)
    assert flops == pytest.approx(pytorchs_count(llama(), batches) - outside)


def chunked_loss(ctx, hidden, weight, targets):
    """As Liger does, it computes both gradients in the forward pass."""
    logits = hidden @ weight.T
    error = (logits.softmax(-1) - nn.functional.one_hot(targets, VOCABULARY)) / len(targets)
    ctx.gradients = error @ weight, error.T @ hidden
    return cross_entropy(logits, targets)


def unseen_loss(ctx, hidden, weight, targets):
    with _disable_current_modes():
        return chunked_loss(ctx, hidden, weight, targets)


@pytest.mark.parametrize("forward", [chunked_loss, unseen_loss])
@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("frozen", [True, False])
def test_a_head_fused_with_its_loss(forward, inside, frozen, offline):
    fused = function("Fused", forward, lambda ctx, _: (*ctx.gradients, None))

    def loss(model, batch):
        return fused(
            Model.forward(model, batch, head=False).flatten(0, 1), model.last.weight, batch.flatten()
        )

    model = Model()
    model.last.requires_grad_(not frozen)
    if inside:
        model.forward = lambda batch: loss(model, batch)
    flops = per_token(model, loss=nn.Module.__call__ if inside else loss)
    assert flops == DENSE + attention_flops() - 2 * WIDTH * VOCABULARY * frozen


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize(
    ("finish", "applied"),
    [
        (lambda hidden, _: hidden, False),
        (lambda hidden, _: hidden[:, 0] @ hidden[:, 1].T, False),
        (lambda hidden, head: torch.cat([hidden @ part.T for part in head.chunk(5)], -1), True),
    ],
)
def test_a_head_counts_only_if_the_step_applies_it(finish, applied, frozen, offline):
    model = Model()
    model.last.requires_grad_(not frozen)
    flops = per_token(model, loss=lambda model, ids: finish(model(ids, head=False), model.last.weight).sum())
    head = (4 if frozen else 6) * WIDTH * VOCABULARY
    assert flops == 6 * 3 * WIDTH * WIDTH + attention_flops() + head * applied


@pytest.mark.parametrize("attend", [scaled_dot_product_attention, lambda q, k, v: (q @ k.mT).softmax(-1) @ v])
def test_attention_in_a_method_that_is_called_directly(attend, offline):
    flops = per_token(Model(attend), loss=lambda model, batch: model.forward(batch).sum())
    assert flops == DENSE + attention_flops()


@pytest.mark.parametrize("table_rows", [VOCABULARY, 64])
@pytest.mark.parametrize("name", ["lm_head", "project"])
def test_a_padded_head_that_is_cropped_and_capped(table_rows, name, offline):
    class Capped(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(table_rows, WIDTH)
            self.add_module(name, nn.Linear(WIDTH, 64, bias=False))
            self.wide, self.narrow = nn.Linear(WIDTH, 64, bias=False), nn.Linear(64, WIDTH, bias=False)

        def forward(self, ids):
            logits = getattr(self, name)(self.narrow(self.wide(self.table(ids))))
            return 15 * torch.tanh(logits[..., :VOCABULARY] / 15)

    assert per_token(Capped()) == 6 * 3 * 64 * WIDTH
    assert (offline.facts["head_params"], offline.facts["non_embedding_params"]) == (64 * WIDTH, 128 * WIDTH)


class Mixture(nn.Module):
    """Four experts, of which it picks two, with no attribute that says so."""

    def __init__(self, name, sparse):
        super().__init__()
        self.gate, self.name, self.sparse = nn.Linear(4, 4, bias=False), name, sparse
        self.add_module(name, nn.ModuleList(nn.Linear(4, 4) for _ in range(4)))

    def forward(self, x):
        chosen, output = self.gate(x).topk(2).indices, torch.zeros_like(x)
        for index, expert in enumerate(getattr(self, self.name)):
            rows = (chosen == index).any(-1)
            output[rows] += expert(x[rows]) if self.sparse else expert(x)[rows]
        return output


@pytest.mark.parametrize(("name", "sparse"), [("experts", True), ("experts", False), ("layers", True)])
def test_the_forward_pass_shows_how_many_experts_are_used(name, sparse, offline, caplog):
    our_count(Mixture(name, sparse), [torch.randn(9, 4)], tokens_per_step=len)
    assert (offline.facts["params"], offline.facts["total_params"]) == (16 + 2 * 20, 16 + 4 * 20)
    assert "sl-tracker" not in caplog.text


def test_emptied_parameters_have_their_noted_size_or_are_refused(offline):
    model = Tied()
    total = sum(param.numel() for param in model.parameters())
    shapes = {param: param.shape for param in model.parameters()}
    for param in shapes:
        param.data = torch.empty(0)
    with pytest.raises(InputError, match="pass active_params="):
        ScalingRun(model, torch.optim.SGD(shapes))
    for param, shape in shapes.items():
        param.ds_shape, param.ds_numel = shape, shape.numel()
    ScalingRun(model, torch.optim.SGD(shapes)).log_point(2.0, tokens=10)
    assert (offline.points[0].params, offline.points[0].flops) == (total, 60 * total)


@pytest.mark.parametrize("kind", ["int8", "float8", "nf4"])
def test_quantized_weights(kind, offline):
    model = Model()
    if kind == "int8":
        from torchao.prototype.quantized_training import int8_weight_only_quantized_training
        from torchao.quantization import quantize_

        quantize_(model, int8_weight_only_quantized_training())
    elif kind == "float8":
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        convert_to_float8_training(model, config=Float8LinearConfig(emulate=True))
    else:
        from torchao.quantization import to_nf4

        model.qkv.weight = nn.Parameter(to_nf4(model.qkv.weight.data, 16, 4), requires_grad=False)
    with ScalingRun(model, torch.optim.SGD(model.table.parameters()), tokens_per_step=TOKENS) as run:
        loss_of(model, ids()).backward()
        run.step()
    assert run.params == 2 * VOCABULARY * WIDTH + 3 * WIDTH * WIDTH
    assert run.flops / TOKENS == DENSE + attention_flops() - 6 * WIDTH * WIDTH * (kind == "nf4")


def test_mfu_is_over_all_devices_of_data_parallel(offline):
    model = nn.DataParallel(Model())
    model.device_ids = [0, 1, 2, 3]
    with ScalingRun(
        model, torch.optim.SGD(model.parameters()), tokens_per_step=1, flops_per_token=1, peak_flops=10
    ) as run:
        for _ in range(10):
            run.step()
    assert offline.facts["devices"] == 4
    assert offline.logs[-1]["mfu"] == pytest.approx(offline.logs[-1]["tokens_per_second"] / 40)


@pytest.mark.parametrize("logging_only", [False, True])
def test_layers_that_are_unfrozen_later(logging_only, offline):
    model, costs = Model().requires_grad_(False), []
    model.last.requires_grad_(True)
    frozen = pytorchs_count(model, [ids()])
    optimizer = torch.optim.SGD(model.parameters())

    def step(batch):
        loss_of(model, batch).backward()
        optimizer.step()

    with ScalingRun(model, optimizer, None if logging_only else step, tokens_per_step=TOKENS) as run:
        for index in range(6):
            model.requires_grad_(True) if index == 2 else None
            before = run.flops
            step(ids()) if logging_only else None
            run.step(ids())
            costs.append(run.flops - before)
    late = 2 + logging_only
    assert costs == [frozen] * late + [pytorchs_count(model, [ids()])] * (6 - late)


def test_a_context_that_grows_past_its_window_at_a_fixed_token_count(offline):
    lengths = [4, 4, 12, 12, 24]
    flops = our_count(Model(masked(6)), [ids(24).view(-1, length) for length in lengths], tokens_per_step=72)
    # The window first shows on the third step, and counts from the step after.
    assert flops == pytest.approx(sum(72 * (DENSE + attention_flops(keys)) for keys in [4, 4, 12, 6, 6]))


def test_a_pass_without_a_backward_pass_is_no_training(offline):
    model = Model()
    with ScalingRun(model, torch.optim.SGD(model.parameters()), tokens_per_step=TOKENS) as run:
        loss_of(model, ids(30))
        loss_of(model, ids()).backward()
        run.step()
    assert run.flops / TOKENS == DENSE + attention_flops()
    assert torch.autograd._engine_run_backward is torch.autograd.graph._engine_run_backward


def test_a_list_of_parts_that_are_compiled_or_work_in_place(offline):
    body, last = Model(), nn.Linear(VOCABULARY, 2, bias=False)
    last.compile(backend="eager")
    parts = [torch.compile(body, backend="eager"), nn.ReLU(inplace=True), last]

    def step(batch):
        last(parts[1](parts[0](batch).clone())).sum().backward()

    with ScalingRun(parts, torch.optim.SGD(body.parameters()), step, tokens_per_step=TOKENS) as run:
        run.step(ids())
    assert run.flops / TOKENS == DENSE + attention_flops() + 6 * 2 * VOCABULARY
    assert offline.facts["flops_formula"].startswith("counted")


def test_a_compiled_step_that_no_formula_describes_is_refused(offline):
    step = torch.compile(loss_of, backend="eager")
    with pytest.raises(InputError, match=r"convolutions.*flops_per_token="):
        our_count(nn.Sequential(nn.Conv2d(3, 4, 3)), [torch.randn(2, 3, 8, 8)], step, tokens_per_step=2)


def test_a_forward_pass_that_takes_gradients_itself(offline):
    class Force(nn.Linear):
        def forward(self, x):
            x = x.detach().requires_grad_()
            return torch.autograd.grad(super().forward(x).tanh().sum(), x, create_graph=True)[0]

    # The product of the forward pass and that of the inner gradient each have two gradients of their own.
    assert our_count(Force(4, 5), [torch.randn(3, 4)], tokens_per_step=3) == 2 * 6 * 3 * 4 * 5


def test_a_fused_layer_is_counted_by_its_weights(offline):
    def forward(ctx, x, weight):
        return filled_unseen(x.repeat(1, 1, 3))

    fused = function("QuantNormLinear", forward, lambda _, gradient: (gradient[..., :WIDTH], None))
    model = Model()
    model.qkv.forward = lambda x: fused(x, model.qkv.weight)
    assert per_token(model) == DENSE + attention_flops()


def test_a_compiled_head_and_backward_pass_after_an_eager_body(offline):
    model = Model()

    @torch.compile(backend="aot_eager")
    def finish(hidden, batch):
        cross_entropy((hidden @ model.last.weight.T).flatten(0, 1), batch.flatten()).backward()

    def step(batch):
        finish(model(batch, head=False), batch)

    with ScalingRun(model, torch.optim.SGD(model.parameters()), step, tokens_per_step=TOKENS) as run:
        run.step(ids())
    assert run.flops / TOKENS == DENSE + attention_flops()


def test_the_formula_finds_attention_without_a_config(offline):
    assert per_token(Model(), loss=torch.compile(loss_of, backend="eager")) == DENSE + attention_flops()


@pytest.mark.parametrize("attend", [flash_attn, masked(LENGTH)])
def test_mixed_precision_changes_no_count(attend, offline):
    loss = torch.autocast("cpu", torch.bfloat16)(loss_of)
    model = Model(lambda *qkv: attend(*(each.float() for each in qkv)))
    assert per_token(model, loss=loss) == DENSE + attention_flops()


def test_a_watched_model_can_be_pickled(offline):
    model = Tied()
    with ScalingRun(model, torch.optim.SGD(model.parameters()), tokens_per_step=TOKENS) as run:
        loss_of(model, ids()).backward()
        loss_of(pickle.loads(pickle.dumps(model)), ids()).backward()
        run.step()
    assert run.flops == pytorchs_count(Tied(), [ids()])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_layer(offline):
    model = Model()
    model.qkv = torch.jit.script(model.qkv)
    assert per_token(model) == DENSE + attention_flops()
