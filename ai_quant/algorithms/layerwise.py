"""The algorithm of `llm_wi4`: balanced columns, a search for each scale, and strongly damped error feedback."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ai_quant.algorithms import gptq, min_max, oscar
from ai_quant.algorithms.base import Encoding, Hessian, WeightRequest
from ai_quant.algorithms.transforms import transformed

# Text of other kinds uses directions that the samples leave quiet, and made-up text says even less of them.
DAMPING, SYNTHETIC_DAMPING = 0.6, 2.0
_POWER = 0.15  # less than OSCAR's, as feedback already spares the loud channels


def encode(request: WeightRequest) -> Encoding:
    """From saved statistics. Without them it gives a stand-in, which the layer-by-layer run replaces."""
    if request.moments is None:
        return replace(
            min_max.encode(request), pending=request, note="it is fitted layer by layer, with error feedback"
        )
    return encode_together([request], request.moments)[0]


def encode_together(requests: Sequence[WeightRequest], moments: Hessian, damping: float = DAMPING) -> list[Encoding]:
    """Encode matrices that have one input. They share one scaling, so that one MUL serves them all."""
    moments = gptq.damped(moments, requests[0], damping)
    energy = oscar.column_energy([request.weights for request in requests])
    scaling = oscar.balancing(oscar.importance(moments.mu2), energy, _POWER)
    factors = scaling.multiplier

    def hessian(columns: slice) -> np.ndarray:
        assert moments.hessian
        return np.asarray(moments.hessian(columns) * factors[columns] * factors[columns, None])

    balanced = Hessian(moments.mu2 * np.square(factors), hessian)
    encodings = gptq.encode_together([replace(r, weights=transformed(r.weights, scaling)) for r in requests], balanced)
    return [replace(encoding, transform=scaling) for encoding in encodings]
