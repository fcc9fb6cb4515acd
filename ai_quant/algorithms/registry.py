"""The algorithms that a recipe can name: those built in, and those that users register per op.

A new algorithm is a module with an `encode` function, and a row in `ALGORITHMS`. The row declares the statistics that
it reads, and calibration collects them.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ai_quant.algorithms import (
    dequantized_recovery,
    float_casting,
    gptq,
    hadamard,
    lattice,
    layerwise,
    min_max,
    mse,
    octav,
    oscar,
)
from ai_quant.algorithms.base import HESSIAN, MU2, Algorithm, Encoding
from ai_quant.base.enums import StrEnum
from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.ops.roles import Slot


class AlgorithmName(StrEnum):
    """The keys of the built-in algorithms, as recipes spell them."""

    NO_QUANTIZE = "no_quantize"
    MIN_MAX_UNIFORM_QUANT = "min_max_uniform_quantize"
    FLOAT_CASTING = "float_casting"
    DEQUANTIZED_WEIGHT_RECOVERY = "dequantized_weight_recovery"
    OCTAV = "OCTAV"
    MSE = "MSE"
    GPTQ = "GPTQ"
    OSCAR = "OSCAR"
    HADAMARD_ROTATION = "HADAMARD_ROTATION"
    DECOMPOSED_HADAMARD_ROTATION = "DECOMPOSED_HADAMARD_ROTATION"
    LAYERWISE_FEEDBACK = "layerwise_feedback"


@dataclass(frozen=True)
class PluginResult:
    """What a user's function decided for one op."""

    encodings: Mapping[Slot, Encoding]
    dequantized: frozenset[Slot]  # constants that the op reads through a DEQUANTIZE
    raw: Any = field(default=None, repr=False)  # what the user's function returned


@dataclass(frozen=True)
class Plugin:
    """The functions that a user registered for one algorithm key and operation."""

    # Plans one op, from the graph, the op, its config and the statistics.
    plan: Callable[[Graph, Op, Any, Any], PluginResult]
    # After each sample, updates the statistics (last) from the op's tensors by label (third).
    observe: Callable[[Graph, Op, Mapping[str, Any], dict[str, Any]], None] | None = None


_MATRICES = ("FULLY_CONNECTED", "EMBEDDING_LOOKUP")
# Operations are named as recipes name them.
_RECOVERABLE = (*_MATRICES, "CONV_2D")
_FILTERS = (*_RECOVERABLE, "DEPTHWISE_CONV_2D", "CONV_2D_TRANSPOSE")
_transforming = functools.partial(Algorithm, operations=_MATRICES, symmetric_only=True, transforms=True)

ALGORITHMS: dict[str, Algorithm] = {
    algorithm.key: algorithm
    for algorithm in (
        Algorithm(AlgorithmName.MIN_MAX_UNIFORM_QUANT, min_max.encode),
        Algorithm(AlgorithmName.FLOAT_CASTING, float_casting.encode),
        Algorithm(AlgorithmName.OCTAV, octav.encode, symmetric_only=True),
        Algorithm(AlgorithmName.MSE, mse.encode, _FILTERS, symmetric_only=True),
        Algorithm(
            AlgorithmName.DEQUANTIZED_WEIGHT_RECOVERY, dequantized_recovery.encode, _RECOVERABLE, symmetric_only=True
        ),
        Algorithm(AlgorithmName.GPTQ, gptq.encode, _MATRICES, reads=HESSIAN, parameters=gptq.PARAMETERS),
        _transforming(AlgorithmName.OSCAR, oscar.encode, reads=MU2),
        _transforming(AlgorithmName.HADAMARD_ROTATION, hadamard.encode, parameters=hadamard.PARAMETERS),
        _transforming(AlgorithmName.DECOMPOSED_HADAMARD_ROTATION, hadamard.decomposed, parameters=hadamard.PARAMETERS),
        _transforming(
            AlgorithmName.LAYERWISE_FEEDBACK,
            layerwise.encode,
            reads=HESSIAN,
            is_layerwise=True,
            parameters=layerwise.PARAMETERS,
        ),
    )
}
PLUGINS: dict[tuple[str, str], Plugin] = {}  # by algorithm key and operation
CONFIG_CHECKS: dict[str, Callable[[str, Any], None]] = {}  # by algorithm key; raise ValueError to decline


def why_declined(key: str, operation: str, symmetric: bool, params: Mapping[str, Any]) -> str | None:
    """Return why a built-in algorithm does not take an operation's weights, whatever LiteRT could run, or None."""
    algorithm = ALGORITHMS[key]
    if algorithm.operations and operation not in algorithm.operations:
        return f"{key} takes only {', '.join(algorithm.operations)}"
    if algorithm.symmetric_only and not symmetric:
        return f"{key} takes only symmetric weights"
    for name, kind in algorithm.parameters.items():
        value = params.get(name) or 0
        is_valid = type(value) in (int, float) and 0 <= value < 1e18 and kind(value) == value
        if not is_valid:
            wanted = "a whole number" if kind is int else "a number"
            return f"{name} must be {wanted} from 0 up"
        if name == "bits" and value and value not in lattice.LENGTHS:
            return f"bits must be one of {', '.join(f'{own:g}' for own in sorted(lattice.LENGTHS))}"
    return None


def algorithm_keys() -> list[str]:
    """Return every key that a recipe may name."""
    keys = [AlgorithmName.NO_QUANTIZE.value, *map(str, ALGORITHMS)]
    keys += [key for key, _ in PLUGINS]
    return list(dict.fromkeys(keys))
