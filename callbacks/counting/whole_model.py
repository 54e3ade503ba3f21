"""Establishes N and the FLOPs of one step for the whole model, or finds the reason why that cannot be done.

All ranks take part, and all come to the same answer, so that all of them refuse a run or none does.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from torch import nn

from sl_tracker.callbacks.core.ranks import Ranks
from sl_tracker.callbacks.core.training import Training, unwrap
from sl_tracker.callbacks.counting import flops, parallelism
from sl_tracker.callbacks.counting.attention import attention_in_config, is_attention_layer
from sl_tracker.callbacks.counting.flops import PASS_FLOPS, Flops
from sl_tracker.callbacks.counting.kernels import GraphOperation
from sl_tracker.callbacks.counting.operations import OperationCounter
from sl_tracker.callbacks.counting.parallelism import Holding, Placement, Product, Sample, Stage, checksum
from sl_tracker.callbacks.counting.params import (
    Params,
    Usage,
    Weight,
    emptied_parameter,
    list_weights,
    vocabularies_of,
)
from sl_tracker.callbacks.notices import describe_error
from sl_tracker.callbacks.settings import Settings
from sl_tracker.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Step:
    """What this rank saw of one step. The default is no step at all."""

    tokens: float = 0.0
    token_problem: str = ""  # why the tokens of its batches could not be counted
    context: int = 0
    forward: Callable[[], object] | None = None  # repeats its forward passes, if there were any
    outside: Sequence[GraphOperation] | None = None  # None if no backward pass was seen
    called: frozenset[nn.Module] = frozenset()
    receives: bool = False
    batch: Sample = ()


@dataclass(frozen=True, kw_only=True)
class Counts:
    """The whole model's counts. Each problem is a sentence that says what to pass, or is empty."""

    params: Params
    params_problem: str
    step_problem: str
    method: str
    flops: Flops  # of this rank's replica
    tokens: float  # of this rank's replica
    counts_tokens: bool  # whether this rank is the one that counts them
    all_flops: Flops  # of all replicas
    all_tokens: float
    pipelined: bool
    vocabulary_weights: frozenset[str]  # the names of this rank's embeddings and head


@dataclass(frozen=True)
class _Report:
    """What each rank tells all others."""

    placement: Placement
    tokens: float
    token_problem: str
    context: int
    seen: bool  # whether all its forward passes were counted
    flops: Flops
    flops_problem: str
    params_problem: str


class WholeModel:
    """The model as all ranks hold it together."""

    def __init__(self, training: Training, settings: Settings, ranks: Ranks) -> None:
        """Raises InputError on every rank if parameters hide their size."""
        self._training = training
        self._model = training.model
        self._ranks = ranks
        self._data_rank = None if settings.data_group is None else ranks.data_rank
        self._given_params = settings.size("active_params")
        self._given_flops = settings.size("flops_per_token")
        self._first_values = parallelism.sample_values(self._model) if ranks.size > 1 else {}
        # Whether anything is left to learn from a forward pass, after what the user has stated.
        self.needs_forward = True
        emptied = ranks.first_problem(emptied_parameter(self._model))
        if emptied and not (self._given_params and self._given_flops):
            raise InputError(
                f"the parameter {emptied} is empty, as when ZeRO-3 keeps its data elsewhere, so the model's "
                "size is unknown; pass active_params= and flops_per_token="
            )

    def stage_modules(self) -> list[nn.Module]:
        """The modules that a pipeline calls, which a tracer may have made from the model's."""
        return [stage.module for stage in self._stages()]

    def count(self, step: Step) -> Counts:
        """Every rank must call this. It may repeat the step's forward passes, and undoes what they change."""
        counter, problem = self._count_operations(step)
        usage = Usage() if counter is None else counter.usage
        stages = self._stages()
        weights, unknown = self._weights(usage, stages)
        products = [] if counter is None else [*counter.products, *_unseen_head(weights, usage, step)]
        holding = Holding(
            weights=weights,
            first_values=self._first_values,
            values=parallelism.sample_values(self._model) if self._ranks.size > 1 else {},
            declared_shards=parallelism.declared_shards(self._model),
            products=parallelism.summed_by_place(products),
        )
        reports = self._ranks.gather(
            _Report(
                placement=self._placement(step, stages, holding, counter),
                tokens=step.tokens,
                token_problem=step.token_problem,
                context=step.context,
                seen=counter is not None and not counter.partly_compiled,
                flops=parallelism.distinct_flops([holding]),
                flops_problem=problem,
                params_problem=unknown,
            )
        )
        result = self._combine(reports, holding)
        unequal = len({each.placement.plain_values for each in reports}) > 1
        self.needs_forward = self._given_flops is None or unequal or bool(result.params_problem)
        return result

    def _count_operations(self, step: Step) -> tuple[OperationCounter | None, str]:
        if step.forward is None or not self.needs_forward:
            return None, ""
        # Some forward passes compute gradients themselves, and for that they need their activations.
        for keep_activations in (False, True):
            try:
                with self._training.weights_kept():
                    counter = self._run(step.forward, keep_activations)
                    counter.add_outside(step.outside or (), piecewise=not self._parts() & step.called)
            except Exception as error:
                reason = f"repeating the forward pass raised {describe_error(error)}"
            else:
                names = ", ".join(dict.fromkeys(counter.unaccounted))
                return counter, names and f"it is unknown what {names} computes"
        return None, reason

    def _run(self, forward: Callable[[], object], keep_activations: bool) -> OperationCounter:
        counter = OperationCounter(self._model, sampled=self._ranks.size > 1)
        gradients = {param: param.grad for param in self._model.parameters() if keep_activations}
        try:
            for param in gradients:
                param.grad = None
            counter.run(forward, keep_activations)
        finally:
            for param, gradient in gradients.items():
                param.grad = gradient
        return counter

    def _parts(self) -> set[nn.Module]:
        model = unwrap(self._model)
        return {unwrap(part) for part in (model if isinstance(model, nn.ModuleList) else [model])}

    def _weights(self, usage: Usage, stages: list[Stage]) -> tuple[list[Weight], str]:
        params = dict(self._model.named_parameters())
        vocabularies, names = zip(
            *self._ranks.gather((vocabularies_of(self._model), checksum(list(params)))), strict=True
        )
        weights, problem = list_weights(self._model, set().union(*vocabularies), usage)
        if stages and len({names[rank] for rank in stages[0].pipeline}) == 1:
            # Each rank may have been given the whole model, of which it trains only its stages.
            staged = {param for stage in stages for param in stage.module.parameters()}
            weights = [each for each in weights if params[each.name] in staged]
        return weights, problem

    def _stages(self) -> list[Stage]:
        return parallelism.find_stages(self._model) if self._ranks.size > 1 else []

    def _placement(
        self, step: Step, stages: list[Stage], holding: Holding, counter: OperationCounter | None
    ) -> Placement:
        plain = [each.name for each in holding.weights if not each.whole]
        then, now = ([each.get(name) for name in plain] for each in (holding.first_values, holding.values))
        return Placement(
            data_rank=self._data_rank,
            stages=tuple(sorted({stage.index for stage in stages})),
            pipeline=stages[0].pipeline if stages else (),
            meshes=parallelism.tensor_parallel_groups(self._model),
            collectives=frozenset(() if counter is None else counter.collectives),
            shapes=checksum([each.shape for each in holding.weights]),
            values=checksum(list(holding.first_values.values())),
            plain_values=(checksum(then), checksum(now)),
            receives=step.receives,
            batch=step.batch,
        )

    def _combine(self, reports: list[_Report], holding: Holding) -> Counts:
        placements = [each.placement for each in reports]
        replicas, layout_problem = parallelism.find_replicas(placements)
        sent = self._ranks.gather(holding if self._ranks.rank in replicas[0] else None)
        holdings = {rank: each for rank, each in enumerate(sent) if each is not None}
        stages = [
            [holdings.pop(rank) for rank in each]
            for each in parallelism.find_stage_ranks(replicas[0], placements)
        ]
        params = Params.of(parallelism.whole_weights(stages), self._given_params)
        unknown = "" if self._given_params else _first(each.params_problem for each in reports)
        if not (self._given_params and self._given_flops):
            unknown = unknown or parallelism.unclear_split(
                stages[0], list(holdings.values()), len(stages) > 1
            )

        # In a pipeline only some ranks may see the batch, so the first that has tokens counts them.
        counting = [
            min(ranks, key=lambda rank: (bool(reports[rank].token_problem), not reports[rank].tokens))
            for ranks in replicas
        ]
        problem = _first(reports[rank].token_problem for rank in counting)
        try:
            method, each_flops = self._flops(reports, replicas, counting, stages, params)
        except InputError as error:
            method, each_flops, problem = "", [{}] * len(replicas), problem or str(error)
        own = next(index for index, ranks in enumerate(replicas) if self._ranks.rank in ranks)
        return Counts(
            params=params,
            params_problem=layout_problem or unknown,
            step_problem=self._ranks.first_problem(problem),
            method=method,
            flops=each_flops[own],
            tokens=reports[counting[own]].tokens,
            counts_tokens=counting[own] == self._ranks.rank,
            all_flops=_summed(each_flops),
            all_tokens=sum(reports[rank].tokens for rank in counting),
            pipelined=len(stages) > 1,
            vocabulary_weights=frozenset(
                each.name for each in holding.weights if each.embedding or each.head
            ),
        )

    def _flops(
        self,
        reports: list[_Report],
        replicas: list[list[int]],
        counting: list[int],
        stages: list[list[Holding]],
        params: Params,
    ) -> tuple[str, list[Flops]]:
        """The method, and the FLOPs of each replica's step."""
        context = max(each.context for each in reports)

        def for_tokens(per_token: Flops) -> list[Flops]:
            return [
                {key: each * reports[rank].tokens for key, each in per_token.items()} for rank in counting
            ]

        if self._given_flops is not None:
            return flops.GIVEN, for_tokens({None: self._given_flops})
        if problem := _first(each.flops_problem for each in reports):
            raise InputError(f"the FLOPs of a step cannot be counted, because {problem}; {PASS_FLOPS}")
        spent = [_summed([reports[rank].flops for rank in ranks]) for ranks in replicas]
        if not all(each.seen for each in reports) or not spent[0].get(None):
            return flops.FORMULA, for_tokens(flops.formula_per_token(self._model, params, context))
        # All replicas are built alike, so they repeat the same share of their work as the first.
        needed = _summed([parallelism.distinct_flops(holdings) for holdings in stages])
        shares = {key: needed.get(key, 0) / each for key, each in spent[0].items() if each}
        counted: list[Flops] = [
            {key: each * shares.get(key, 1) for key, each in own.items()} for own in spent
        ]
        # A config may name heads even where another kind of layer has taken the place of attention.
        attends = any(map(is_attention_layer, self._model.modules())) and attention_in_config(self._model)
        if attends and list(spent[0]) == [None]:
            # The attention left no trace at all, so the model's own description has to serve.
            declared = for_tokens(flops.attention_per_token(self._model, context))
            counted = [_summed(pair) for pair in zip(counted, declared, strict=True)]
        return flops.COUNTED, counted


def _unseen_head(weights: Sequence[Weight], usage: Usage, step: Step) -> list[Product]:
    """A head that the step applies itself leaves no trace if it is frozen, or with no backward pass."""
    return [
        Product(each.name, None, (6 if each.trainable else 4) * step.tokens * each.size, ((),))
        for each in weights
        if each.head
        and len(each.shape) == 2
        and not usage.multiply_adds[each.name]
        and each.shape[0] not in usage.widths
        and _may_hold_head(step.outside, each.shape[0])
    ]


def _may_hold_head(outside: Sequence[GraphOperation] | None, vocabulary: int) -> bool:
    """A step may also leave the head unused, as one that trains a classifier on a language model does."""
    if outside is None or not all(each.is_product for each in outside):
        return True
    # The head may be applied in slices, and its padding may be cropped.
    return 2 * sum(each.outputs[0][-1] for each in outside) > vocabulary


def _first(problems: Iterable[str]) -> str:
    return next(filter(None, problems), "")


def _summed(parts: Sequence[Flops]) -> dict[float | None, float]:
    keys = dict.fromkeys(key for part in parts for key in part)
    return {key: sum(part.get(key, 0) for part in parts) for key in keys}
