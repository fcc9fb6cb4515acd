"""Bounds of LiteRT's integer kernels, which rows of the op table refer to.

Past these bounds a kernel aborts the process, fails to allocate, or computes wrongly without a word.
"""

import math
from collections.abc import Sequence

from ai_quant.litert.model.graph import ABSENT, Graph, Op
from ai_quant.litert.ops.activations import result_limits

# XNNPACK wants a requantization multiplier in [2^-32, 256), and the int16 kernels one under 128.
MAX_MULTIPLIER = 127.0
MIN_MULTIPLIER = 2.0**-30
MIN_DELEGATED_ADDEND = 2.0**-10  # of the scale of an int8 sum; XNNPACK leaves one with a finer operand to LiteRT
# Half of the accumulator's range, which has 48 bits in the int16 kernels.
MAX_QUANTIZED_BIAS = {"int32": 2.0**30, "int64": 2.0**46}
# comparisons.cc rescales quantized values by 256 * scale, which must neither merge them nor overflow.
COMPARISON_SCALES = (1 / 256, 1.0)
MIN_BLOCKWISE_ROWS = 4  # fully_connected.cc refuses fewer output channels

# The positions of an LSTM's optional inputs.
_LSTM_PEEPHOLE = 10
_LSTM_PROJECTION = 16
_LSTM_LAYER_NORM = 21
# Values of the schema's ActivationFunctionType.
_RELU = 1
_TANH = 4


def rescale(scales: Sequence[float], dtype: str) -> float:
    """Return the smallest output scale of a kernel that requantizes one input."""
    return max(scales) / MAX_MULTIPLIER


def addition(scales: Sequence[float], dtype: str) -> float:
    """Return the smallest output scale of ADD and SUB."""
    # add.cc aborts from a ratio of 2^14 at int16. At int8, XNNPACK's bound comes first.
    return max(scales) / (2**13 if dtype == "int16" else MAX_MULTIPLIER)


def product(scales: Sequence[float], dtype: str) -> float:
    """Return the smallest output scale of a kernel that multiplies its inputs."""
    return math.prod(scales) / MAX_MULTIPLIER


def squared_difference(scales: Sequence[float], dtype: str) -> float:
    """Return the smallest output scale of SQUARED_DIFFERENCE."""
    # The kernel's multiplier, (2 * scale)^2 / (2^14 * output scale), must be under 1.
    return max(scales) ** 2 / 2**11


def clamp(op: Op) -> float:
    """Return the smallest output scale at which the limits of the op's activation fit an int32."""
    return max((abs(end) for end in result_limits(op) if math.isfinite(end)), default=0) / 2**30


def lstm_obstacle(graph: Graph, op: Op) -> str | None:
    """Return the reason why this LSTM has no static kernel, if there is one."""
    if any(op.input(i) != ABSENT for i in (_LSTM_PEEPHOLE, _LSTM_PROJECTION, _LSTM_LAYER_NORM)):
        return "its peephole, projection or layer norm needs ranges from inside the op"
    if op.fused_activation != _TANH or op.option("diagonalRecurrentTensors"):
        return "the integer kernel has only tanh and full recurrent weights"
    return "the integer kernel has no basic form" if op.option("kernelType") else None


def svdf_obstacle(graph: Graph, op: Op) -> str | None:
    """Return the reason why this SVDF has no static kernel, if there is one."""
    return None if op.fused_activation == _RELU else "the integer kernel has only RELU"
