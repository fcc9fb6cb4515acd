"""The inputs that tell a decoder where its tokens stand: positions and masks."""

import numpy as np

from ai_quant.numerics.mask_values import SYNTHETIC_MASK_VALUE


def positions(shape: tuple[int, ...], start: int, length: int) -> np.ndarray:
    """Return the position of each token if the input has room for that, or else that of the first."""
    return np.broadcast_to(start + np.arange(length) if shape[-1:] == (length,) else start, shape)


def attention_mask(shape: tuple[int, ...], kind: np.dtype, start: int, length: int) -> np.ndarray:
    """Return a causal mask if it has a row for each position, or else ones, as for a sequence without padding."""
    if len(shape) < 3 or shape[-2] != length:
        return np.ones(shape)
    is_seen = np.broadcast_to(np.arange(shape[-1]) <= start + np.arange(length)[:, None], shape)
    return np.where(is_seen, 0.0, SYNTHETIC_MASK_VALUE) if kind.kind == "f" else is_seen
