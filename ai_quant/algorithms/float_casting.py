"""Store weights as float16."""

from ai_quant.algorithms.base import Encoding, WeightRequest
from ai_quant.litert.model.constants import Cast

FLOAT16_MAX = 65504.0


def encode(request: WeightRequest) -> Encoding:
    return Encoding("float16", data=Cast(request.weights, "float16"))
