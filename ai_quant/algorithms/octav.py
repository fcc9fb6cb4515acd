"""OCTAV: the clipping that balances rounding noise against clipping noise, by Newton's method.

Sakr et al., "Optimal Clipping and Magnitude-aware Differentiation for Improved Quantization-aware Training", 2022.
"""

from dataclasses import replace

import numpy as np

from ai_quant.algorithms.base import Encoding, WeightFormat, WeightRequest
from ai_quant.algorithms.groups import BestScales, covering_scales, encode_with, weighted_sums
from ai_quant.numerics import dtypes

_ITERATIONS = 12  # at most; the iteration ends sooner once no group's clipping moves


def encode(request: WeightRequest, importance: np.ndarray | None = None) -> Encoding:
    return replace(encode_with(choose, request, importance), note="OCTAV chose its clipping")


def choose(values: np.ndarray, mass: np.ndarray | None, weight_format: WeightFormat) -> np.ndarray:
    """Return each group's best scale, of those that OCTAV's clipping gives and those that clip nothing.

    The paper takes rounding noise to be uniform, which few values do not bear out. So the true error decides.
    """
    _, high = weight_format.quantized_range
    magnitudes = np.abs(values)
    clip = clipping(magnitudes, mass, dtypes.bits(weight_format.dtype))
    candidates = (clip / levels for levels in (high, high + 0.5, high + 1))
    return BestScales(values, mass, weight_format).offer(
        *candidates, magnitudes.max(1) / high, covering_scales(values, weight_format)
    )


def clipping(magnitudes: np.ndarray, mass: np.ndarray | None, bits: int) -> np.ndarray:
    """Return the fixed point of s = sum(|x| where |x| > s) / (4^-bits / 3 * count(0 < |x| <= s) + count(|x| > s))."""
    count = weighted_sums((magnitudes > 0).astype(np.float32), mass)
    clip = np.zeros(len(magnitudes), np.float32)
    for _ in range(_ITERATIONS):
        is_clipped = (magnitudes > clip[:, None]).astype(np.float32)
        clipped = weighted_sums(is_clipped, mass)
        share = 4.0**-bits / 3 * (count - clipped) + clipped
        total = weighted_sums(np.multiply(magnitudes, is_clipped, out=is_clipped), mass)
        previous = clip
        clip = np.divide(total, share, out=clip.copy(), where=clipped > 0)
        if np.array_equal(previous, clip):
            break
    return clip
