"""Read a folder of images, prepared as the model's input wants them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ai_quant.data import coercion, scaling
from ai_quant.data.arrays import Column
from ai_quant.data.labels import LABEL
from ai_quant.data.metadata import input_metadata
from ai_quant.data.normalization import HOW_TO_STATE, RAW
from ai_quant.data.sources import folders
from ai_quant.data.sources.base import ClassesLike, Part, Wanted
from ai_quant.data.sources.picture_source import PictureSource
from ai_quant.data.sources.pictures import MAX_PIXELS, RESIZE_MODES, read_pixels
from ai_quant.errors import DataError, suggest
from ai_quant.litert.model.graph import Tensor

Normalizer = Callable[[np.ndarray], np.ndarray]

CHANNEL_ORDERS = ("rgb", "bgr")
_CHANNEL_COUNTS = (1, 3, 4)
_MOST_FOR_8_BITS = 512  # a larger mean or std is meant for the pixels of a 16-bit image, as they are stored
_MOST_OF_12_BITS = 16  # after the division by 257
_REDUCED = "16-bit images are divided by 257, which leaves some nearly black; for 12 bits, pass --scale 1/4095"
_TOO_DARK = "the mean or the scale suits 16-bit pixels, but some images have 8 bits; check them and the options"


@dataclass(frozen=True)
class ImageFolder(PictureSource):
    """Images, with class subfolders as labels. A pixel from 0 to 255 becomes `(pixel - mean) * scale`.

    `std` stands for a scale of `1 / std`. Each is one number, or one for each of the model's channels.
    `normalize="imagenet"` stands for torchvision's. Without any of them the model decides, and if it states nothing,
    the images set no range. `resize` is "stretch", "crop" or "pad", and `crop` is the central fraction of each side
    that is kept. `size` is the height and width for a model that takes any.
    """

    _: KW_ONLY
    resize: str | None = None
    crop: float | None = None
    channels: str = "rgb"
    classes: ClassesLike | None = None

    def __post_init__(self) -> None:
        for name, choices in (("resize", RESIZE_MODES), ("channels", CHANNEL_ORDERS)):
            value = getattr(self, name)
            if value is not None and str(value).lower() not in choices:
                raise DataError(f'{self.path}, {name}: "{value}" is unknown; {suggest(value, choices)}')
        if self.crop is not None and not (isinstance(self.crop, int | float) and 0 < self.crop <= 1):
            raise DataError(f"{self.path}, crop: {self.crop} is no fraction; give a number up to 1, such as 0.875")
        super().__post_init__()

    def open(self, wanted: Wanted) -> Callable[[], Iterable[Part]]:
        root = Path(self.path)
        files = folders.sample_files(root, folders.IMAGE_SUFFIXES, wanted)
        layout = folders.lay_out(root, files, wanted, self.classes)
        values: dict[Any, Any] = {}
        for name, tensor in folders.tensors_of(layout, root, wanted).items():
            values[name] = self._column(layout.files[name], tensor, wanted)
        if layout.labels is not None and not wanted.notes.guess:  # a wrong scaling would lower the accuracy
            values[LABEL] = layout.labels
        return lambda: [Part(str(root), values)]

    def _column(self, files: Sequence[Path], tensor: Tensor, wanted: Wanted) -> Column:
        size, channels, is_planar, shape = self._geometry(tensor, wanted)
        normalizers = self._normalizers(tensor, channels, wanted)
        usual_resize = "stretch" if self.crop is None else "crop"
        resize = (self.resize or usual_resize).lower()
        order = [2, 1, 0, 3][:channels] if channels > 1 and str(self.channels).lower() == "bgr" else slice(None)
        given = self.given_normalization(channels)
        wants_16_bits = given is not None and max(map(abs, (*given.mean, *given.std))) > _MOST_FOR_8_BITS
        are_dark: set[bool] = set()

        def rows() -> Iterator[np.ndarray]:
            for number, file in enumerate(files):
                pixels, has_16_bits = read_pixels(file, size, channels, resize, self.crop or 1, wants_16_bits)
                if wants_16_bits and not has_16_bits:
                    wanted.notes.doubts[_TOO_DARK] = True
                is_dark = has_16_bits and not wants_16_bits and pixels.max() <= _MOST_OF_12_BITS
                are_dark.add(bool(is_dark))
                if True in are_dark:  # among bright images, a dark one may just be dark
                    wanted.notes.doubts[_REDUCED] = False not in are_dark
                values = normalizers[_turn(number, len(normalizers))](pixels[..., order])
                yield (np.moveaxis(values, -1, 0) if is_planar else values).reshape(shape)

        return Column((len(files), *shape), np.dtype("float32"), rows)

    def _geometry(self, tensor: Tensor, wanted: Wanted) -> tuple[tuple[int, int], int, bool, tuple[int, ...]]:
        """Return the height and width, the number of channels, whether they come first, and the shape of a sample."""
        accepted = tensor.stated_shape
        given = self.given_size
        if len(accepted) == 2 and given and accepted[1] in (given[0] * given[1] * n for n in _CHANNEL_COUNTS):
            return given, accepted[1] // math.prod(given), False, accepted[1:]
        axes = accepted[1:] if len(accepted) == 4 else accepted
        if len(accepted) == 3 and accepted[-1] not in _CHANNEL_COUNTS and accepted[0] != 3:
            axes = (*accepted[1:], 1)  # a batch of grey images
        if len(axes) != 3 or {axes[0], axes[2]}.isdisjoint(_CHANNEL_COUNTS):
            fix = "for flattened images pass --size (size=), or else give arrays"
            raise DataError(f'{self.path}: the input "{tensor.label}" takes {list(accepted)}, which is no image; {fix}')
        is_planar = axes[2] not in _CHANNEL_COUNTS
        height, width, channels = (*axes[1:], axes[0]) if is_planar else axes
        if given and not coercion.matches(given, (height, width)):
            raise DataError(f"{self.path}: the model takes images of {height} x {width}; leave the size out")
        if -1 in (height, width):
            size = given or input_metadata(wanted.graph, tensor).size
            if not size:
                raise DataError(f"{self.path}: the model takes images of any size; choose one with --size (size=)")
            height, width = size
        if not 0 < height * width <= MAX_PIXELS:
            raise DataError(f"{self.path}: images of {height} x {width} are out of range; choose another size")
        shape = (channels, height, width) if is_planar else (height, width, channels)
        has_channel_axis = accepted[-1] == axes[-1]
        return (height, width), channels, is_planar, shape if has_channel_axis else shape[:2]

    def _normalizers(self, tensor: Tensor, channels: int, wanted: Wanted) -> Sequence[Normalizer]:
        """Return the function from pixels to the input's values that is stated, or else each plausible one."""
        given = self.given_normalization(channels)
        if given:
            return [given]
        stated = scaling.stated_normalization(wanted.graph, tensor, channels)
        if stated and _is_real(tensor):
            return [stated]
        if "int" in tensor.dtype:
            return [lambda pixels: pixels.astype(np.int16) - (128 if tensor.dtype == "int8" else 0)]
        plausible = scaling.plausible_normalizations(wanted.graph, tensor, channels)
        problem = "the model does not say how it wants pixels"
        hint = " (its weights suggest 0 to 255)" if plausible == (RAW,) else ""
        wanted.notes.guess = f"{problem}{hint}, and no range or score may come from a guess; {HOW_TO_STATE}"
        wanted.notes.scalings = [replace(self, mean=own.mean, std=own.std) for own in plausible]
        wanted.warn(
            f"{problem}, so they are tried {', '.join(map(str, plausible))}, and serve only to judge weights; "
            f"for int8 activations or an accuracy, {HOW_TO_STATE}"
        )
        return plausible


def _turn(number: int, count: int) -> int:
    """Return which of `count` scalings a picture gets. Each comes as often, even among every second picture."""
    return sum(map(int, np.base_repr(number, count))) % count if count > 1 else 0


def _is_real(tensor: Tensor) -> bool:
    return tensor.is_quantized or "float" in tensor.dtype
