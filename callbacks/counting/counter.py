"""The tokens and FLOPs of each step, as the trunk asks for them."""

from functools import partial
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from sl_tracker.callbacks.core.ranks import Ranks
from sl_tracker.callbacks.core.training import Training, unwrap
from sl_tracker.callbacks.counting import flops
from sl_tracker.callbacks.counting.flops import Cost, Extent, Shapes, extents_of, shapes_of
from sl_tracker.callbacks.counting.forward_calls import ForwardCalls
from sl_tracker.callbacks.counting.meter import describe_device
from sl_tracker.callbacks.counting.parallelism import Sample, sample_of
from sl_tracker.callbacks.counting.params import compute_device, count_devices
from sl_tracker.callbacks.counting.tokens import count_tokens, read_count
from sl_tracker.callbacks.counting.whole_model import Counts, Step, WholeModel
from sl_tracker.callbacks.notices import describe_error
from sl_tracker.callbacks.settings import Settings
from sl_tracker.callbacks.state.batches import freeze, tensors_in, thaw
from sl_tracker.callbacks.state.tensor_store import TensorStore
from sl_tracker.errors import InputError

_TRAINS = attrgetter("requires_grad")
_FLAGS_PER_STEP = 16  # how many `requires_grad` flags are read in a step, on average
_PIPELINE_CHECK_EVERY = 100  # steps; the stages have to agree, which makes them wait for each other
_GROWTH = 1.5  # a sequence this much longer than any that was counted may reveal a window
_MOST_COUNTS = 64  # a loop that freezes other layers on every step must not pay for a count each time


class Counter:
    """Counts the first step in full, and derives the FLOPs of later steps from the sizes of their batches.

    A step is any number of calls of `add` and then one of `take`. The constructor and `take` must be called
    on every rank. `params` is provisional until the first step has been taken.
    """

    def __init__(self, training: Training, settings: Settings, ranks: Ranks) -> None:
        self.batch_bytes = 0  # of the first step
        self._training = training
        self._settings = settings
        self._ranks = ranks
        self._whole_model = WholeModel(training, settings, ranks)
        self._result = self._whole_model.count(Step())
        self.params = self._result.params
        given = settings.tokens_per_step
        self._count_tokens = given if callable(given) else count_tokens
        self._tokens_per_step = None if callable(given) else settings.size("tokens_per_step")
        self._token_share = 1.0  # how much of its own count this rank adds to the sum over ranks
        self._cost: Cost | None = None

        # The step under way.
        self._begun = False
        self._tokens: Any = 0.0
        self._shapes: list[Shapes] = []

        # Most steps have batches of the same shapes as the step before, and so the same FLOPs.
        self._last_shapes: list[Shapes] | None = None
        self._last_flops: float | None = None

        # A step that is counted in full.
        self._counting = True
        self._began_late = False
        self._modules: list[nn.Module] = []
        self._forward_calls: ForwardCalls | None = None
        self._framework_calls: list[Any] = []
        self._token_problem = ""
        self._context = 0
        self._batch: Sample = ()

        # What tells that the cost of a step has changed.
        self._steps = 0
        self._check_every = 1
        self._parameters: list[nn.Parameter] = []
        self._trainable: list[bool] = []
        self._longest = 0
        self._grown = False
        self._full_counts = 0

    def model_facts(self) -> dict[str, Any]:
        """What is known before the first step. This involves no other rank."""
        model = self._training.model
        default = self._tokens_per_step is None and self._count_tokens is count_tokens
        meaning = "input ids, less the padding that an attention mask shows"
        return {
            **describe_device(compute_device(model), self._settings.size("peak_flops")),
            "devices": self._ranks.size * count_devices(model),
            "token_meaning": meaning if default else "as tokens_per_step gives them",
        }

    def flops_facts(self) -> dict[str, Any]:
        """N by each way of counting it and, after the first step, how FLOPs are counted.

        Before the first step this raises InputError if N cannot be established without one.
        """
        self._require_params()
        facts: dict[str, Any] = {f"{name}_params": count for name, count in vars(self.params).items()}
        facts["params"] = self.params.active
        if self._cost is not None:
            per_token = sum(self._result.all_flops.values()) / (self._result.all_tokens or 1)
            facts |= {"flops_formula": self._cost.method, "flops_per_token": per_token}
        return facts

    def head_and_embeddings(self) -> set[int]:
        """The ids of this rank's embedding and head parameters. All others make up the body."""
        names = self._result.vocabulary_weights
        return {id(param) for name, param in self._training.model.named_parameters() if name in names}

    def guess_per_token(self) -> float:
        """The FLOPs of a token for a model whose steps were never seen, and so without attention."""
        self._require_params()
        return self._settings.size("flops_per_token") or flops.dense_per_token(self.params)

    def watch(self, modules: list[nn.Module]) -> None:
        """Record the calls of these modules in the first step."""
        if not self._modules:
            self._modules = [*modules, *self._whole_model.stage_modules()]
            self._record()

    def add(self, call: Any, batch: Any, share: float) -> None:
        """Count a batch that makes up this `share` of a full step. `call` is what `forward` would take."""
        if not self._begun:
            self._begun = True
            if not self._counting and self._steps % self._check_every == 0 and self._cost_has_changed():
                self._counting = True
                # A run that only logs hears of a step when it is over, so it has to count the next one.
                self._began_late = self._training.repeat is None
                self._record()
        if self._counting:
            self._add_in_full(call, batch, share)
        elif self._token_share:
            self._add(batch, share)

    def take(self) -> tuple[Any, Any]:
        """This rank's part of the tokens and FLOPs of the step. The parts of all ranks add up to the whole.

        The first call raises InputError on every rank if the counts cannot be established.
        """
        tokens, shapes = self._tokens, self._shapes
        self._begun, self._tokens, self._shapes = False, 0.0, []
        self._steps += 1
        if self._counting:
            self._count_in_full(float(tokens), extents_of(shapes))
        if self._cost is None or not self._token_share:
            return 0.0, 0.0
        if shapes != self._last_shapes:
            extents = extents_of(shapes)
            self._last_shapes, self._last_flops = shapes, self._cost.of(extents)
            if extents and extents[0].length > _GROWTH * self._longest:
                self._grown = self._ranks.size == 1  # Several ranks would not notice it on the same step.
        tokens = tokens if self._token_share == 1 else tokens * self._token_share
        return tokens, tokens * self._cost.per_token if self._last_flops is None else self._last_flops

    def forget(self) -> None:
        """The step under way has failed."""
        self._tokens, self._shapes, self._framework_calls, self._token_problem = 0.0, [], [], ""
        if self._forward_calls is not None:
            self._forward_calls.forget()

    def close(self) -> None:
        """Take all hooks off the model."""
        if self._forward_calls is not None:
            self._forward_calls.close()

    def _require_params(self) -> None:
        if self._result.params_problem:
            raise InputError(self._result.params_problem)

    def _record(self) -> None:
        if self._training.forward is None and self._modules and self._whole_model.needs_forward:
            self._forward_calls = ForwardCalls(self._modules)

    def _add(self, batch: Any, share: float) -> None:
        if self._tokens_per_step is None:
            self._tokens = self._tokens + read_count(self._count_tokens(batch))
        else:
            self._tokens += self._tokens_per_step * share
        if batch is not None:
            self._shapes.append(shapes_of(batch))

    def _add_in_full(self, call: Any, batch: Any, share: float) -> None:
        try:
            self._add(batch, share)
        except Exception as error:
            if self._ranks.size == 1:
                raise
            # This may be a pipeline stage that gets no batch, so the ranks decide together after the step.
            own = isinstance(error, InputError)
            self._token_problem = str(error) if own else f"tokens_per_step raised {describe_error(error)}"
        tensors = list(tensors_in(batch))
        if self._cost is None:
            self.batch_bytes += sum(each.numel() * each.element_size() for each in tensors)
        self._note_input(tensors)
        if self._training.forward is not None and self._whole_model.needs_forward:
            self._framework_calls.append(freeze(call, TensorStore()))

    def _note_input(self, tensors: list[Tensor]) -> None:
        """Keep the context length, and a sample by which ranks tell whether they share a batch."""
        ids = (each for each in tensors if each.dim() > 1 and not each.is_floating_point())
        self._context = next((each.shape[-1] for each in ids), self._context)
        if tensors and self._ranks.size > 1:
            self._batch = sample_of(tensors[0])

    def _cost_has_changed(self) -> bool:
        """Whether other layers train now, or sequences have grown. All ranks give the same answer."""
        if self._cost is None or self._cost.method != flops.COUNTED or self._full_counts >= _MOST_COUNTS:
            return False
        changed = self._grown or [*map(_TRAINS, self._parameters)] != self._trainable
        return any(self._ranks.gather(changed)) if self._result.pipelined else changed

    def _count_in_full(self, tokens: float, extents: list[Extent]) -> None:
        first = self._cost is None
        if self._began_late:
            self._began_late = False
            self.forget()
            return
        self.close()
        result = self._whole_model.count(self._step_seen(tokens))
        self.forget()
        self._forward_calls = None
        if first and (problem := result.params_problem or result.step_problem):
            self._record()  # A loop that catches the error and goes on is refused again.
            raise InputError(problem)
        if first:
            self._result, self.params = result, result.params
        if first or (result.method == flops.COUNTED and not result.step_problem):
            self._adopt(result, tokens, extents)
        self._counting = self._grown = False
        self._full_counts += 1
        self._longest = max(self._longest, extents[0].length if extents else 0)
        self._parameters = list(self._training.model.parameters())
        self._trainable = [*map(_TRAINS, self._parameters)]
        spread = -(-len(self._parameters) // _FLAGS_PER_STEP)
        self._check_every = _PIPELINE_CHECK_EVERY if result.pipelined else spread

    def _step_seen(self, tokens: float) -> Step:
        recorded, forward = self._forward_calls, self._training.forward
        calls = [] if recorded is None else recorded.calls
        repeat = recorded.repeat if recorded is not None and calls else None
        if forward is not None and self._framework_calls:
            repeat = partial(_repeat_all, forward, self._framework_calls)
        # What the model itself was given outranks the batch, which the step may have cut or replaced.
        inputs = [each() for call in calls[:1] for each in (*call.arguments, *call.keywords.values())]
        self._note_input(list(tensors_in(inputs))[:1])
        return Step(
            tokens=tokens,
            token_problem=self._token_problem,
            context=self._context,
            forward=repeat,
            outside=None if recorded is None else recorded.outside,
            called=frozenset(unwrap(call.module) for call in calls),
            receives=bool(calls) and calls[0].receives,
            batch=self._batch,
        )

    def _adopt(self, result: Counts, tokens: float, extents: list[Extent]) -> None:
        if self._tokens_per_step is None:
            # One rank of each replica counts for all of it.
            self._token_share = float(result.counts_tokens)
            part, part_tokens = result.flops, result.tokens
        else:
            # Every rank takes an equal part, so that the meter needs no collective on any step.
            part = {window: each / self._ranks.size for window, each in result.all_flops.items()}
            part_tokens = result.all_tokens / self._ranks.size
            self._token_share = part_tokens / tokens if tokens else self._token_share
        self._cost = Cost(part, sum(part.values()) / (part_tokens or 1), extents, result.method)
        self._last_shapes = None


def _repeat_all(forward: Any, calls: list[Any]) -> None:
    for call in calls:
        forward(thaw(call))
