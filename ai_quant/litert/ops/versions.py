"""The op versions that quantized kernels and conversions need, as in LiteRT's op_version.cc."""

from collections.abc import Iterable

from ai_quant.litert.model.graph import Tensor
from ai_quant.litert.ops.roles import OpSpec

_DEQUANTIZE_VERSIONS = {"uint8": 1, "int8": 2, "int16": 3, "float16": 3, "int4": 6, "int2": 7, "uint4": 8}
_QUANTIZE_VERSIONS = {"int16": 2, "int4": 4, "uint4": 5}
_PER_CHANNEL_DEQUANTIZE = 5
_PER_CHANNEL_QUANTIZE = 3


def kernel_version(spec: OpSpec, kernel: str, operands: Iterable[tuple[str, bool]]) -> int:
    """Return the version of a kernel. Each operand comes as its type, and whether it has several scales."""
    features = [kernel]
    for dtype, has_several_scales in operands:
        if dtype in ("int4", "int2"):
            features += [f"w{dtype[-1]}", f"{kernel}_w{dtype[-1]}"]
        if has_several_scales:
            features.append(f"{kernel}_per_channel")
    return max(spec.versions.get(feature, 1) for feature in features)


def conversion_version(source: Tensor, result: Tensor) -> int:
    """Return the version of the QUANTIZE or the DEQUANTIZE between two tensors."""
    if result.qparams:
        version = _QUANTIZE_VERSIONS.get(result.dtype, 1)
        return max(version, _PER_CHANNEL_QUANTIZE) if result.qparams.per_channel else version
    version = _DEQUANTIZE_VERSIONS.get(source.dtype, 1)
    return max(version, _PER_CHANNEL_DEQUANTIZE) if source.qparams and source.qparams.per_channel else version
