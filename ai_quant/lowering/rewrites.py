"""Integer ops that give way to equivalent ones, because their own kernel is slow or wrong.

XNNPACK takes no int8 PRELU, HARD_SWISH, AVERAGE_POOL_2D or lone RELU. Their reference kernels can make
a model several times slower than float. The replacements keep the op's input and output grids.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ai_quant.model.constants import InMemory
from ai_quant.model.edit import Edit
from ai_quant.model.graph import Graph, Op, Tensor
from ai_quant.model.qparams import Encoded, QParams
from ai_quant.model.schema import schema
from ai_quant.numerics import affine
from ai_quant.ops import limits
from ai_quant.ops.rewrites import MAX_RESCALE, can_rewrite, is_global_pool, pool_window
from ai_quant.ops.roles import Slot
from ai_quant.ops.table import OPS
from ai_quant.params.plan import OpPlan, Plan
from ai_quant.recipes.settings import Settings

# Under "large", a kind of op is rewritten if a run puts this many values through ops of that kind.
LARGE_VALUES = 1 << 15
_LOWEST, _HIGHEST = -128, 127
_FUSED = "fusedActivationFunction"


class _Writer:
    """Collects the ops that stand for one."""

    def __init__(self, edit: Edit, op: Op) -> None:
        self.edit, self.op = edit, op
        self.source, self.result = edit.tensors[op.inputs[0]], edit.tensors[op.outputs[0]]
        self.ops: list[Op] = []

    def add(self, kind: str, inputs: list[int], qparams: QParams | None = None, options: Any = None) -> Tensor:
        """Append an op. Without a grid of its own it is the last, and writes the result."""
        output = self.edit.copy_tensor(self.result, "part", qparams=qparams) if qparams else self.result.id
        version = OPS[kind].versions[self.result.dtype] if kind in OPS else 1
        self.ops.append(self.edit.new_op(kind, inputs, [output], options=options, version=version))
        return self.edit.tensors[output]

    def constant(self, values: np.ndarray, dtype: str, qparams: QParams) -> int:
        data = Encoded(InMemory(values.astype(np.float32)), dtype, qparams)
        return self.edit.add_tensor("part", dtype, values.shape, data=data, qparams=qparams)

    def depthwise(
        self, source: Tensor, weights: np.ndarray, bias: float, qparams: QParams | None, **options: int
    ) -> Tensor:
        """Each channel of `weights` must hold one value, which int8 then stores exactly."""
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


def _prelu(writer: _Writer) -> None:
    """max(x, 0) + alpha * min(x, 0). A QUANTIZE with its zero point at one end is an exact clamp."""
    alpha, step = writer.edit.tensors[writer.op.inputs[1]], _scale(writer.source.qparams)
    assert isinstance(alpha.data, Encoded)
    negative = writer.add("QUANTIZE", [writer.source.id], QParams.single(step, _HIGHEST))
    slopes = _per_channel(negative, alpha.data.source.values())
    leaked = writer.depthwise(negative, slopes, 0.0, writer.result.qparams)
    positive = writer.add("QUANTIZE", [writer.source.id], QParams.single(step, _LOWEST))
    writer.add("ADD", [positive.id, leaked.id], options=schema.AddOptionsT())


def _hard_swish(writer: _Writer) -> None:
    """x * clip(x / 6 + 0.5, 0, 1), where the gate's grid does the clipping."""
    unit = QParams.single(1 / 255, _LOWEST)
    gate = writer.depthwise(writer.source, _per_channel(writer.source, 1 / 6), 0.5, unit)
    writer.add("MUL", [writer.source.id, gate.id], options=schema.MulOptionsT())


def _average_pool(writer: _Writer) -> None:
    op, channels = writer.op, writer.source.shape[-1]
    height, width = pool_window(op)
    if is_global_pool(writer.source, op):
        axes = writer.edit.add_constant("part", np.array([1, 2], np.int32))
        writer.add("MEAN", [writer.source.id, axes], options=schema.ReducerOptionsT(keepDims=True))
    else:
        options = {name: op.option(name) for name in ("strideW", "strideH", _FUSED)}
        writer.depthwise(
            writer.source, np.full((1, height, width, channels), 1 / (height * width)), 0.0, None, **options
        )


def _relu(writer: _Writer) -> None:
    zero = writer.constant(np.zeros(1), "int8", QParams.single(_scale(writer.source.qparams)))
    activation = getattr(schema.ActivationFunctionType, writer.op.kind)
    writer.add("ADD", [writer.source.id, zero], options=schema.AddOptionsT(activation))


def _negate(writer: _Writer) -> None:
    scale, _ = affine.choose_scale(-1, 1, writer.result.dtype, symmetric=True)
    minus_one = writer.constant(np.array(-1.0), writer.result.dtype, QParams.single(scale[0]))
    writer.add("MUL", [writer.source.id, minus_one], options=schema.MulOptionsT())


class _Rewrite(NamedTuple):
    write: Callable[[_Writer], None]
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
    graph, target = plan.graph, settings.target
    mode = settings.rewrites or target.rewrites
    builtin = [op for op in plan.ops.values() if op.plugin_result is None and op.kernel in ("int8", "int16")]
    slow = [op for op in builtin if _is_slow(graph, op)]
    values: Counter[str] = Counter()
    for op in slow:
        values[op.op.kind] += graph.tensors[op.op.inputs[0]].size
    reasons = {op: _FOR_CORRECTNESS[op.op.kind].result for op in builtin if op.op.kind in _FOR_CORRECTNESS}
    for op in slow:
        if (allowed := target.limits(op.op.kind)) is None or "int8" not in allowed.types:
            reasons[op] = f"{_FOR_SPEED[op.op.kind].result}, as {target.name} has no int8 kernel for it"
        elif mode == "all" or (mode == "large" and values[op.op.kind] >= LARGE_VALUES):
            reasons[op] = f"{_FOR_SPEED[op.op.kind].result}, which XNNPACK accelerates"
    marked = {op.op.id: replace(op.because(f"written as {why}"), is_rewritten=True) for op, why in reasons.items()}
    return replace(plan, ops={**plan.ops, **marked})


def _is_slow(graph: Graph, plan: OpPlan) -> bool:
    op = plan.op
    if plan.kernel != "int8" or not can_rewrite(graph, op):
        return False
    source, result = (_scale(plan.encodings[Slot(op.id, side, 0)].qparams) for side in (False, True))
    return 1 / MAX_RESCALE < source / result < MAX_RESCALE


def rewrite(edit: Edit, op: Op) -> list[Op]:
    """The ops that stand for a lowered op that `mark_rewrites` chose."""
    writer = _Writer(edit, op)
    (_FOR_SPEED | _FOR_CORRECTNESS)[op.kind].write(writer)
    return writer.ops
