"""The tokens and FLOPs of each step on this rank."""

from typing import Any

from torch import nn

from sl_tracker.callbacks.core.ranks import Ranks
from sl_tracker.callbacks.core.training import Training, unwrap
from sl_tracker.callbacks.counting import flops
from sl_tracker.callbacks.counting.flops import Cost, Shape
from sl_tracker.callbacks.counting.operations import count_operations
from sl_tracker.callbacks.counting.params import count_params, head_of
from sl_tracker.callbacks.counting.peak import describe_device
from sl_tracker.callbacks.counting.probe import Probe
from sl_tracker.callbacks.counting.tokens import count_tokens, read_count
from sl_tracker.callbacks.notices import describe_error, warn
from sl_tracker.callbacks.settings import Settings
from sl_tracker.callbacks.state.batches import freeze, tensors_in, thaw
from sl_tracker.callbacks.state.tensor_store import TensorStore

_NOTHING = Shape()


class Counter:
    def __init__(self, training: Training, settings: Settings, ranks: Ranks) -> None:
        self.cost: Cost | None = None
        self._training = training
        self._settings = settings
        self._ranks = ranks
        self.params = count_params(unwrap(training.model), settings.size("active_params"))
        self._given = settings.size("flops_per_token")
        given = settings.tokens_per_step
        self._function = given if callable(given) else count_tokens
        self._each = None if callable(given) else settings.size("tokens_per_step")
        self._probe: Probe | None = None
        self._calls: list[Any] = []  # those of the first step, if the front end can repeat their forward pass
        self.batch_bytes = 0  # of the first step
        self._context = 0
        self._tokens: Any = 0.0
        self._shape = _NOTHING

    def model_facts(self) -> dict[str, Any]:
        """What is known before the first step. Only rank 0 asks, so this involves no other rank."""
        return {
            "params": self.params.active,
            **{f"{name}_params": count for name, count in vars(self.params).items()},
            **describe_device(self._training.device, self._settings.size("peak_flops")),
            "devices": self._ranks.size,
            "token_meaning": self._meaning(),
        }

    def flops_facts(self) -> dict[str, Any]:
        """How FLOPs are counted, which is known after the first step."""
        if (cost := self.cost) is None:
            return {}
        per_token = (cost.dense + cost.attention) / max(cost.tokens, 1)
        return {"flops_formula": cost.formula, "flops_per_token": per_token}

    def head_and_embeddings(self) -> set[int]:
        """The ids of this rank's embedding and head parameters; all others make up the body."""
        model = unwrap(self._training.model)
        layers = [each for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
        return {id(param) for each in (*layers, head_of(model)) if each for param in each.parameters()}

    def _meaning(self) -> str:
        if self._each is None and self._function is count_tokens:
            return "input ids, less the padding that an attention mask shows"
        return "as tokens_per_step gives them"

    def watch(self, modules: list[nn.Module]) -> None:
        """Look at the next step, to learn what steps cost."""
        if self._given is None and self._probe is None and self._training.forward is None:
            self._probe = Probe(modules)

    def add(self, call: Any, batch: Any, share: float) -> None:
        """Count a batch that makes up this `share` of a full step."""
        if self._each is None:
            self._tokens = self._tokens + read_count(self._function(batch))
            self._shape += Shape.of(batch)
        else:
            self._tokens += self._each * share
        if self.cost is None:
            self.batch_bytes += sum(each.numel() * each.element_size() for each in tensors_in(batch))
            ids = (each for each in tensors_in(batch) if each.dim() > 1 and not each.is_floating_point())
            self._context = next((each.shape[-1] for each in ids), 0)
            if self._training.forward is not None and self._given is None:
                self._calls.append(freeze(call, TensorStore()))

    def forget(self) -> None:
        """The step under way has failed."""
        self._tokens, self._shape, self._calls = 0.0, _NOTHING, []
        if self._probe is not None:
            self._probe.forget()

    def take(self) -> tuple[Any, Any]:
        """Tokens and FLOPs since the last call."""
        tokens, shape = self._tokens, self._shape
        self._tokens, self._shape = 0.0, _NOTHING
        if self.cost is None:
            self.cost = self._learn(float(tokens), shape)
        return tokens, self.cost.of(tokens, shape)

    def guess_per_token(self) -> float:
        """For a model whose steps were never seen."""
        return self._given or flops.dense_per_token(self.params)

    def close(self) -> None:
        if self._probe is not None:
            self._probe.close()

    def _learn(self, tokens: float, shape: Shape) -> Cost:
        if self._given is not None:
            return Cost(self._given, 0, 1, Shape(), flops.GIVEN)
        model = unwrap(self._training.model)
        attention = tokens * flops.attention_per_token(model, self._context)
        self.close()
        try:
            with self._training.weights_kept():
                counted = count_operations(self._forward)
            reason = "" if counted.dense else "no call of the model's modules could be seen"
        except Exception as error:
            reason = describe_error(error)
        if reason:
            known = "dense layers and attention" if attention else "dense layers only"
            warn(f"FLOPs could not be counted ({reason}), so they cover {known}; or pass flops_per_token=")
            dense = tokens * flops.dense_per_token(self.params)
            return Cost(dense, attention, tokens, Shape(), flops.FORMULA)
        # Fused kernels for attention, or for the head and its loss, are invisible to the counter.
        head = head_of(model)
        unseen = 6 * tokens * self.params.head if head and head.out_features not in counted.widths else 0
        return Cost(counted.dense + unseen, counted.attention or attention, tokens, shape, flops.COUNTED)

    def _forward(self) -> None:
        calls, self._calls = self._calls, []
        if self._probe is not None:
            self._probe.repeat()
        for call in calls if self._training.forward else ():
            self._training.forward(thaw(call))  # type: ignore[misc]
