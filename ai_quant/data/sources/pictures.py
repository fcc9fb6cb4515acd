"""Read one image file as the pixels that a viewer would show, at a model's size."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ai_quant.data.arrays import readable
from ai_quant.errors import DataError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 150_000_000
RESIZE_MODES = ("stretch", "crop", "pad")
# Pillow has other decoders too, and one of them starts Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def read_pixels(
    path: Path, size: tuple[int, int], channels: int, resize: str, crop: float, keeps_16_bits: bool = False
) -> tuple[np.ndarray, bool]:
    """Return an image in the shape (height, width, channels), and whether its file has 16 bits for each value.

    The pixels are bytes, unless the file has 16 bits and those are to be kept.
    """
    from PIL import Image, ImageOps, UnidentifiedImageError

    too_large = f"{path}: over the limit of {MAX_PIXELS // 10**6} megapixels; scale it down"
    with readable(str(path)), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of odd EXIF tags, and of sizes that are within our limit
        Image.init()
        try:
            with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as stored:
                if stored.width * stored.height > MAX_PIXELS:
                    raise DataError(too_large)
                has_16_bits = stored.mode.startswith("I") or any(";16" in str(tile[3]) for tile in stored.tile)
                has_16_bits &= stored.format != "BMP"  # whose 16 bits are those of a whole pixel
                upright = ImageOps.exif_transpose(stored) or stored
                image = _in_mode(upright, _MODES[channels], path)
                if keeps_16_bits and upright.mode.startswith("I"):
                    image = Image.fromarray(np.asarray(upright, np.float32))
        except Image.DecompressionBombError:
            raise DataError(too_large) from None
        except UnidentifiedImageError:
            raise DataError(f"{path}: not an image that can be read; remove it, or save it as JPEG or PNG") from None
    pixels = np.asarray(_resized(image, size, resize, crop)).reshape(*size, -1)
    if image.mode == "F":
        pixels = np.dstack([pixels, pixels, pixels, np.full_like(pixels, 0xFFFF)])[..., :channels]
    elif keeps_16_bits and has_16_bits:
        pixels = pixels * np.float32(257)  # Pillow reads only the high byte of each colour
    return pixels, has_16_bits


def _in_mode(image: "Image", mode: str, path: Path) -> "Image":
    """Convert an image to 8 bits in one of Pillow's modes. What is transparent becomes white, unless alpha is kept."""
    from PIL import Image

    if image.mode.startswith(("I", "F")):  # which Pillow would clip at 255
        deep = np.asarray(image)
        if image.mode == "F" or deep.min() < 0 or deep.max() > 0xFFFF:
            raise DataError(f"{path}: its 32-bit pixels have no fixed range; save the model's inputs as .npy")
        image = Image.fromarray(np.rint(deep / 257).astype(np.uint8))
    if image.has_transparency_data and mode != "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _resized(image: "Image", size: tuple[int, int], resize: str, crop: float) -> "Image":
    from PIL import Image

    height, width = size
    kept_width = float(image.width)
    kept_height = float(image.height)
    if resize == "crop":
        factor = min(image.width / width, image.height / height)
        kept_width = min(width * factor, kept_width)
        kept_height = min(height * factor, kept_height)
    left = (image.width - kept_width * crop) / 2
    top = (image.height - kept_height * crop) / 2
    box = (left, top, image.width - left, image.height - top)
    if resize != "pad":
        return image.resize((width, height), Image.Resampling.BILINEAR, box)
    factor = min(width / image.width, height / image.height)
    inner = max(round(image.width * factor), 1), max(round(image.height * factor), 1)
    padded = Image.new(image.mode, (width, height))
    corner = (width - inner[0]) // 2, (height - inner[1]) // 2
    padded.paste(image.resize(inner, Image.Resampling.BILINEAR, box), corner)
    return padded
