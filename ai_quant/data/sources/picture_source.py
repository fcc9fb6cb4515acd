"""The options that every source of pictures has."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from ai_quant.data.normalization import PRESETS, Normalization
from ai_quant.data.sources.base import DataSource
from ai_quant.errors import DataError, suggest

PerChannel = float | Sequence[float]


@dataclass(frozen=True)
class PictureSource(DataSource):
    """A source of pictures, with the options that say how a pixel from 0 to 255 becomes `(pixel - mean) * scale`."""

    _: KW_ONLY
    size: int | Sequence[int] | None = None
    mean: PerChannel | None = None
    scale: PerChannel | None = None
    std: PerChannel | None = None
    normalize: str | None = None

    def __post_init__(self) -> None:
        if self.scale is not None and self.std is not None:
            raise DataError(f"{self.path}: scale and std both set the factor, as scale is 1 / std; give one of them")
        mean, scale, std = (self.numbers(name) for name in ("mean", "scale", "std"))
        if self.normalize is not None:
            if str(self.normalize).lower() not in PRESETS:
                fix = suggest(self.normalize, PRESETS)
                raise DataError(f'{self.path}, normalize: "{self.normalize}" is unknown; {fix}')
            if any(numbers is not None for numbers in (mean, scale, std)):
                raise DataError(f"{self.path}: normalize sets the mean and the std; give it, or give those")
        if any(factor is not None and not factor.all() for factor in (scale, std)):
            raise DataError(f"{self.path}: a scale or std of 0 would erase the image; give another number")
        if mean is not None and std is not None and 0 < mean.min() <= mean.max() < 1 and std.max() < 1:
            raise DataError(f"{self.path}: that mean and std suit pixels from 0 to 1, not to 255; multiply both by 255")
        size = self.numbers("size")
        if size is not None and (len(size) > 2 or size.min() < 1 or (size % 1).any()):
            raise DataError(f"{self.path}, size: {self.size} is not valid; give a height and a width in pixels")

    @property
    def given_size(self) -> tuple[int, int] | None:
        """The height and the width that the options give."""
        numbers = self.numbers("size")
        return None if numbers is None else (int(numbers[0]), int(numbers[-1]))

    def given_normalization(self, channels: int) -> Normalization | None:
        """Return the normalization that the options give for pictures with so many channels, if they give one."""
        mean, scale, std = (self.numbers(name) for name in ("mean", "scale", "std"))
        if scale is not None:
            std = 1 / scale
        if self.normalize is not None:
            given = PRESETS[self.normalize.lower()]
        elif mean is None and std is None:
            return None
        else:
            given = Normalization((0,) if mean is None else mean.tolist(), (1,) if std is None else std.tolist())
        if not given.fits(channels):
            raise DataError(f"{self.path}: the model has {channels} channels; give that many means and scales, or one")
        return given

    def numbers(self, name: str) -> np.ndarray | None:
        """Return an option as an array of one or more finite numbers, or None if it is not given."""
        value = getattr(self, name)
        if value is None:
            return None
        try:
            numbers = np.atleast_1d(np.asarray(value, float))
        except (TypeError, ValueError, OverflowError):
            numbers = np.array([np.nan])
        if numbers.ndim > 1 or not numbers.size or not (np.abs(numbers) < 1e30).all():
            raise DataError(f"{self.path}, {name}: {value} is not valid; give a number, or a list of numbers")
        return numbers
