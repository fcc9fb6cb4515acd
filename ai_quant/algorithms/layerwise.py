"""The algorithm of `llm_wi4`: balanced columns, a search for each scale, and strongly damped GPTQ."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ai_quant.algorithms import gptq, min_max, oscar
from ai_quant.algorithms.base import Encoding, Hessian, WeightRequest
from ai_quant.algorithms.transforms import transformed

# Text of other kinds uses directions that the samples leave quiet, and synthetic text says even less of them.
DAMPING, SYNTHETIC_DAMPING = 0.6, 2.0
_POWER = 0.15  # less than OSCAR's, as GPTQ already spares the outlier channels


def encode(request: WeightRequest) -> Encoding:
    """Encode from saved statistics. Without them, return a stand-in that the layer-by-layer run replaces."""
    if request.hessian is None:
        note = "it is fitted layer by layer, with error feedback"
        return replace(min_max.encode(request), pending=request, note=note)
    return encode_together([request], request.hessian)[0]


def encode_together(requests: Sequence[WeightRequest], hessian: Hessian, damping: float = DAMPING) -> list[Encoding]:
    """Encode matrices that have one input. They share one scaling, so that one MUL serves them all."""
    damped = gptq.damped(hessian, requests[0], damping)
    energy = oscar.column_energy([request.weights for request in requests])
    scaling = oscar.balancing(oscar.importance(damped.mu2), energy, _POWER)
    factors = scaling.multiplier

    def matrix(columns: slice) -> np.ndarray:
        assert damped.matrix
        return np.asarray(damped.matrix(columns) * factors[columns] * factors[columns, None])

    balanced = Hessian(damped.mu2 * np.square(factors), matrix)
    scaled = [replace(request, weights=transformed(request.weights, scaling)) for request in requests]
    encodings = gptq.encode_together(scaled, balanced)
    return [replace(encoding, transform=scaling) for encoding in encodings]
