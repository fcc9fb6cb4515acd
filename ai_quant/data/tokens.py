"""The inputs that tell a decoder where its tokens stand: positions and masks."""

import numpy as np

from ai_quant.numerics.mask_values import SYNTHETIC_MASK_VALUE

_LOWEST_HALF = -45824  # what LiteRT-LM writes into a float16 mask: a score can be added to it without overflow


def positions(shape: tuple[int, ...], start: int, length: int) -> np.ndarray:
    """Return the position of each token if the input has room for that, or else that of the first."""
    return np.broadcast_to(start + np.arange(length) if shape[-1:] == (length,) else start, shape)


def attention_mask(shape: tuple[int, ...], kind: np.dtype, start: int, length: int) -> np.ndarray:
    """Return a causal mask if it has a row for each position, or else ones, as for a sequence without padding."""
    if len(shape) < 3 or shape[-2] != length:
        return np.ones(shape)
    return as_mask(np.broadcast_to(np.arange(shape[-1]) <= start + np.arange(length)[:, None], shape), kind)


def ring_mask(shape: tuple[int, ...], kind: np.dtype, start: int, ring: int, window: int) -> np.ndarray:
    """Return the mask of a sliding window over a cache that is a ring buffer of so many tokens.

    With more columns than that, the ring is read before the call's own tokens are written, and those follow it.
    """
    rows = start + np.arange(shape[-2])[:, None]
    newest = start - 1 if shape[-1] > ring else rows
    held = np.broadcast_to(held_positions(newest, ring), (len(rows), ring))
    own = np.broadcast_to(start + np.arange(shape[-1] - ring), (len(rows), shape[-1] - ring))
    columns = np.hstack([held, own])
    return as_mask(np.broadcast_to((columns >= 0) & (columns <= rows) & (columns > rows - window), shape), kind)


def held_positions(newest: int | np.ndarray, ring: int) -> np.ndarray:
    """Return the position of the token in each place of a ring buffer. It is negative where there is none yet."""
    return newest - (newest - np.arange(ring)) % ring


def as_mask(is_seen: np.ndarray, kind: np.dtype) -> np.ndarray:
    """Return the mask itself, or for a float input what is added to the scores."""
    hidden = _LOWEST_HALF if kind == np.float16 else SYNTHETIC_MASK_VALUE
    return np.where(is_seen, kind.type(0), kind.type(hidden)) if kind.kind == "f" else is_seen


def seen_in(mask: np.ndarray) -> np.ndarray:
    """Return where a mask of any type lets a token attend."""
    return mask == 0 if mask.dtype.kind == "f" else mask != 0
