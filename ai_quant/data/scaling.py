"""How a model wants its pixels scaled: what it states, and else what is plausible."""

from collections.abc import Sequence

import numpy as np

from ai_quant.data.first_layer import first_layer, standardization
from ai_quant.data.metadata import input_metadata
from ai_quant.data.normalization import IMAGENET, RAW, SIGNED, UNIT, Normalization
from ai_quant.litert.model.graph import Graph, Tensor
from ai_quant.litert.ops.inputs import channel_axis
from ai_quant.numerics import dtypes

_PIXEL_SPREAD = 0.27  # the standard deviation of photographs, as a share of their range
LEAST_SPREAD = 0.02  # of a trained first layer's outputs, whose usual spread is near 1
_CENTRED_ENDS = (0.4, 4.0)  # how far black and white lie from 0 in standardized pictures


def stated_normalization(graph: Graph, tensor: Tensor, channels: int) -> Normalization | None:
    """Return the normalization that the metadata gives, or that the model's own first ops leave to its caller."""
    described = input_metadata(graph, tensor)
    in_metadata = Normalization(described.mean, described.std)
    if described.mean and in_metadata.fits(channels):
        return in_metadata
    scale, offset, _ = standardization(graph, tensor)
    least, most = _CENTRED_ENDS
    for normalization, white in ((RAW, 255), (UNIT, 1)):
        ends = np.stack(np.broadcast_arrays(-offset, white * scale + offset))
        if ((least < ends) & (ends < most)).all():
            return normalization
    divides_by_255 = np.allclose(255 * scale, 1, rtol=0.01) and not offset.any()
    subtracts_grey = np.allclose(scale, 1) and np.allclose(offset, -115, atol=20)  # as Caffe's models do
    return RAW if divides_by_255 or subtracts_grey else None


def plausible_normalizations(graph: Graph, tensor: Tensor, channels: int) -> Sequence[Normalization]:
    """Return the usual normalizations that the first layer does not rule out. It tells apart only a factor of 255."""
    if takes_raw_pixels(graph, tensor):
        return (RAW,)
    is_from_pytorch = channels == 3 and channel_axis(tensor.stated_shape) == -3
    return (IMAGENET, UNIT, SIGNED) if is_from_pytorch else (UNIT, SIGNED)


def takes_raw_pixels(graph: Graph, tensor: Tensor) -> bool:
    """Return whether the first layer would hardly notice pixels from 0 to 1."""
    layer = first_layer(graph, tensor)
    return layer is not None and layer.whole_gain * _PIXEL_SPREAD < LEAST_SPREAD


def quantized_range(tensor: Tensor) -> tuple[float, float] | None:
    """Return the real values that an 8-bit input can hold, if it is quantized."""
    qparams = tensor.qparams
    if not (qparams and tensor.dtype in ("int8", "uint8") and len(qparams.scale) == 1 and 0 < qparams.scale[0] < 1e30):
        return None
    limits = np.iinfo(dtypes.to_numpy(tensor.dtype))
    scale = float(qparams.scale[0])
    zero = int(qparams.zero_point[0])
    return (limits.min - zero) * scale, (limits.max - zero) * scale
