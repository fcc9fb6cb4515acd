"""All that one model could become: its groups, and what each precision would cost each of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from ai_quant.errors import PlanError, RecipeError
from ai_quant.litert.model.graph import ABSENT, Graph, Op, Tensor
from ai_quant.litert.ops.links import find_links
from ai_quant.litert.ops.table import LAYERS
from ai_quant.litert.targets import latency
from ai_quant.litert.targets.target import Target
from ai_quant.pipeline import build as pipeline
from ai_quant.pipeline.job import Job
from ai_quant.pipeline.lowering.conformance import violations
from ai_quant.pipeline.lowering.fused import lower_fused
from ai_quant.pipeline.params.plan import Plan
from ai_quant.recipes.config import Mode
from ai_quant.recipes.precisions import (
    DYNAMIC_8,
    FLOAT16,
    STATIC_8,
    STATIC_16,
    STATIC_16_ONE_SCALE,
    WEIGHTS_8,
    Precision,
)
from ai_quant.recipes.rules import Recipe
from ai_quant.recipes.settings import Settings
from ai_quant.search.effort import effort_of, with_steps
from ai_quant.search.footprint_meter import ram_model
from ai_quant.search.moments import crowded_moments, ram_by_moment
from ai_quant.search.op_groups import OpGroup, cut_into_op_groups, has_weights, results_of, with_control_flow_opened
from ai_quant.search.problem import BYTES, RAM, SECONDS, Assignment, ConversionCost, Problem
from ai_quant.search.recipes import RecipeWriter

ROUNDING_SHARE = 0.3  # of the noise of weights, about what data-aware rounding leaves
_COLUMNS = (BYTES, SECONDS)
_DYNAMIC_SLOWDOWN = 1.1  # past which a dynamic op has nothing to offer over a weight-only one
# The usual sizes of these tables in a file.
_OP_BYTES = 48
_TENSOR_BYTES = 48
_QPARAMS_BYTES = 36


class SearchSpace:
    """The choices of a search, and their costs in `graph`, the model after the steps of `recovery`.

    `precisions` start with static int8.
    """

    def __init__(
        self, job: Job, writer: RecipeWriter, precisions: Sequence[Precision], recovery: tuple[str, ...]
    ) -> None:
        self.job = job
        self._writer = writer
        self.split = writer.split
        self.effort = effort_of(writer.settings)
        self.precisions = precisions
        # Restructuring gives ops that exist only in int8, so other precisions could not be costed on its graph.
        steps = tuple(step for step in recovery if step in ("equalize", "ranges"))
        self.settings = replace(writer.settings, format="fused", recovery=steps)
        self.reference = pipeline.plan(
            job, pipeline.prepare(job, replace(writer.all_int8, settings=self.settings), writer.split)
        )
        self.graph = self.reference.plan.graph
        self.groups = with_control_flow_opened(self.graph, cut_into_op_groups(self.graph))
        self._group_of = {op.id: index for index, group in enumerate(self.groups) for op in group.members}
        for op in self.graph.ops():  # the ends of a called subgraph follow its caller
            for called in (self.graph.subgraphs[index] for index in op.called_subgraphs if op.id in self._group_of):
                for end in (called.input_op, called.output_op):
                    self._group_of.setdefault(end.id, self._group_of[op.id])
        self.is_timed = writer.settings.cost is not None
        self._ram = ram_model(writer.settings)
        # A sensor's channels often differ too much in range to share an int8 input.
        self._has_free_ports = writer.settings.target.is_micro and not writer.settings.io
        self.cpu = writer.settings.cpu_kind
        self.float_seconds = latency.model_seconds(job.original, self.cpu)
        self.float_ram_bytes = self._ram.model_bytes(job.original) if self._ram else 0
        self._lowered: dict[Precision, Graph] = {}

    def marks(self, *wanted: Precision) -> np.ndarray:
        """Return, for each of `precisions`, whether it is one of these."""
        return np.array([precision in wanted for precision in self.precisions])

    def recipe(
        self, assignment: Assignment, steps: tuple[str, ...], reasons: Mapping[int, str] | None = None
    ) -> Recipe:
        """Return the explicit recipe of an assignment, with these steps of recovery. `reasons` are by group."""
        choices: dict[Op, tuple[Precision, str]] = {}
        wide_ends = set()
        for index, (group, choice) in enumerate(zip(self.groups, self.tied(assignment), strict=True)):
            if group.is_boundary and self.precisions[choice] is STATIC_16 and self._has_free_ports:
                wide_ends.add(group.ops[0].kind)
            elif not group.is_boundary:
                reason = reasons.get(index, "") if reasons else ""
                choices |= dict.fromkeys(group.members, (self.precisions[choice], reason))
        return with_steps(self._writer.write(self.graph, choices, wide_ends), steps)

    def tied(self, assignment: Assignment) -> Assignment:
        """Return the assignment with float16 for all readers of weights that one has so. Two copies would be larger."""
        choices = list(assignment)
        for readers in self._sharing:
            half = next((choices[index] for index in readers if self.precisions[choices[index]] is FLOAT16), None)
            if half is not None and self.problem.is_allowed[readers, half].all():
                for index in readers:
                    choices[index] = half
        return tuple(choices)

    @cached_property
    def _sharing(self) -> list[list[int]]:
        """The groups that read each matrix of weights which several do, such as a table that is tied to the head."""
        readers: dict[int, set[int]] = {}
        for index, group in enumerate(self.groups):
            for op in filter(has_weights, group.members):
                operands = (self.graph.tensors[i] for i in op.inputs if i != ABSENT)
                for tensor in (own for own in operands if own.data and own.is_float and len(own.shape) > 1):
                    readers.setdefault(id(tensor.data), set()).add(index)
        return [sorted(groups) for groups in readers.values() if len(groups) > 1]

    def precision_of(self, op: Op, choice: int) -> Precision:
        return self._writer.precision_of(self.graph, op, self.precisions[choice])

    def stored_as(self, group: OpGroup) -> Precision | None:
        """Return the precision of a group whose weights are all integers already, which only a static rule changes."""
        stored = {self._integer_layers.get(op.origin) for op in group.members if has_weights(op)}
        if not stored or None in stored:
            return None
        return DYNAMIC_8 if DYNAMIC_8 in stored else WEIGHTS_8

    def name_of(self, op: Op) -> str:
        """Return the name that an op's result has in the file, before recovery changed it."""
        original = self.job.original.tensors
        return next((original[i].label for i in op.outputs if i in original), self.graph.label_of(op))

    @cached_property
    def problem(self) -> Problem:
        """The problem with the costs in bytes, time and RAM; `estimators.with_noise` adds the noise."""
        costs, rams, is_allowed = (np.stack(own, 1) for own in zip(*map(self._costs, self.precisions), strict=True))
        problem = Problem(
            _COLUMNS,
            costs,
            is_allowed,
            np.array([precision.is_int8 for precision in self.precisions]),
            list(self._conversions()),
        )
        for index, group in enumerate(self.groups):
            if group.is_boundary:
                is_static = self.reference.plan.ops[group.ops[0].id].kernel == "int8"
                problem.is_allowed[index] = np.arange(len(self.precisions)) == (problem.is_int8 == is_static).argmax()
                problem.is_allowed[index] |= self.marks(STATIC_16) & is_static & self._has_free_ports
            elif self._is_pinned(group):
                problem.is_allowed[index, 1:] = False
            elif self._stays_integer(group) and problem.is_allowed[index, self.marks(STATIC_16)].any():
                problem.is_allowed[index] &= [precision.is_static for precision in self.precisions]
        problem.is_allowed[:, 0] |= ~problem.is_allowed.any(1)
        return problem.with_columns(RAM, crowded_moments(rams, problem.is_allowed), {}) if self._ram else problem

    def _stays_integer(self, group: OpGroup) -> bool:
        """Tell whether a group is part of a loop or a branch on a device where floats are slow.

        Floats would save it a few bytes of scales, and cost conversions and their arithmetic in every round.
        """
        is_host = any(own.host is group for own in self.groups)
        return bool(group.host or is_host) and not self.settings.target.has_fast_floats

    def _is_pinned(self, group: OpGroup) -> bool:
        """Tell whether an override, or the ranges of training, make a group static. Conversions go with any group."""
        if any(self.reference.plan.ops[op.id].quant_specs for op in group.members):
            return True
        deciding = [op for op in group.members if has_weights(op)] or group.members
        return any(op.origin in self._writer.pinned and op.kind not in ("QUANTIZE", "DEQUANTIZE") for op in deciding)

    def lowered(self, precision: Precision) -> Graph:
        """Return the model with this precision throughout, whatever the target."""
        if precision not in self._lowered:
            self._lowered[precision] = lower_fused(self._uniform(precision, replace(self.settings, target=Target())))
        return self._lowered[precision]

    def _uniform(self, precision: Precision, settings: Settings) -> Plan:
        recipe = self._writer.write(self.graph, dict.fromkeys(self.graph.ops(), (precision, "")))
        settings = replace(settings, overrides={}, adjust_convolutions=False, io=())  # the reference has seen to those
        # An integer target's inputs and outputs would come between the probes and the float model.
        rules = (rule for rule in recipe.rules if precision.is_static or rule.mode is not Mode.STATIC)
        if (
            precision.noise_like and precision.has_narrow_weights
        ):  # its quantized values do not matter, so spare their search
            rules = (
                replace(rule, algorithm_key=WEIGHTS_8.algorithm) if rule.algorithm_key == precision.algorithm else rule
                for rule in rules
            )
        prepared = self.reference.prepared.under(self.job, replace(recipe, rules=tuple(rules), settings=settings))
        return pipeline.plan(self.job, replace(prepared, graph=self.graph)).plan

    def _costs(self, precision: Precision) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each group's costs and RAM with this precision throughout, and whether it can have it."""
        costs = np.zeros((len(self.groups), len(_COLUMNS)))
        ram = np.zeros((len(self.groups), len(self.groups)))
        try:
            plan = self.reference.plan if precision is STATIC_8 else self._uniform(precision, self.settings)
            lowered = lower_fused(plan)
        except (PlanError, RecipeError):
            return costs, ram, np.zeros(len(self.groups), bool)
        if self.settings.target.is_open:
            self._lowered[precision] = lowered
        is_allowed = np.array([self._suits(group, precision, plan) for group in self.groups])
        owners = self._owners(lowered)
        for op, group in owners.items():
            if not self._is_conversion(lowered, op):
                costs[group] += _bytes(lowered, op), self._seconds(lowered, op)
        for op, _ in violations(plan, lowered, self.settings.target):
            if op in owners and not self._is_conversion(lowered, op):
                is_allowed[owners[op]] = False
        if self._ram:
            ram = ram_by_moment(self._ram, lowered, self.groups, owners)
        return costs, ram, is_allowed

    def _suits(self, group: OpGroup, precision: Precision, plan: Plan) -> bool:
        """Return whether the group gets the precision without a warning, and no other stands for the same."""
        plans = [plan.ops[op.id] for op in group.members]
        if precision is not STATIC_8 and any(own.is_warned for own in plans):
            return False
        stored = self.stored_as(group)
        if stored and not precision.is_static:
            return precision is stored
        if precision.kinds and not any(op.kind in precision.kinds for op in group.members):
            return False
        if precision in (STATIC_16, STATIC_16_ONE_SCALE):
            kernels = {own.kernel for own in plans} - {None, "dynamic"}
            return "int16" in kernels if group.inner or group.host else kernels == {"int16"}
        if precision.is_static and not any(own.mode is Mode.STATIC for own in plans):
            return False
        if precision is DYNAMIC_8 and self.is_timed:
            ops = [op for op in group.members if op.kind in LAYERS]
            dynamic, plain = (
                sum(latency.op_seconds(self.graph, op, self.cpu, kernel) for op in ops)
                for kernel in (latency.DYNAMIC, latency.FLOAT)
            )
            if dynamic > plain * _DYNAMIC_SLOWDOWN:
                return False
        is_own = (
            precision.for_kind(own.op.kind) is precision
            and (has_weights(own.op) or (precision is FLOAT16 and own.mode is Mode.FLOAT16))
            for own in plans
        )
        return precision in (STATIC_8, WEIGHTS_8) or any(is_own)

    @cached_property
    def _integer_layers(self) -> dict[int, Precision]:
        """The layers of the file whose weights are integers already, by id."""
        graph = self.job.original
        found = {}
        for op in graph.ops():
            if not has_weights(op) or op.input(1) == ABSENT:
                continue
            maker = graph.producers.get(op.inputs[1])
            if graph.tensors[op.inputs[1]].is_quantized:
                found[op.id] = DYNAMIC_8
            elif maker and maker.kind == "DEQUANTIZE" and graph.tensors[maker.inputs[0]].is_quantized:
                found[op.id] = WEIGHTS_8
        return found

    def _seconds(self, lowered: Graph, op: Op) -> float:
        if self.is_timed:
            return latency.op_seconds(lowered, op, self.cpu)
        # Of other hardware we assume only that its time goes with the work, and that int8 is the fastest.
        is_int8 = latency.kernel_of(lowered, op).startswith("int8")
        return latency.op_seconds(lowered, op, kernel=latency.FLOAT) * (0.5 if is_int8 else 1)

    def _owners(self, lowered: Graph) -> dict[Op, int]:
        """Return the group that each op stands for or serves."""
        owners: dict[Op, int] = {}
        for op in reversed(list(lowered.ops(virtual=True))):
            maker = next((self.graph.producers[i] for i in op.outputs if i in self.graph.producers), op)
            readers = (owners[reader] for i in op.outputs for reader in lowered.consumers(i) if reader in owners)
            group = self._group_of.get(maker.id, next(readers, None))
            if group is not None:
                owners[op] = group
        return {op: group for op, group in owners.items() if not op.is_boundary}

    def _is_conversion(self, lowered: Graph, op: Op) -> bool:
        """Return whether lowering added this op between a float activation and an integer one."""
        if op.kind not in ("QUANTIZE", "DEQUANTIZE") or op.id in self._group_of:
            return False
        source, result = (lowered.tensors[i] for i in op.operands)
        return not source.is_constant and source.dtype != result.dtype

    def _conversions(self) -> Iterator[ConversionCost]:
        for index, group in enumerate(self.groups):
            for tensor in (self.graph.tensors[i] for i in results_of(self.graph, group)):
                if tensor.is_float:
                    cost = np.array(
                        [_OP_BYTES + _TENSOR_BYTES + _QPARAMS_BYTES, latency.conversion_seconds(tensor.size, self.cpu)]
                    )
                    yield ConversionCost(self.groups_at(index, tensor.id), 0 * cost, cost)

    def groups_at(self, maker: int, *tensors: int) -> tuple[int, ...]:
        """Return a group, and those that read these tensors of it, also as arguments of a call or of a next round."""
        read = (*tensors, *(argument for i in tensors for argument in self._arguments.get(i, ())))
        return tuple(sorted({maker, *(self._group_of[op.id] for i in read for op in self.graph.consumers(i))}))

    @cached_property
    def _arguments(self) -> dict[int, set[int]]:
        """The inputs of called subgraphs that each tensor is handed to."""
        inputs = {subgraph.input_op.id for subgraph in self.graph.subgraphs}
        found: dict[int, set[int]] = {}
        for link in find_links(self.graph):
            for handed in (tensor for slot, tensor in link if not slot.is_output):
                found.setdefault(handed, set()).update(tensor for slot, tensor in link if slot.op in inputs)
        return found


def _bytes(graph: Graph, op: Op) -> float:
    """Estimate an op's bytes: its table, its results, and its share of the constants that it reads."""
    constants = [graph.tensors[i] for i in op.inputs if i != ABSENT and graph.tensors[i].data]
    shares = sum(_tensor_bytes(graph, tensor) / len(graph.consumers(tensor.id)) for tensor in constants)
    return _OP_BYTES + shares + sum(_tensor_bytes(graph, graph.tensors[i]) for i in op.outputs if i != ABSENT)


def _tensor_bytes(graph: Graph, tensor: Tensor) -> int:
    size = _TENSOR_BYTES + len(tensor.name) + 4 * len(tensor.shape) + (tensor.data.nbytes + 24 if tensor.data else 0)
    if qparams := tensor.qparams:
        size += (
            _QPARAMS_BYTES
            + 4 * qparams.scale_count
            + sum(_tensor_bytes(graph, graph.tensors[i]) for i in qparams.tensor_ids)
        )
    return size
