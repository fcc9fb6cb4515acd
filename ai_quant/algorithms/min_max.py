"""Round to nearest, on the smallest grid that holds every weight."""

import math

import numpy as np

from ai_quant.algorithms.base import Encoding, WeightFormat, WeightRequest
from ai_quant.errors import ModelError
from ai_quant.model.constants import Constant
from ai_quant.model.one_pass import OnePass, pending_qparams
from ai_quant.model.qparams import Decoded, Encoded, QParams
from ai_quant.numerics import affine

ONE_PASS_FROM_ELEMENTS = 1 << 16


def encode(request: WeightRequest) -> Encoding:
    weights, form = request.weights, request.format
    if form.block:
        codes = OnePass(weights, form.dtype, form.block)
        return Encoding(form.dtype, data=codes, block_scales=codes.scales)
    if _needs_only_row_peaks(request):
        codes = OnePass(weights, form.dtype)
        return Encoding(form.dtype, pending_qparams(codes), codes)
    scale, zero_point = min_max_qparams(weights, form)
    qparams = QParams(np.maximum(scale, request.min_scale, dtype=np.float32), zero_point, form.axis or 0)
    return Encoding(form.dtype, qparams, Encoded(weights, form.dtype, qparams, form.narrow), form.symmetric)


def min_max_qparams(weights: Constant, form: WeightFormat) -> tuple[np.ndarray, np.ndarray]:
    """The scales and zero points that the weights alone ask for."""
    if isinstance(weights, Decoded) and _fits(weights, form):
        # A second grid would add its rounding to that of the first.
        channels = 1 if form.axis is None else weights.shape[form.axis]
        return np.maximum(np.resize(weights.qparams.scale, channels), affine.MIN_SCALE), np.zeros(channels, np.int64)
    lows, highs = weights.extremes(form.axis)
    if not all(map(math.isfinite, weights.bounds())):
        raise ModelError(weights.if_not_finite)
    return affine.choose_scale(lows, highs, form.dtype, form.symmetric)


def _fits(weights: Decoded, form: WeightFormat) -> bool:
    qparams = weights.qparams
    same_axis = not qparams.per_channel or qparams.axis == form.axis
    return weights.source.dtype == form.dtype and same_axis and not qparams.zero_point.any()


def _needs_only_row_peaks(request: WeightRequest) -> bool:
    weights, form = request.weights, request.format
    if weights.size < ONE_PASS_FROM_ELEMENTS or isinstance(weights, Decoded) or np.any(request.min_scale):
        return False
    return form.axis == 0 and form.symmetric and form.dtype in ("int8", "int4", "int2")
