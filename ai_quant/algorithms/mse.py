"""MSE clipping: the scale s with the least |W - s * round(W / s)|^2, by a coarse and a fine search, then a fit."""

from dataclasses import replace

import numpy as np

from ai_quant.algorithms.base import Encoding, WeightFormat, WeightRequest
from ai_quant.algorithms.groups import (
    BestScales,
    covering_scales,
    encode_with,
    round_to_nearest,
    storable_scales,
    weighted_sums,
)

# A wider or denser search takes longer. Its error is within 3% of an exhaustive one's on the tests' distributions.
_COARSE = 12  # scales tried at first, in a geometric series
_WIDEST = 1.12  # of the covering scale: in a small group, a wider scale can fall closer to the values
_NARROWEST = 0.8  # of it, unless the group has outliers


def encode(request: WeightRequest) -> Encoding:
    return replace(encode_with(choose, request), note="a search chose the scales with the least squared error")


def choose(values: np.ndarray, mass: np.ndarray | None, weight_format: WeightFormat) -> np.ndarray:
    """Return the scale of each group that gives the least squared error, weighted by `mass`."""
    low, high = weight_format.quantized_range
    best = BestScales(values, mass, weight_format)
    covering = storable_scales(covering_scales(values, weight_format), weight_format)
    normalized = values / covering[:, None]
    total_mass = values.shape[1] if mass is None else mass.sum(1)
    rms = np.sqrt(weighted_sums(np.square(normalized), mass) / total_mass)
    # No usual distribution is best clipped within 1.5 to 2.5 times its root mean square, by its number of bits.
    narrowest = np.clip(min(1 + high / 2, 2.5) * rms / -low, 0.02, _NARROWEST)
    ratio = (_WIDEST / narrowest) ** (1 / (_COARSE - 1))
    best.offer(covering, np.abs(values).max(1) / high)
    best.offer(*(covering * narrowest * ratio**k for k in range(_COARSE)))
    for part in (1 / 2, 1 / 4):
        best.offer(best.scales * ratio**part, best.scales / ratio**part)
    # With the quantized values fixed, the best scale has a closed form.
    quantized = round_to_nearest(values, best.scales, weight_format)
    fitted = weighted_sums(quantized * normalized, mass) / np.maximum(weighted_sums(np.square(quantized), mass), 1e-20)
    return best.offer(np.where(fitted > 0, fitted * covering, best.scales))
