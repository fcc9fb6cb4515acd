"""Round to nearest (RTN), with the smallest scales that clip no weight: max|W| over the top integer if symmetric."""

import math

import numpy as np

from ai_quant.algorithms.base import Encoding, WeightFormat, WeightRequest
from ai_quant.errors import ModelError
from ai_quant.litert.model.constants import Constant
from ai_quant.litert.model.one_pass import OnePass, pending_qparams
from ai_quant.litert.model.qparams import Decoded, Encoded, QParams
from ai_quant.numerics import affine

ONE_PASS_FROM_ELEMENTS = 1 << 16  # smaller weights stay in the cache, so that reading them twice costs little


def encode(request: WeightRequest) -> Encoding:
    weights = request.weights
    weight_format = request.format
    if weight_format.block:
        quantized = OnePass(weights, weight_format.dtype, weight_format.block)
        return Encoding(weight_format.dtype, data=quantized, block_scales=quantized.scales)
    if _needs_only_row_peaks(request):
        quantized = OnePass(weights, weight_format.dtype)
        return Encoding(weight_format.dtype, pending_qparams(quantized), quantized)
    scale, zero_point = min_max_qparams(weights, weight_format)
    qparams = QParams(np.maximum(scale, request.min_scale, dtype=np.float32), zero_point, weight_format.axis or 0)
    return Encoding(
        weight_format.dtype,
        qparams,
        Encoded(weights, weight_format.dtype, qparams, weight_format.narrow),
        weight_format.symmetric,
    )


def min_max_qparams(weights: Constant, weight_format: WeightFormat) -> tuple[np.ndarray, np.ndarray]:
    """Return the scales and zero points that the weights alone ask for."""
    if isinstance(weights, Decoded) and _keeps_its_scales(weights, weight_format):
        # Other scales would add a second rounding to the first.
        channels = 1 if weight_format.axis is None else weights.shape[weight_format.axis]
        scale = np.maximum(np.resize(weights.qparams.scale, channels), affine.MIN_SCALE)
        return scale, np.zeros(channels, np.int64)
    lows, highs = weights.extremes(weight_format.axis)
    if not all(map(math.isfinite, weights.bounds())):
        raise ModelError(weights.if_not_finite)
    return affine.choose_scale(lows, highs, weight_format.dtype, weight_format.symmetric)


def _keeps_its_scales(weights: Decoded, weight_format: WeightFormat) -> bool:
    """Tell whether weights that were quantized before have qparams that this format can hold."""
    qparams = weights.qparams
    same_axis = not qparams.per_channel or qparams.axis == weight_format.axis
    return weights.source.dtype == weight_format.dtype and same_axis and not qparams.zero_point.any()


def _needs_only_row_peaks(request: WeightRequest) -> bool:
    """Tell whether each scale follows from its own row, so that the writer can find it while it encodes the row."""
    weights = request.weights
    weight_format = request.format
    if weights.size < ONE_PASS_FROM_ELEMENTS or isinstance(weights, Decoded) or np.any(request.min_scale):
        return False
    return weight_format.axis == 0 and weight_format.symmetric and weight_format.dtype in ("int8", "int4", "int2")
