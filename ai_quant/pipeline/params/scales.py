"""Solve the scales of all activations at once, over operands."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

from ai_quant.algorithms.base import Encoding
from ai_quant.algorithms.min_max import min_max_qparams
from ai_quant.litert.model.constants import WORTH_SHARING
from ai_quant.litert.model.graph import INPUT, Graph, Tensor
from ai_quant.litert.model.qparams import QParams
from ai_quant.litert.ops import limits
from ai_quant.litert.ops.links import Link
from ai_quant.litert.ops.roles import Act, Bias, CellState, Fixed, Shared, Slot
from ai_quant.litert.ops.table import COMPARISONS
from ai_quant.numerics import quantized_types
from ai_quant.pipeline.calibration.pixel_inputs import pixel_qparams
from ai_quant.pipeline.calibration.statistics import Range
from ai_quant.pipeline.params.groups import Group, Groups, IntegerType
from ai_quant.pipeline.params.modes import activation_operands, weight_operands
from ai_quant.pipeline.params.plan import OpPlan
from ai_quant.pipeline.params.quant_specs import as_signed, encode_operand, encoded
from ai_quant.pipeline.params.tied_tables import tied_table_scales
from ai_quant.pipeline.passes.trained_ranges import ScalarQParams, qparams_in_model
from ai_quant.recipes.config import Mode

_IDLE_SCALE = 1 / 255  # of a tensor that was always zero, as were its neighbours
_MAX_ROUNDS = 16  # of widening; without a limit, scales in a loop could grow for ever
# lstm_eval.cc takes cell scales up to 2^-9. Only each run's last state is seen, hence the headroom.
_CELL_LIMITS = (8.0, 64.0)
_CELL_HEADROOM = 2.0


def solve_scales(
    graph: Graph,
    plans: Iterable[OpPlan],
    ranges: Mapping[str, Range],
    links: Sequence[Link] = (),
    floats: frozenset[Slot] | set[Slot] = frozenset(),
    must_run_fused: bool = True,
) -> dict[Slot, Encoding]:
    """Return the encoding of each activation operand of each static op, except those in `floats`."""
    plans = list(plans)
    static = [plan for plan in plans if plan.mode is Mode.STATIC and plan.plugin_result is None]
    solver = _Solver(graph, ranges, {p.op.id: p for p in static}, floats)
    solver.share_within_ops(links)
    solver.share_constants(tied_table_scales(graph, plans))
    solver.lift_idle_groups()
    solver.respect_kernel_limits(must_run_fused)
    return solver.encodings()


class _Solver:
    """Groups operands by scale. Each points to a node: a tensor in one integer type, or one use of a constant."""

    def __init__(
        self,
        graph: Graph,
        ranges: Mapping[str, Range],
        plans: Mapping[int, OpPlan],
        floats: frozenset[Slot] | set[Slot],
    ) -> None:
        self._graph = graph
        self._plans = plans
        self._groups = Groups()
        self._nodes: dict[Slot, Hashable] = {}
        self._tensors: dict[Slot, Tensor] = {}
        self._types: dict[Slot, str] = {}
        self._operands: dict[int, list[tuple[Slot, Act]]] = {op: [] for op in plans}
        for plan in plans.values():
            for slot, tensor, role in activation_operands(graph, plan):
                if slot not in floats:
                    self._add(plan, slot, tensor, role, tensor.dense.bounds() if tensor.dense else ranges[tensor.label])

    def _add(self, plan: OpPlan, slot: Slot, tensor: Tensor, role: Act, bounds: Range) -> None:
        """Give an operand its node, and pin its group if an override, the kernel or the model sets the qparams."""
        config = plan.config.activations
        quant_spec = plan.quant_specs.get(slot)
        dtype = (quant_spec and quant_spec.type) or role.dtype or config.storage
        self._types[slot] = dtype
        is_symmetric = config.symmetric if dtype in (config.storage, role.dtype) else dtype.endswith("16")
        # An unsigned type is its signed counterpart with another zero point, so it is solved as that.
        kind = IntegerType(
            quantized_types.signed(dtype), role.symmetric or is_symmetric or dtype in quantized_types.FLOAT8
        )
        quant_spec = quant_spec if quant_spec and quant_spec.sets_qparams and quant_spec.axis is None else None
        node = slot if tensor.dense or tensor.is_variable else (tensor.id, kind, quant_spec and quant_spec.where)
        self._nodes[slot] = node
        self._tensors[slot] = tensor
        self._operands[slot.op].append((slot, role))
        group = self._groups.add(node, kind)
        group.cover(bounds)
        group.readers = len(self._graph.consumers(tensor.id))
        if quant_spec:
            quant_spec.check_zero_points(dtype)
            group.override = as_signed(replace(quant_spec, type=dtype))
            group.pin = group.qparams() if quant_spec.scale or (quant_spec.low and quant_spec.high) else None
        elif plan.op.kind == INPUT and dtype == "uint8" and (pixels := pixel_qparams(self._graph, tensor)):
            group.pin = ScalarQParams(pixels[0], pixels[1] - quantized_types.centre(dtype))
        elif isinstance(role, Fixed) and kind.dtype in role.qparams_by_type:
            group.pin = ScalarQParams(*role.qparams_by_type[kind.dtype])
        elif isinstance(role, CellState):
            abs_max = min(max(_CELL_HEADROOM * group.width / 2, _CELL_LIMITS[0]), _CELL_LIMITS[1])
            group.pin = ScalarQParams(2.0 ** (math.ceil(math.log2(abs_max)) - 15), 0)
        elif group.pin is None:
            group.pin = self._qparams_from_model(tensor, kind)

    def _qparams_from_model(self, tensor: Tensor, kind: IntegerType) -> ScalarQParams | None:
        """Return the qparams that the model's own ops give the tensor, if a kernel of this kind can use them."""
        given = qparams_in_model(self._graph, tensor.id)
        if given is None or given.dtype != kind.dtype or (kind.symmetric and given.qparams.zero_point):
            return None
        return None if self._is_passed_on(tensor) else given.qparams

    def _is_passed_on(self, tensor: Tensor) -> bool:
        """Tell whether the producer passes one input's values on. It then keeps that input's qparams."""
        producer = self._graph.producers.get(tensor.id)
        operands = self._operands.get(producer.id, ()) if producer else ()
        sources = sum(isinstance(role, Shared) and not slot.is_output for slot, role in operands)
        return producer is not None and (sources == 1 or (sources > 1 and len(producer.outputs) > 1))

    def _group(self, slot: Slot) -> Group:
        return self._groups[self._nodes[slot]]

    def share_within_ops(self, links: Sequence[Link]) -> None:
        """Join the operands that need one scale: first through ops with one source, then links, then the rest."""
        shared: dict[tuple[int, int], list[Slot]] = {}
        for operands in self._operands.values():
            for slot, role in operands:
                if isinstance(role, Shared):
                    shared.setdefault((slot.op, role.group), []).append(slot)
        later = []
        for slots in shared.values():
            sources, results = ([s for s in slots if s.is_output == side] for side in (False, True))
            if len(sources) == 1 and results and all(self._may_follow(result, sources[0]) for result in results):
                self._group(sources[0]).readers -= 1
                for result in results:
                    self._join(self._nodes[sources[0]], result)
            else:
                later.append(slots)
        for link in links:
            slots = [slot for slot, _ in link if slot in self._nodes]
            if len({self._group(slot).kind for slot in slots}) == 1:
                self._merge(slots, is_link=True)
        for slots in later:
            self._merge(slots, is_link=False)

    def _may_follow(self, result: Slot, source: Slot) -> bool:
        """Tell whether a result may join its source's group. An override of it must not clip the source."""
        after, before = self._group(result), self._group(source)
        is_harmless = not after.pin or bool(before.pin) or after.holds(before)
        return not self._tensors[source].dense and not before.conflicts(after) and is_harmless

    def _join(self, node: Hashable, slot: Slot) -> None:
        group, other = self._groups[node], self._group(slot)
        quant_spec = other.override or group.override
        if quant_spec and group.conflicts(other):
            described = self._graph.describe(self._plans[slot.op].op)
            raise quant_spec.error(
                f"it contradicts the scale of another operand of {described}, which needs one; drop either"
            )
        self._groups.join(node, self._nodes[slot])

    def _merge(self, slots: Sequence[Slot], is_link: bool) -> None:
        """Give the slots one scale. An input that does not join the group is requantized into it."""
        target: Hashable = tuple(slots)
        sources, results = ([s for s in slots if s.is_output == side] for side in (False, True))
        first = (results or sources)[0]
        self._groups.add(target, self._group(first).kind)
        for slot in (*results, *(s for s in sources if self._tensors[s].dense and self._group(s).override)):
            self._join(target, slot)
        if is_link or not results:
            for slot in sources:
                self._groups[target].cover((self._group(slot).low, self._group(slot).high))
        computed = [self._nodes[slot] for slot in sources if not self._tensors[slot].dense]
        self._groups.gather(target, computed, always=is_link)
        self._nodes.update(dict.fromkeys(sources, target))
        for slot in sources:
            if quantized_types.signed(self._types[slot]) != self._group(slot).kind.dtype:
                self._types[slot] = self._types[first]

    def share_constants(self, weight_scales: Mapping[Hashable, float]) -> None:
        """Give the uses of a large constant one scale where they can have it, as each other scale is another copy.

        `weight_scales` has, by buffer, the scale with which a layer stores it anyway.
        """
        uses: dict[Hashable, list[Hashable]] = {}
        for slot, tensor in self._tensors.items():
            if tensor.dense and tensor.size >= WORTH_SHARING:
                uses.setdefault(tensor.dense.key, []).append(self._nodes[slot])
                group, scale = self._group(slot), weight_scales.get(tensor.dense.key)
                if scale and group.kind.dtype == "int8" and not (group.pin or group.override):
                    tied = Group(group.kind, pin=ScalarQParams(scale, 0))
                    group.pin = tied.pin if tied.holds(group) else None
        for nodes in uses.values():
            if len(nodes) > 1:
                self._groups.join_alike(nodes)

    def lift_idle_groups(self) -> None:
        """Give each tensor that was always zero, and so has no scale of its own, the finest of its neighbours'."""
        lifts: dict[int, tuple[Group, float]] = {}
        for operands in self._operands.values():
            groups = [self._group(slot) for slot, _ in operands]
            for group in groups:
                if not group.width and not group.pin:
                    scales = [other.qparams().scale for other in groups if other.width]
                    _, earlier = lifts.get(id(group), (group, math.inf))
                    lifts[id(group)] = group, min([*scales, earlier])
        for group, scale in lifts.values():
            group.min_scale = _IDLE_SCALE if scale == math.inf else scale

    def respect_kernel_limits(self, is_binding: bool) -> None:
        """Widen the outputs that a kernel could not reach. Loops may take more than one round."""
        for _ in range(_MAX_ROUNDS):
            widened = [self._widen_output(plan, is_binding) for plan in self._plans.values()]
            if not any(widened):
                return

    def _widen_output(self, plan: OpPlan, is_binding: bool) -> bool:
        """Raise the op's output scale to the smallest that its kernel takes, and tell whether it changed."""
        operands = self._operands[plan.op.id]
        limit = plan.spec.min_output_scale if plan.spec else None
        needed = limits.clamp(plan.op)
        if not ((limit or needed) and operands and operands[-1][0].is_output):
            return False
        output = self._group(operands[-1][0])
        if limit:
            needed = max(needed, limit(self._input_scales(plan), output.kind.dtype), self._bias_floor(plan))
        if needed <= output.qparams().scale * 1.001:
            return False
        if output.override and output.pin:
            if is_binding and needed > 2 * output.pin.scale:
                described = self._graph.describe(plan.op)
                raise output.override.error(
                    f"the kernel of {described} fails at so fine a scale; give {needed:.3g} or more"
                )
            return False
        output.min_scale = needed
        return True

    def _input_scales(self, plan: OpPlan) -> list[float]:
        """Return the scale of each activation that the op reads, and the largest scale of each of its weights."""
        scales = [self._group(slot).qparams().scale for slot, _ in self._operands[plan.op.id][:-1]]
        for slot, tensor, _ in weight_operands(self._graph, plan):
            quant_spec = plan.quant_specs.get(slot)
            if quant_spec and quant_spec.scale:
                scales.append(max(quant_spec.scale))
            elif tensor.dense:
                scales.append(float(min_max_qparams(tensor.dense, plan.formats[slot])[0].max()))
        return scales

    def _bias_floor(self, plan: OpPlan) -> float:
        """Return the smallest output scale that the bias allows, as a large bias widens the weights' scale."""
        roles = plan.spec.roles(plan.op) if plan.spec else ()
        biases = (self._graph.constant(tensor) for _, tensor, role in roles if isinstance(role, Bias))
        largest = max((max(map(abs, bias.bounds())) for bias in biases if bias), default=0.0)
        return largest / limits.MAX_QUANTIZED_BIAS["int32"] / limits.MAX_MULTIPLIER

    def encodings(self) -> dict[Slot, Encoding]:
        """Return the encoding of each operand. Those of one group and type share their qparams."""
        shared: dict[tuple[int, str], Encoding] = {}
        encodings = {}
        for slot, tensor in self._tensors.items():
            group = self._group(slot)
            dtype = self._types[slot]
            quant_spec = self._plans[slot.op].quant_specs.get(slot)
            is_reduced = bool(group.override and group.override.reduced_range)
            if (id(group), dtype) not in shared:
                scale, zero_point = group.qparams()
                qparams = QParams.single(scale, zero_point + quantized_types.centre(dtype, is_reduced))
                shared[id(group), dtype] = Encoding(dtype, qparams, symmetric=group.kind.symmetric)
            encoding = shared[id(group), dtype]
            if quant_spec and quant_spec.axis is not None:
                encoding = encode_operand(tensor, quant_spec, dtype, group.kind.symmetric, quant_spec.axis)
            elif tensor.dense and encoding.qparams:
                encoding = replace(encoding, data=encoded(tensor.dense, dtype, encoding.qparams, is_reduced))
            encodings[slot] = encoding
        return encodings


def wrong_comparisons(plans: Iterable[OpPlan], encodings: Mapping[Slot, Encoding]) -> list[OpPlan]:
    """Return the comparisons whose scale is one at which the kernel is wrong."""
    lowest, highest = limits.COMPARISON_SCALES
    wrong = []
    for plan in plans:
        encoding = encodings.get(Slot(plan.op.id, False, 0)) if plan.op.kind in COMPARISONS else None
        if encoding and encoding.qparams and not lowest <= encoding.qparams.scale[0] < highest:
            wrong.append(plan)
    return wrong


def undelegated_sums(plans: Iterable[OpPlan], encodings: Mapping[Slot, Encoding]) -> list[OpPlan]:
    """Return the ADD and SUB ops that XNNPACK leaves at their scales, such as that of a norm's epsilon."""
    left = []
    for plan in plans:
        if plan.op.kind in ("ADD", "SUB") and plan.kernel == "int8":
            found = (encodings.get(Slot(plan.op.id, *place)) for place in ((True, 0), (False, 0), (False, 1)))
            scales = [own.qparams.scale[0] for own in found if own and own.qparams]
            left += [plan] if scales and min(scales) < limits.MIN_DELEGATED_ADDEND * scales[0] else []
    return left
