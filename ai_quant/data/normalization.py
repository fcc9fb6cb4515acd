"""How pixels from 0 to 255 become the values of an input, and the usual ways."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Normalization:
    """A pixel becomes `(pixel - mean) / std`. Each is one number, or one for each channel."""

    mean: Sequence[float]
    std: Sequence[float]

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        return (pixels - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)

    def fits(self, channels: int) -> bool:
        return {len(self.mean), len(self.std)} <= {1, channels}

    def bounds(self, low: float = 0, high: float = 255) -> tuple[float, float]:
        """Return the lowest and the highest value that pixels from `low` to `high` become in any channel."""
        ends = self(np.array([[low], [high]], np.float32))
        return float(ends.min()), float(ends.max())

    def __str__(self) -> str:
        return "from {:.3g} to {:.3g}".format(*self.bounds())


RAW = Normalization((0,), (1,))
UNIT = Normalization((0,), (255,))
SIGNED = Normalization((127.5,), (127.5,))
IMAGENET = Normalization((123.675, 116.28, 103.53), (58.395, 57.12, 57.375))  # torchvision's, times 255
PRESETS = {"imagenet": IMAGENET}
HOW_TO_STATE = (
    'say how training scaled them: --normalize imagenet for PyTorch\'s usual way (normalize="imagenet"), '
    "--scale 1/255 for 0 to 1, --mean 127.5 --std 127.5 for -1 to 1, or --scale 1 for 0 to 255"
)
