"""The tokens and FLOPs of each step on this rank."""

from typing import Any

from torch import nn

from sl_tracker.callbacks import flops
from sl_tracker.callbacks.batches import tensors_in
from sl_tracker.callbacks.flops import Cost, Probe, Shape
from sl_tracker.callbacks.notices import describe_error, warn
from sl_tracker.callbacks.params import Params
from sl_tracker.callbacks.settings import Settings
from sl_tracker.callbacks.tokens import count_tokens, read_count
from sl_tracker.callbacks.training import Training, unwrap


class Counter:
    def __init__(self, training: Training, settings: Settings, params: Params) -> None:
        self.cost: Cost | None = None
        self._training = training
        self._params = params
        self._given = settings.size("flops_per_token")
        given = settings.tokens_per_step
        self._function = given if callable(given) else count_tokens
        self._each = None if callable(given) else settings.size("tokens_per_step")
        self._probe: Probe | None = None
        self._context = 0
        self.forget()

    @property
    def meaning(self) -> str:
        if self._each is None and self._function is count_tokens:
            return "input ids, less the padding that an attention mask shows"
        return "as tokens_per_step gives them"

    def watch(self, modules: list[nn.Module]) -> None:
        """Look at the next step, to learn what steps cost."""
        if self._given is None and self._probe is None and self.cost is None:
            self._probe = Probe(modules)

    def add(self, batch: Any, share: float) -> None:
        """Count a batch that makes up this `share` of a full step."""
        if self._each is None:
            self._tokens = self._tokens + read_count(self._function(batch))
            self._shape += Shape.of(batch)
        else:
            self._tokens += self._each * share
        if self.cost is None:
            ids = (each for each in tensors_in(batch) if each.dim() > 1 and not each.is_floating_point())
            self._context = next((each.shape[-1] for each in ids), 0)

    def forget(self) -> None:
        self._tokens: Any = 0.0
        self._shape = Shape()

    def take(self) -> tuple[Any, Any]:
        """Tokens and FLOPs since the last call."""
        tokens, shape = self._tokens, self._shape
        self.forget()
        if self.cost is None:
            self.cost = self._learn(float(tokens), shape)
        return tokens, self.cost.of(tokens, shape)

    def guess_per_token(self) -> float:
        """For a model whose steps were never seen."""
        return self._given or flops.dense_per_token(self._params)

    def close(self) -> None:
        if self._probe is not None:
            self._probe.close()

    def _learn(self, tokens: float, shape: Shape) -> Cost:
        if self._given is not None:
            return Cost(self._given, 0, 1, Shape(), flops.GIVEN)
        model = unwrap(self._training.model)
        attention = tokens * flops.attention_per_token(model, self._context)
        try:
            assert self._probe is not None
            self._probe.close()
            with self._training.weights_kept():
                dense, counted = self._probe.count()
            reason = "" if dense else "no call of the model's modules could be seen"
        except Exception as error:
            reason = describe_error(error)
        if not reason:
            # An attention kernel from outside PyTorch is invisible to the counter.
            return Cost(dense, counted or attention, tokens, shape, flops.COUNTED)
        warn(
            f"FLOPs come from a formula that knows {'no convolutions' if attention else 'only dense layers'}, "
            f"as they could not be counted ({reason}); pass flops_per_token= if you know better"
        )
        return Cost(tokens * flops.dense_per_token(self._params), attention, tokens, Shape(), flops.FORMULA)
