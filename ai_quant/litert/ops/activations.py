"""What activation functions let through, whether they are ops of their own or fused into others."""

import math

from ai_quant.litert.model.graph import Op
from ai_quant.litert.model.schema import schema

ANY = (-math.inf, math.inf)
CLAMPS = {"RELU": (0.0, math.inf), "RELU6": (0.0, 6.0), "RELU_N1_TO_1": (-1.0, 1.0), "RELU_0_TO_1": (0.0, 1.0)}
FUSIBLE_CLAMPS = ("RELU", "RELU6", "RELU_N1_TO_1")
_FUSED_CLAMPS = {getattr(schema.ActivationFunctionType, name): name for name in FUSIBLE_CLAMPS}
# Outside these inputs, the op's result changes by less than half an int8 step.
FLAT_OUTSIDE = {
    "LOGISTIC": (-6.5, 6.5),
    "TANH": (-3.25, 3.25),
    "HARD_SWISH": (-3.0, math.inf),
    "GELU": (-4.0, math.inf),
    "ELU": (-6.5, math.inf),
    **CLAMPS,
}


def fused_clamp(op: Op) -> str | None:
    """Return the kind of the clamp that is fused into the op, if it has one."""
    return _FUSED_CLAMPS.get(op.fused_activation)


def result_limits(op: Op) -> tuple[float, float]:
    """Return the range that the op clamps its results to, whatever its input."""
    return CLAMPS.get(fused_clamp(op) or op.kind, ANY)


def rectifies(op: Op) -> bool:
    """Tell whether the op turns each negative result into zero."""
    return result_limits(op)[0] == 0
