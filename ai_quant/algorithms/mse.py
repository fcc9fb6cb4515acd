"""Search for the step with the least squared error: coarsely, then finely, then by least squares on its codes."""

from dataclasses import replace

import numpy as np

from ai_quant.algorithms.base import Encoding, WeightFormat, WeightRequest
from ai_quant.algorithms.groups import Best, covering_steps, encode_with, nearest_codes, storable, totals

_COARSE = 12
_WIDEST = 1.12  # of the covering step: in a small group, a wider step can fall closer to the values
_NARROWEST = 0.8  # of it, unless the group has outliers


def encode(request: WeightRequest) -> Encoding:
    return replace(encode_with(choose, request), note="a search chose the scales with the least squared error")


def choose(values: np.ndarray, mass: np.ndarray | None, form: WeightFormat) -> np.ndarray:
    low, high = form.quantized_range
    best, cover = Best(values, mass, form), storable(covering_steps(values, form), form)
    units = values / cover[:, None]
    spread = np.sqrt(totals(np.square(units), mass) / (values.shape[1] if mass is None else mass.sum(1)))
    # No usual distribution is best clipped within 1.5 to 2.5 times its root mean square, by its number of bits.
    narrowest = np.clip(min(1 + high / 2, 2.5) * spread / -low, 0.02, _NARROWEST)
    ratio = (_WIDEST / narrowest) ** (1 / (_COARSE - 1))
    best.offer(cover, np.abs(values).max(1) / high, *(cover * narrowest * ratio**k for k in range(_COARSE)))
    for part in (1 / 2, 1 / 4):
        best.offer(best.steps * ratio**part, best.steps / ratio**part)
    codes = nearest_codes(values, best.steps, form)
    fitted = totals(codes * units, mass) / np.maximum(totals(np.square(codes), mass), 1e-20)
    return best.offer(np.where(fitted > 0, fitted * cover, best.steps))
