"""QuaRot for one layer: W @ x  ->  (W @ H) @ (H.T @ x), with a Hadamard matrix H. OCTAV then clips the weights.

The rotation spreads each outlier over many weights.
Ashkboos et al., "QuaRot: Outlier-Free 4-Bit Inference in Rotated LLMs", 2024.
"""

from dataclasses import replace

import numpy as np

from ai_quant.algorithms import octav
from ai_quant.algorithms.base import Encoding, WeightRequest
from ai_quant.algorithms.transforms import Rotation, transformed

PARAMETERS = {"max_hadamard_size": int}
_MEAN_ENERGY = 0.1  # of an input, over its variance: between that after a norm and that after a RELU


def encode(request: WeightRequest, is_decomposed: bool = False) -> Encoding:
    columns = request.weights.shape[-1] if len(request.weights.shape) > 1 else 1
    limit = int(request.params.get("max_hadamard_size") or columns)
    largest_divisor = columns & -columns  # among the powers of two
    largest_allowed = 1 << (limit.bit_length() - 1)
    size = min(largest_divisor, largest_allowed)
    if size == 1:
        note = "no Hadamard matrix fits its rows, so OCTAV alone chose its clipping"
        return replace(octav.encode(request), note=note, is_warned=True)
    rotation = Rotation(size, is_decomposed)
    # The rotation gathers the input's mean in the first column of each run, so clipping that one shifts every output.
    importance = np.where(np.arange(columns) % size, 1, 1 + _MEAN_ENERGY * size).astype(np.float32)
    rotated = replace(request, weights=transformed(request.weights, rotation))
    encoding = octav.encode(rotated, importance if len(request.weights.shape) == 2 else None)
    note = f"its weights are rotated in runs of {size}, and clipped by OCTAV"
    return replace(encoding, transform=rotation, note=note)


def decomposed(request: WeightRequest) -> Encoding:
    """Encode with a rotation that builtin ops undo, in the place of LiteRT's custom op."""
    return encode(request, is_decomposed=True)
