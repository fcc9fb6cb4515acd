"""Each op's mode: what its rule asks for, unless its own operands rule that out."""

import math
from collections.abc import Mapping
from dataclasses import replace

from ai_quant.algorithms.base import WeightFormat
from ai_quant.algorithms.float_casting import FLOAT16_MAX
from ai_quant.algorithms.min_max import ONE_PASS_FROM_ELEMENTS
from ai_quant.algorithms.registry import AlgorithmName
from ai_quant.errors import ModelError
from ai_quant.litert.model.graph import Graph, Op, Tensor
from ai_quant.litert.model.qparams import Decoded
from ai_quant.litert.ops.limits import MIN_BLOCKWISE_ROWS
from ai_quant.litert.ops.roles import Act, Bias, OpSpec, Shared, Slot, Weight
from ai_quant.litert.ops.table import CONVERSIONS
from ai_quant.numerics import dtypes
from ai_quant.numerics.mask_values import UNBOUNDED
from ai_quant.pipeline.calibration.statistics import Range
from ai_quant.pipeline.params.encoders import algorithm_of
from ai_quant.pipeline.params.plan import OpPlan
from ai_quant.pipeline.params.requests import Request
from ai_quant.recipes.config import Mode, QuantGranularity
from ai_quant.recipes.quant_spec import QuantSpec
from ai_quant.recipes.rules import RuleMatch
from ai_quant.recipes.support import FUSED_WEIGHTS, kernel_bits, kernel_for

UNCALIBRATED = "no calibration sample reached it"
ALREADY_QUANTIZED = "it is already quantized"
NOT_FLOAT = "it has no float32 operand"


def decide(graph: Graph, op: Op, request: Request, ranges: Mapping[str, Range]) -> OpPlan:
    """Return an op's first plan: its mode and its weights' formats, without any scale."""
    match = request.match
    plan = OpPlan(op, request.spec, match.rule, match.mode, request.reasons, request.is_warned, request.quant_specs)
    if request.reasons and plan.mode is Mode.FLOAT:
        return plan
    if reason := _why_left_alone(graph, plan, match):
        return plan.because(reason, Mode.FLOAT)
    if plan.mode is Mode.STATIC and not op.is_boundary:
        plan = _check_static(graph, plan, ranges)
    return with_weight_formats(graph, plan)


def without_activations(plan: OpPlan, reason: str, warn: bool = False) -> OpPlan:
    """Return a static op's fallback, in which only its weights are quantized, if it has any."""
    weight = plan.spec and plan.spec.weight
    if not weight:
        return plan.because(reason, Mode.FLOAT, warn)
    is_dynamic = plan.config.weights.num_bits in weight.dynamic
    return plan.because(reason, Mode.DYNAMIC if is_dynamic else Mode.WEIGHT_ONLY, warn)


def as_weight_only(plan: OpPlan, reason: str) -> OpPlan:
    """Return a layer's fallback in which no activation is rounded, not even within its kernel."""
    assert plan.rule
    algorithm = AlgorithmName.MIN_MAX_UNIFORM_QUANT if algorithm_of(plan).transforms else plan.rule.algorithm_key
    rule = replace(plan.rule, op_config=plan.config.as_weight_only(), algorithm_key=algorithm)
    is_coarser = bool(plan.config.weights.block) or algorithm != plan.rule.algorithm_key
    return replace(plan, rule=rule).because(reason, Mode.WEIGHT_ONLY, warn=is_coarser)


def weight_operands(graph: Graph, plan: OpPlan) -> list[tuple[Slot, Tensor, Weight]]:
    """Return the operands that the op takes as weights in its mode, constant or not."""
    if plan.spec is None:
        return []
    is_static = plan.mode is Mode.STATIC
    return [
        (slot, graph.tensors[tensor], role)
        for slot, tensor, role in plan.spec.roles(plan.op)
        if isinstance(role, Weight) and not (is_static and role.if_static)
    ]


def activation_operands(graph: Graph, plan: OpPlan) -> list[tuple[Slot, Tensor, Act]]:
    """Return the float operands that a static op takes as activations, computed weights included."""
    if plan.spec is None:
        return []
    operands = []
    for slot, tensor_id, role in plan.spec.roles(plan.op):
        tensor = graph.tensors[tensor_id]
        if isinstance(role, Weight):
            role = role.if_static or (None if tensor.is_constant else role.if_computed)
        if isinstance(role, Act) and tensor.is_float:
            operands.append((slot, tensor, role))
    return operands


def _why_left_alone(graph: Graph, plan: OpPlan, match: RuleMatch) -> str | None:
    """Return the reason why the op is not quantized in any mode, if there is one."""
    op = plan.op
    tensors = [graph.tensors[i] for i in op.operands]
    weights = [tensor for _, tensor, _ in weight_operands(graph, plan)]
    if not any(tensor.is_float for tensor in tensors):
        return ALREADY_QUANTIZED if any(tensor.is_quantized for tensor in tensors) else NOT_FLOAT
    if op.kind in CONVERSIONS or any(not tensor.is_float for tensor in weights):
        return ALREADY_QUANTIZED
    if op.kind == "CUSTOM" and plan.spec is None:
        return "it is a custom op"
    if match.rule is None:
        return match.declined[0][1] if match.declined else "no rule matches it"
    if plan.mode is Mode.FLOAT:
        return match.rule.why or f"{match.rule.title} is no_quantize"
    if op.made_from is not None and plan.mode is not Mode.STATIC and not weights:
        return "it has no weights"  # though its rule is that of a layer, which it was part of
    if any(tensor.external_buffer or tensor.sparsity for tensor in tensors):
        return "its constants are sparse, or in another file"
    constants = [tensor.size for tensor in weights if tensor.data]
    if constants and max(constants) < plan.config.min_weight_elements:
        return "its weights are fewer than min_weight_elements"
    return None


def _check_static(graph: Graph, plan: OpPlan, ranges: Mapping[str, Range]) -> OpPlan:
    """Return the plan if the op can run on integers, and else its fallback with the reason."""
    op = plan.op
    spec = plan.spec
    dtype = kernel_for(plan.config.activations.storage)
    assert spec
    algorithm = algorithm_of(plan)
    if algorithm.transforms:
        return without_activations(plan, f"{algorithm.key} needs float activations", warn=True)
    if dtype not in spec.versions and not plan.config.skip_checks:
        return without_activations(plan, f"LiteRT has no {dtype} kernel for it")
    obstacle = spec.obstacle(graph, op) if spec.obstacle else None
    if obstacle:
        return without_activations(plan, obstacle)
    roles = list(spec.roles(op))
    for _, tensor_id, role in roles:
        tensor = graph.tensors[tensor_id]
        if isinstance(role, Bias) and not (tensor.dense and tensor.is_float):
            return without_activations(plan, "its bias is computed")
        if isinstance(role, Weight) and not tensor.dense and not role.if_computed:
            return plan.because("its weights are computed", Mode.FLOAT)
        if tensor.is_variable and len(graph.consumers(tensor_id)) > 1:
            return without_activations(plan, "it shares its state with another op")
    operands = activation_operands(graph, plan)
    if not operands:
        return plan.because(NOT_FLOAT, Mode.FLOAT)
    if spec.variadic and not spec.keeps_values:
        return plan  # a call, whose operands are settled link by link
    if op.kind != "CUSTOM" and not all(graph.tensors[i].is_float for _, i, role in roles if isinstance(role, Act)):
        return plan.because("its operands differ in type", Mode.FLOAT)
    has_result = any(slot.is_output for slot, _, _ in operands)
    for _, tensor, role in operands:
        # A constant that shares the result's scale may saturate: what lies beyond was never picked.
        saturates = isinstance(role, Shared) and has_result and tensor.dense is not None
        if problem := range_problem(tensor, ranges, saturates):
            return without_activations(plan, problem, warn=True)
    return plan


def range_problem(tensor: Tensor, ranges: Mapping[str, Range], saturates: bool = False) -> str | None:
    """Return the reason why no scale can be chosen for a tensor, if there is one."""
    bounds = tensor.dense.bounds() if tensor.dense else ranges.get(tensor.label)
    if bounds is None:
        return UNCALIBRATED if tensor.size else "it has an empty operand"
    if math.isnan(bounds[0]) or not (saturates or max(map(abs, bounds)) < UNBOUNDED):
        return "an operand holds NaN, infinity or a stand-in for it, which no scale can cover"
    return None


def with_weight_formats(graph: Graph, plan: OpPlan) -> OpPlan:
    """Return the plan with a format for each constant weight, or as float if its weights allow none."""
    if plan.mode is Mode.FLOAT:
        return replace(plan, formats={})
    operands = weight_operands(graph, plan)
    constant = [(slot, tensor, role) for slot, tensor, role in operands if tensor.dense]
    if plan.mode is not Mode.STATIC and len(constant) < len(operands):
        return plan.because("its weights are computed", Mode.FLOAT)
    if plan.mode is Mode.DYNAMIC and plan.op.kind == "FULLY_CONNECTED" and not graph.tensors[plan.op.inputs[0]].shape:
        plan = as_weight_only(plan, "the file states no rank for its input, so XNNPACK would refuse a dynamic op")
    formats = {}
    for slot, tensor, role in constant:
        plan, formats[slot] = _weight_format(graph, plan, tensor, role)
        quant_spec = plan.quant_specs.get(slot)
        if quant_spec and (quant_spec.type or quant_spec.sets_qparams or quant_spec.axis is not None):
            formats[slot] = _overridden(formats[slot], quant_spec, len(tensor.shape))
            mode = Mode.WEIGHT_ONLY if plan.mode is Mode.FLOAT16 else plan.mode
            plan = plan.because(f'"{tensor.label}" is overridden', mode)
    if plan.mode is Mode.FLOAT16 and any(_overflows_float16(tensor) for _, tensor, _ in constant):
        return plan.because("its weights are too large for float16", Mode.FLOAT, warn=True)
    return replace(plan, formats=formats)


def _overflows_float16(tensor: Tensor) -> bool:
    assert tensor.dense
    return FLOAT16_MAX < max(map(abs, tensor.dense.bounds())) < math.inf


def _weight_format(graph: Graph, plan: OpPlan, tensor: Tensor, role: Weight) -> tuple[OpPlan, WeightFormat]:
    """Return the nearest format to the rule's that a kernel reads, and the plan with any reasons for it."""
    config = plan.config.weights
    kernel = plan.kernel
    if plan.mode is Mode.FLOAT16:
        return plan, WeightFormat("float16")
    bits = config.num_bits
    block = config.block
    axis = None if config.granularity is QuantGranularity.TENSORWISE else role.channel_axis(graph, plan.op)
    if axis is not None and not 0 <= axis < len(tensor.shape):
        raise ModelError(f"{graph.source}: the weights of {graph.describe(plan.op)} lack an axis; get a fresh copy")
    if plan.config.skip_checks and kernel and bits not in kernel_bits(role, kernel):
        plan = plan.because(f"skip_checks gives it {bits}-bit weights, which LiteRT may compute wrongly", warn=True)
    if block and bits < min(role.blockwise, default=0) and not _why_no_blocks(tensor, role, min(role.blockwise), block):
        plan = plan.because(f"it has no {bits}-bit blockwise kernel, so it takes {min(role.blockwise)} bits", warn=True)
        bits = min(role.blockwise)
    problem = _why_no_blocks(tensor, role, bits, block) if block else None
    if problem:
        plan = plan.because(f"{problem}, so its scales are per channel", warn=True)
        block = 0
    dtype = f"int{bits}" if config.storage in FUSED_WEIGHTS else config.storage
    stored = tensor.data.source.dtype if isinstance(tensor.data, Decoded) else dtype
    came_narrower = stored in FUSED_WEIGHTS and dtypes.bits(stored) < bits
    if came_narrower and kernel and dtypes.bits(stored) in kernel_bits(role, kernel):
        plan = plan.because(f"its weights came as {stored}, and stay so")
        dtype = stored
    came_per_tensor = isinstance(tensor.data, Decoded) and not tensor.data.qparams.per_channel and stored == dtype
    if came_per_tensor and plan.op.kind == "FULLY_CONNECTED" and axis is not None and not block and config.symmetric:
        plan = plan.because("its weights came with one scale, and more would only take room")
        axis = None
    if kernel and role.whole_byte_rows and math.prod(tensor.shape[1:]) * dtypes.bits(dtype) % 8:
        plan = plan.because(f"its rows do not fill whole bytes at {bits} bits, so it takes 8", warn=True)
        dtype = "int8"
    if plan.mode is Mode.STATIC and axis is not None and not role.static_per_channel:
        plan = plan.because("its integer kernel takes only one scale per tensor")
        axis = None
    return plan, WeightFormat(dtype, axis, config.symmetric, block)


def _overridden(base: WeightFormat, quant_spec: QuantSpec, rank: int) -> WeightFormat:
    """Return the rule's format with what an override says in its place."""
    dtype = quant_spec.type or ("int8" if base.dtype == "float16" else base.dtype)
    axis = base.axis
    if quant_spec.axis is not None:
        axis = quant_spec.axis % rank
    elif quant_spec.has_numbers:
        axis = None
    keeps_blocks = not quant_spec.sets_qparams and quant_spec.axis is None and dtype == base.dtype
    block = quant_spec.block_size or (base.block if keeps_blocks else 0)
    symmetric = base.symmetric if quant_spec.symmetric is None else quant_spec.symmetric
    return WeightFormat(dtype, axis, symmetric, block)


def _why_no_blocks(tensor: Tensor, role: Weight, bits: int, block: int) -> str | None:
    if role.blockwise and (len(tensor.shape) != 2 or tensor.shape[1] % block):
        return f"blocks of {block} do not divide its rows"
    if bits not in role.blockwise:
        return f"it has no {bits}-bit blockwise kernel"
    return f"blockwise weights need {MIN_BLOCKWISE_ROWS} rows" if tensor.shape[0] < MIN_BLOCKWISE_ROWS else None


def refuse_bad_weights(graph: Graph, op: Op, spec: OpSpec | None, match: RuleMatch) -> None:
    """Raise if a weight or a bias is NaN or infinite, as after training that diverged."""
    if spec is None or spec.weight is None:
        return
    is_min_max = match.rule is not None and match.rule.algorithm_key == AlgorithmName.MIN_MAX_UNIFORM_QUANT
    is_streamed = is_min_max and match.mode in (Mode.DYNAMIC, Mode.WEIGHT_ONLY)
    for _, tensor_id, role in spec.roles(op):
        data = graph.constant(tensor_id)
        if data and data.dtype == "float32" and isinstance(role, Weight | Bias):
            label = graph.tensors[tensor_id].label
            message = f'{graph.source}: the weights "{label}" hold NaN or infinity; export a sound checkpoint'
            data.if_not_finite = message
            if is_streamed and isinstance(role, Weight) and data.size >= ONE_PASS_FROM_ELEMENTS:
                continue  # min-max refuses them itself, in the one pass that it makes
            axis = role.channel_axis(graph, op) if isinstance(role, Weight) else None
            # Per channel, so that choosing the scales later needs no second pass over the weights.
            data.extremes(axis if axis is not None and 0 <= axis < len(data.shape) else None)
            if not all(map(math.isfinite, data.bounds())):
                raise ModelError(message)
