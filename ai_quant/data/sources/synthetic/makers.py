"""What makes the values of one input, and the maker that needs no signal."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ai_quant.litert.model.constants import Shape
from ai_quant.litert.ops.inputs import Kind

Bounds = tuple[float, float]


class Turn(NamedTuple):
    """What the inputs of one sample have in common."""

    random: "np.random.Generator"
    number: int
    filled: float  # the share of a sequence that is no padding


@dataclass(frozen=True, eq=False)
class Maker:
    """The maker of one input's values."""

    kind: Kind
    shape: Shape
    make: Callable[[Turn], np.ndarray]
    guess: str | None = None  # the range, in words, if nothing stated it


def plain_maker(kind: Kind, zeros: np.ndarray, bounds: Bounds) -> Maker:
    """Return the maker of floats within `bounds`, or else of these zeros, which are valid as any index."""
    low, high = np.clip(bounds, -1e9, 1e9)
    is_float = zeros.dtype.kind == "f"
    return Maker(kind, zeros.shape, lambda turn: turn.random.uniform(low, high, zeros.shape) if is_float else zeros)
