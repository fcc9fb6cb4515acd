"""Encode weights and biases, once the scales of the activations are known."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace

import numpy as np

from ai_quant.algorithms.base import Encoding, WeightRequest
from ai_quant.algorithms.min_max import min_max_qparams
from ai_quant.litert.model.constants import Cast, Constant
from ai_quant.litert.model.graph import ABSENT, Graph, Tensor
from ai_quant.litert.model.qparams import Encoded, QParams
from ai_quant.litert.ops import limits
from ai_quant.litert.ops.roles import Bias, CellState, Slot, Weight
from ai_quant.litert.ops.table import OPS
from ai_quant.pipeline.params.encoders import Encoders, join_tied_tables, method_of, with_notes
from ai_quant.pipeline.params.modes import activation_operands, weight_operands
from ai_quant.pipeline.params.plan import OpPlan
from ai_quant.pipeline.params.quant_specs import encode_operand
from ai_quant.recipes.config import Mode
from ai_quant.recipes.quant_spec import QuantSpec
from ai_quant.recipes.support import FUSED_WEIGHTS

# Uses of shared weights agree on a wider scale only for channels this far below the largest.
_NEGLIGIBLE = 2.0**-10
_NO_OVERRIDE = QuantSpec()
_KEEP_FLOAT16_FROM = 128  # values; for fewer, a DEQUANTIZE op takes more room than it saves


def encode_weights(
    graph: Graph,
    plans: Iterable[OpPlan],
    activations: Mapping[Slot, Encoding],
    encoders: Encoders,
    bias_factor: float = 1.0,
) -> list[OpPlan]:
    """Return the plans with the encodings of all their operands. Shared weights are encoded once."""
    plans = list(plans)
    uses: dict[Hashable, dict[Slot, WeightRequest]] = {}
    weights: dict[Slot, Encoding] = {}
    for plan in plans:
        if not (plan.formats and plan.rule):
            continue
        for slot, tensor, _ in weight_operands(graph, plan):
            if not tensor.dense:
                continue
            request = WeightRequest(tensor.dense, plan.formats[slot], _min_scale(graph, plan, slot, activations))
            stated = _as_stated(tensor, request, plan.quant_specs.get(slot, _NO_OVERRIDE))
            if stated:
                weights[slot] = stated
            else:
                key = method_of(plan), (tensor.dense.key, tensor.shape, request.format)
                uses.setdefault(key, {})[slot] = request
    by_id = {plan.op.id: plan for plan in plans}
    for requests in join_tied_tables(uses, by_id):
        users = [by_id[slot.op] for slot in requests]
        by_floor: dict[bytes, Encoding] = {}
        for slot, request in _agreed(requests).items():
            floor = np.asarray(request.min_scale).tobytes()
            if floor not in by_floor:
                by_floor[floor] = encoders.encode(request, users)
            weights[slot] = by_floor[floor]
    known = {**activations, **weights}
    return [with_notes(_with_encodings(graph, plan, known, bias_factor)) for plan in plans]


def _as_stated(tensor: Tensor, request: WeightRequest, quant_spec: QuantSpec) -> Encoding | None:
    """Round weights to nearest if their qparams are given, or if no algorithm has their type."""
    wanted = request.format
    if not quant_spec.sets_qparams and wanted.dtype in (*FUSED_WEIGHTS, "float16"):
        return None
    return encode_operand(tensor, quant_spec, wanted.dtype, wanted.symmetric, wanted.axis, request.min_scale)


def _scale(encodings: Mapping[Slot, Encoding], slot: Slot) -> np.ndarray:
    qparams = encodings[slot].qparams
    assert qparams
    return qparams.scale


def _biases(graph: Graph, plan: OpPlan) -> list[tuple[Slot, Constant, Bias]]:
    """Return the constant biases of a static op."""
    if plan.spec is None or plan.mode is not Mode.STATIC:
        return []
    biases = []
    for slot, tensor, role in plan.spec.roles(plan.op):
        if isinstance(role, Bias):
            data = graph.constant(tensor)
            if data:
                biases.append((slot, data, role))
    return biases


def _bias_type(plan: OpPlan) -> str:
    return "int64" if plan.config.activations.num_bits == 16 else "int32"


def _min_scale(graph: Graph, plan: OpPlan, weight: Slot, activations: Mapping[Slot, Encoding]) -> np.ndarray | float:
    """Return the smallest weight scales at which the bias fits its type, and the multiplier does not vanish."""
    if plan.mode is not Mode.STATIC:
        return 0.0
    operands = [slot for slot, _, role in activation_operands(graph, plan) if not isinstance(role, CellState)]
    source, result = (float(_scale(activations, slot)[0]) for slot in (operands[0], operands[-1]))
    floor = np.array([limits.MIN_MULTIPLIER * result / source])
    for _, bias, role in _biases(graph, plan):
        if role.weight == weight.position and _has_output_scales(graph, plan, weight):
            needed = np.abs(bias.values().reshape(-1), dtype=np.float64) / (
                source * limits.MAX_QUANTIZED_BIAS[_bias_type(plan)]
            )
            floor = np.maximum(floor, needed if plan.formats[weight].axis is not None else needed.max())
    return floor


def _has_output_scales(graph: Graph, plan: OpPlan, weight: Slot) -> bool:
    """Tell whether the weights have one scale, or one per output channel, so that a bias can follow them."""
    role = OPS[plan.op.kind].inputs[weight.position] if weight in plan.formats else None
    return not isinstance(role, Weight) or plan.formats[weight].axis in (None, role.channel_axis(graph, plan.op))


def _agreed(requests: Mapping[Slot, WeightRequest]) -> Mapping[Slot, WeightRequest]:
    """Let the uses of shared weights ask for the same scales, so that one copy serves them all."""
    if len(requests) == 1 or not any(np.any(request.min_scale) for request in requests.values()):
        return requests
    first = next(iter(requests.values()))
    natural = min_max_qparams(first.weights, first.format)[0]
    least = {slot: np.maximum(natural, request.min_scale) for slot, request in requests.items()}
    widest = np.maximum.reduce(list(least.values()))
    agreed = {}
    for slot, request in requests.items():
        is_harmless = np.all(widest <= np.maximum(least[slot], _NEGLIGIBLE * natural.max()))
        floor = widest if is_harmless else least[slot]
        agreed[slot] = replace(request, min_scale=np.where(floor > natural, floor, 0))
    return agreed


def _with_encodings(graph: Graph, plan: OpPlan, known: Mapping[Slot, Encoding], bias_factor: float) -> OpPlan:
    """Return the plan with its operands' `known` encodings, and with those of its biases."""
    if plan.plugin_result is not None:
        return plan
    if plan.mode is Mode.FLOAT:
        return _keep_float16(graph, plan)
    assert plan.spec
    encodings = {slot: known[slot] for slot, _, _ in plan.spec.roles(plan.op) if slot in known}
    for slot, bias, role in _biases(graph, plan):
        source, weight = (slot._replace(position=position) for position in (role.input, role.weight))
        quant_spec = plan.quant_specs.get(slot, _NO_OVERRIDE)
        factors = [known[at].qparams for at in (source, weight)]
        dtype = quant_spec.type or _bias_type(plan)
        if quant_spec.sets_qparams:
            encodings[slot] = encode_operand(
                graph.tensors[plan.op.inputs[slot.position]], quant_spec, dtype, True, quant_spec.axis
            )
        elif factors[0] and factors[1] and not factors[0].per_channel and _has_output_scales(graph, plan, weight):
            scale = factors[0].scale * factors[1].scale * np.float32(bias_factor)
            qparams = QParams(scale, np.zeros(len(scale), np.int64))
            encodings[slot] = Encoding(dtype, qparams, Encoded(bias, dtype, qparams))
    if plan.mode is Mode.DYNAMIC:
        for slot, tensor, use in weight_operands(graph, plan):
            if use.repeats_scale and use.repeats_scale(graph, plan.op) and plan.formats[slot].axis is None:
                encodings[slot] = _per_channel(encodings[slot], tensor.shape, use.channel_axis(graph, plan.op) or 0)
    dequantized = frozenset(encodings if plan.mode in (Mode.WEIGHT_ONLY, Mode.FLOAT16) else ())
    return replace(plan, encodings=encodings, dequantized=dequantized)


def _per_channel(encoding: Encoding, shape: tuple[int, ...], axis: int) -> Encoding:
    """Repeat one scale for each channel, for a kernel that reads only per-channel scales."""
    qparams = encoding.qparams
    assert qparams
    repeated = QParams(np.resize(qparams.scale, shape[axis]), np.resize(qparams.zero_point, shape[axis]), axis)
    return replace(encoding, qparams=repeated)


def _keep_float16(graph: Graph, plan: OpPlan) -> OpPlan:
    """Let an op that stays float keep the float16 constants that it came with."""
    encodings = {}
    for position, tensor in enumerate(plan.op.inputs):
        data = None if tensor == ABSENT else graph.tensors[tensor].data
        if isinstance(data, Cast) and data.source.dtype == "float16" and data.size >= _KEEP_FLOAT16_FROM:
            encodings[Slot(plan.op.id, False, position)] = Encoding("float16", data=data.source)
    return replace(plan, encodings=encodings, dequantized=frozenset(encodings)) if encodings else plan
