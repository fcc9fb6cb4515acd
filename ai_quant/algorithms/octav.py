"""OCTAV: the clipping that balances rounding noise against clipping noise, by Newton's method.

Sakr et al., "Optimal Clipping and Magnitude-aware Differentiation for Improved Quantization-aware Training", 2022.
"""

from dataclasses import replace

import numpy as np

from ai_quant.algorithms.base import Encoding, WeightFormat, WeightRequest
from ai_quant.algorithms.groups import Best, covering_steps, encode_with, totals
from ai_quant.numerics import dtypes

_ITERATIONS = 12


def encode(request: WeightRequest, importance: np.ndarray | None = None) -> Encoding:
    return replace(encode_with(choose, request, importance), note="OCTAV chose its clipping")


def choose(values: np.ndarray, mass: np.ndarray | None, form: WeightFormat) -> np.ndarray:
    """The paper takes rounding noise to be uniform, which few values do not bear out. So the true error decides."""
    bits, high = dtypes.bits(form.dtype), form.quantized_range[1]
    magnitudes = np.abs(values)
    clip = clipping(magnitudes, mass, bits)
    on_grid = (clip / levels for levels in (high, high + 0.5, high + 1))
    return Best(values, mass, form).offer(*on_grid, magnitudes.max(1) / high, covering_steps(values, form))


def clipping(magnitudes: np.ndarray, mass: np.ndarray | None, bits: int) -> np.ndarray:
    """The fixed point of s = sum(|x| where |x| > s) / (4^-bits / 3 * count(0 < |x| <= s) + count(|x| > s))."""
    count = totals((magnitudes > 0).astype(np.float32), mass)
    clip = np.zeros(len(magnitudes), np.float32)
    for _ in range(_ITERATIONS):
        is_clipped = (magnitudes > clip[:, None]).astype(np.float32)
        clipped = totals(is_clipped, mass)
        share = 4.0**-bits / 3 * (count - clipped) + clipped
        total = totals(np.multiply(magnitudes, is_clipped, out=is_clipped), mass)
        previous, clip = clip, np.divide(total, share, out=clip.copy(), where=clipped > 0)
        if np.array_equal(previous, clip):
            break
    return clip
