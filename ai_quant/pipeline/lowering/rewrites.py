"""Integer ops that give way to equivalent ones, because their own kernel is slow or wrong.

XNNPACK takes no int8 PRELU, HARD_SWISH, AVERAGE_POOL_2D or lone RELU. Their reference kernels can make
a model several times slower than float. The replacements keep the op's input and output qparams.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ai_quant.litert.model.constants import InMemory
from ai_quant.litert.model.edit import Edit, Emitter
from ai_quant.litert.model.graph import Graph, Op, Tensor
from ai_quant.litert.model.qparams import Encoded, QParams
from ai_quant.litert.model.schema import schema
from ai_quant.litert.ops import limits
from ai_quant.litert.ops.rewrites import MAX_RESCALE, can_rewrite, is_global_pool, pool_window
from ai_quant.litert.ops.roles import Slot
from ai_quant.litert.ops.table import OPS
from ai_quant.litert.targets.kernel import Kernel
from ai_quant.numerics import affine
from ai_quant.pipeline.params.plan import OpPlan, Plan
from ai_quant.recipes.settings import Settings

# Under "large", a kind of op is rewritten if a run puts this many values through ops of that kind.
LARGE_VALUES = 1 << 15
_LOWEST = -128
_HIGHEST = 127
_FUSED = "fusedActivationFunction"


class _IntegerEmitter(Emitter):
    """Emits the integer ops that stand for one lowered op."""

    def __init__(self, edit: Edit, origin: Op) -> None:
        super().__init__(edit, origin)
        self.source = edit.tensors[origin.inputs[0]]
        self.result = edit.tensors[origin.outputs[0]]

    def add(self, kind: str, inputs: list[int], qparams: QParams | None = None, options: Any = None) -> Tensor:
        """Append an op. Without qparams of its own it is the last, and writes the result."""
        output = self.edit.copy_tensor(self.result, "part", qparams=qparams) if qparams else self.result.id
        version = OPS[kind].versions[self.result.dtype] if kind in OPS else 1
        return self.emit(kind, inputs, output, options=options, version=version)

    def constant(self, values: np.ndarray, dtype: str, qparams: QParams) -> int:
        data = Encoded(InMemory(values.astype(np.float32)), dtype, qparams)
        return self.edit.add_tensor("part", dtype, values.shape, data=data, qparams=qparams)

    def depthwise(
        self, source: Tensor, weights: np.ndarray, bias: float, qparams: QParams | None, **options: int
    ) -> Tensor:
        """Append a depthwise convolution. Each channel of `weights` must hold one value, so that int8 is exact."""
        floor = limits.MIN_MULTIPLIER * _scale(qparams or self.result.qparams) / _scale(source.qparams)
        scale = np.maximum(np.abs(weights).max((0, 1, 2)) / _HIGHEST, floor).astype(np.float32)
        zeros = np.zeros(len(scale), np.int64)
        operands = [
            source.id,
            self.constant(weights, "int8", QParams(scale, zeros, 3)),
            self.constant(zeros + bias, "int32", QParams(scale * np.float32(_scale(source.qparams)), zeros)),
        ]
        settings = {"padding": schema.Padding.VALID, "strideW": 1, "strideH": 1, "depthMultiplier": 1, **options}
        return self.add("DEPTHWISE_CONV_2D", operands, qparams, schema.DepthwiseConv2DOptionsT(**settings))


def _scale(qparams: QParams | None) -> float:
    assert qparams
    return float(qparams.scale[0])


def _per_channel(tensor: Tensor, values: np.ndarray | float) -> np.ndarray:
    return np.resize(values, (1, 1, 1, tensor.shape[-1]))


def _prelu(emitter: _IntegerEmitter) -> None:
    """Write max(x, 0) + alpha * min(x, 0). A QUANTIZE with its zero point at one end is an exact clamp."""
    alpha = emitter.edit.tensors[emitter.origin.inputs[1]]
    scale = _scale(emitter.source.qparams)
    assert isinstance(alpha.data, Encoded)
    negative = emitter.add("QUANTIZE", [emitter.source.id], QParams.single(scale, _HIGHEST))
    slopes = _per_channel(negative, alpha.data.source.values())
    leaked = emitter.depthwise(negative, slopes, 0.0, emitter.result.qparams)
    positive = emitter.add("QUANTIZE", [emitter.source.id], QParams.single(scale, _LOWEST))
    emitter.add("ADD", [positive.id, leaked.id], options=schema.AddOptionsT())


def _hard_swish(emitter: _IntegerEmitter) -> None:
    """Write x * clip(x / 6 + 0.5, 0, 1), where saturation at the gate's range does the clipping."""
    unit = QParams.single(1 / 255, _LOWEST)
    gate = emitter.depthwise(emitter.source, _per_channel(emitter.source, 1 / 6), 0.5, unit)
    emitter.add("MUL", [emitter.source.id, gate.id], options=schema.MulOptionsT())


def _average_pool(emitter: _IntegerEmitter) -> None:
    """Write a global pool as a MEAN, and any other as a convolution with equal weights."""
    op = emitter.origin
    channels = emitter.source.shape[-1]
    height, width = pool_window(op)
    if is_global_pool(emitter.source, op):
        axes = emitter.edit.add_constant("part", np.array([1, 2], np.int32))
        emitter.add("MEAN", [emitter.source.id, axes], options=schema.ReducerOptionsT(keepDims=True))
    else:
        options = {name: op.option(name) for name in ("strideW", "strideH", _FUSED)}
        emitter.depthwise(
            emitter.source, np.full((1, height, width, channels), 1 / (height * width)), 0.0, None, **options
        )


def _relu(emitter: _IntegerEmitter) -> None:
    zero = emitter.constant(np.zeros(1), "int8", QParams.single(_scale(emitter.source.qparams)))
    activation = getattr(schema.ActivationFunctionType, emitter.origin.kind)
    emitter.add("ADD", [emitter.source.id, zero], options=schema.AddOptionsT(activation))


def _negate(emitter: _IntegerEmitter) -> None:
    scale, _ = affine.choose_scale(-1, 1, emitter.result.dtype, symmetric=True)
    minus_one = emitter.constant(np.array(-1.0), emitter.result.dtype, QParams.single(scale[0]))
    emitter.add("MUL", [emitter.source.id, minus_one], options=schema.MulOptionsT())


class _Rewrite(NamedTuple):
    write: Callable[[_IntegerEmitter], None]
    result: str


_FOR_SPEED = {
    "PRELU": _Rewrite(_prelu, "two clamps, a DEPTHWISE_CONV_2D and an ADD"),
    "HARD_SWISH": _Rewrite(_hard_swish, "a DEPTHWISE_CONV_2D and a MUL"),
    "AVERAGE_POOL_2D": _Rewrite(_average_pool, "a MEAN or a DEPTHWISE_CONV_2D"),
    **dict.fromkeys(("RELU", "RELU6", "RELU_N1_TO_1"), _Rewrite(_relu, "an ADD of zero with a fused activation")),
}
_FOR_CORRECTNESS = {"NEG": _Rewrite(_negate, "a MUL by -1, since its own kernel wraps around at the lowest code")}


def mark_rewrites(plan: Plan, settings: Settings) -> Plan:
    """Choose the ops to rewrite: as the `rewrites` setting says, and those that the target lacks."""
    graph = plan.graph
    target = settings.target
    mode = settings.rewrites or target.rewrites
    builtin = [op for op in plan.ops.values() if op.plugin_result is None and op.kernel in ("int8", "int16")]
    slow = [op_plan for op_plan in builtin if _is_slow(graph, op_plan)]
    values: Counter[str] = Counter()
    for op_plan in slow:
        values[op_plan.op.kind] += graph.tensors[op_plan.op.inputs[0]].size
    reasons = {op: _FOR_CORRECTNESS[op.op.kind].result for op in builtin if op.op.kind in _FOR_CORRECTNESS}
    for op_plan in slow:
        kind = op_plan.op.kind
        if not target.accepts(Kernel(kind, types=("int8",))):
            reasons[op_plan] = f"{_FOR_SPEED[kind].result}, as {target.name} has no int8 kernel for it"
        elif mode == "all" or (mode == "large" and values[kind] >= LARGE_VALUES):
            reasons[op_plan] = f"{_FOR_SPEED[kind].result}, which XNNPACK accelerates"
    ops = dict(plan.ops)
    for op_plan, why in reasons.items():
        ops[op_plan.op.id] = replace(op_plan.because(f"written as {why}"), is_rewritten=True)
    return replace(plan, ops=ops)


def _is_slow(graph: Graph, plan: OpPlan) -> bool:
    """Tell whether the op has a slow int8 kernel, and a replacement that XNNPACK takes at these scales."""
    op = plan.op
    if plan.kernel != "int8" or not can_rewrite(graph, op):
        return False
    source, result = (_scale(plan.encodings[Slot(op.id, side, 0)].qparams) for side in (False, True))
    return 1 / MAX_RESCALE < source / result < MAX_RESCALE


def rewrite(edit: Edit, op: Op) -> list[Op]:
    """Return the ops that stand for a lowered op that `mark_rewrites` chose."""
    emitter = _IntegerEmitter(edit, op)
    (_FOR_SPEED | _FOR_CORRECTNESS)[op.kind].write(emitter)
    return emitter.ops
