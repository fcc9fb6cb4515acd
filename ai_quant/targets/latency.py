"""How long an op takes in LiteRT with XNNPACK on one thread, estimated from its shapes and types.

An op's time is the sum of a few counts, each at a rate for its kind and kernel. `benchmarks/latency.py` fits the rates.
"""

import contextlib
import functools
import json
import math
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path

from ai_quant.model.graph import ABSENT, Graph, Op, Tensor
from ai_quant.numerics import dtypes
from ai_quant.ops.table import OPS
from ai_quant.recipes.settings import CPUS, Settings

AVX2, DOT_PRODUCT = CPUS
CALL_SECONDS = 5e-6  # what a call costs beside its ops, which hides the differences among the smallest models
RATES_FILE, RATES_VERSION = Path(__file__).parent / "costs" / "rates.json", 1
LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL")
FLOAT, DYNAMIC, NARROW = "float32", "dynamic", "/narrow"
# A CPU with dot products was not timed op by op. These factors, on a layer's time for its values and for its products,
# match the ratios to float of whole models on one. The last is for layers that XNNPACK leaves to LiteRT's own kernels.
_STATIC_SHARES, _DYNAMIC_SHARES, _DEPTHWISE_SHARES, _UNACCELERATED_SHARES = (
    (0.6, 0.27),
    (1, 0.27),
    (0.8, 0.8),
    (1.5, 1.5),
)
_PRODUCTS_FROM = 5  # among the counts of an op
_LIKE = {"SUB": "ADD", "MINIMUM": "MAXIMUM", "RELU6": "RELU", "RELU_N1_TO_1": "RELU", "PADV2": "PAD", "SUM": "MEAN"}
_DOT_PRODUCT_FLAGS = {"avx512_vnni", "avx_vnni", "asimddp"}


def op_seconds(graph: Graph, op: Op, cpu: str = AVX2, kernel: str | None = None) -> float:
    """With `kernel`, as if the op ran on that one."""
    if op.kind in ("DEQUANTIZE", "DENSIFY") and _stored(graph, op.inputs[0]).is_constant:
        return 0.0  # it runs once
    kernel = kernel or kernel_of(graph, op)
    times = [rate * count for rate, count in zip(_rates(op, kernel), counts_of(graph, op), strict=False)]
    of_values, of_products = _shares_with_dot_products(op.kind, kernel) if cpu == DOT_PRODUCT else (1, 1)
    return 1e-9 * (times[0] + of_values * sum(times[1:_PRODUCTS_FROM]) + of_products * sum(times[_PRODUCTS_FROM:]))


def model_seconds(graph: Graph, cpu: str = AVX2) -> float:
    """One run of each subgraph."""
    return sum(op_seconds(graph, op, cpu) for op in graph.ops())


def conversion_seconds(values: int) -> float:
    """Between float32 and int8, which takes about as long either way."""
    fixed, written, read, _ = _table()["DEQUANTIZE"]["int8"]
    return 1e-9 * (fixed + values * (written + read))


def cpu_of(settings: Settings) -> str:
    return settings.cpu or host_cpu()


def runs_on_xnnpack(settings: Settings) -> bool:
    """Whether these estimates hold for the runtime that a model is made for."""
    return settings.format == "fused" and settings.target.rewrites != "off" and not settings.target.integer_only


def kernel_of(graph: Graph, op: Op) -> str:
    """The type that the op computes in, with a suffix for weights of under 8 bits."""
    types = {t.dtype for i in op.operands if (t := graph.tensors[i]).is_quantized and not t.is_constant}
    kernel = "int16" if "int16" in types else "int8" if types else FLOAT
    if op.kind not in LAYERS or not (weights := _stored(graph, op.input(1))).is_quantized:
        return kernel
    is_dequantized = weights.id != op.inputs[1]
    if kernel == FLOAT and not is_dequantized:
        kernel = DYNAMIC
    # XNNPACK unpacks no narrow or asymmetric weights, and then leaves their op to slower kernels.
    is_offset = is_dequantized and (qparams := weights.qparams) and not qparams.pending and qparams.zero_point.any()
    return kernel + NARROW * bool(weights.is_constant and (dtypes.bits(weights.dtype) < 8 or is_offset))


def counts_of(graph: Graph, op: Op) -> list[float]:
    """One for the call, the values written, the values read, and then what the kind of op does with them."""
    inputs = [graph.tensors[i] for i in op.inputs if i != ABSENT]
    written = sum(graph.tensors[i].size for i in op.outputs if i != ABSENT)
    if op.kind in LAYERS and len(inputs) > 1 + (op.kind == "TRANSPOSE_CONV") and len(inputs[1].shape) > 1:
        source = inputs[2 if op.kind == "TRANSPOSE_CONV" else 0]
        # A dynamic layer without a window chooses a scale for each row of its input.
        rows = source.size / max(source.shape[-1], 1) if source.shape and math.prod(inputs[1].shape[1:-1]) == 1 else 0
        products = _products(op, source, inputs[1], _stored(graph, op.inputs[1]).is_constant, written)
        return [1, written, source.size, rows, inputs[1].size, *products]
    if op.kind in OPS and OPS[op.kind].weight and op.kind != "EMBEDDING_LOOKUP":  # a recurrent layer
        steps = math.prod(inputs[0].shape[:-1]) if inputs else 0
        return [1, written, 0, 0, 0, steps * sum(tensor.size for tensor in inputs if tensor.is_constant)]
    is_lookup = op.kind in ("EMBEDDING_LOOKUP", "GATHER", "GATHER_ND")
    read = written if is_lookup else max((tensor.size for tensor in inputs), default=0)
    return [1, written, read, written * op.option("filterHeight") * op.option("filterWidth")]


@functools.cache
def host_cpu() -> str:
    if platform.machine().lower() in ("arm64", "aarch64"):
        return DOT_PRODUCT
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as info:
        flags = next((line.split() for line in info if line.startswith("flags")), [])
        return AVX2 if _DOT_PRODUCT_FLAGS.isdisjoint(flags) else DOT_PRODUCT
    return AVX2


def _shares_with_dot_products(kind: str, kernel: str) -> tuple[float, float]:
    if kind not in LAYERS or kernel == FLOAT:
        return 1, 1
    if kind == "DEPTHWISE_CONV_2D":
        return _DEPTHWISE_SHARES if kernel == "int8" else _UNACCELERATED_SHARES
    kernel = kernel.removesuffix(NARROW) if kind == "FULLY_CONNECTED" else kernel
    return {"int8": _STATIC_SHARES, DYNAMIC: _DYNAMIC_SHARES}.get(kernel, _UNACCELERATED_SHARES)


def _products(op: Op, source: Tensor, weights: Tensor, is_constant: bool, written: int) -> list[float]:
    """Multiplications as they are, as the tiles of the float and of the integer kernels round them up, and sums."""
    taps, shape = math.prod(weights.shape[1:-1]), weights.shape
    if op.kind == "DEPTHWISE_CONV_2D":
        places = written / max(shape[-1], 1)
        tiled = 9 if taps <= 9 else _filled(taps, 25)
        return [written * taps, *(places * tiled * _filled(shape[-1], n) for n in (8, 16)), places * taps]
    channels, depth = shape[0], shape[-1]
    if op.kind == "BATCH_MATMUL":
        taps, (channels, depth) = 1, shape[-2:] if op.option("adjY") else shape[:-3:-1]
    places = source.size / max(depth, 1) if op.kind == "TRANSPOSE_CONV" else written / max(channels, 1)
    tiles = channels * depth, _filled(channels, 16) * depth, _filled(channels, 8) * _filled(depth, 8), channels
    counts: list[float] = [places * taps * count for count in tiles]
    # Weights that are computed are packed on every run, and in int8 have a slower kernel.
    return counts + ([0, 0] if is_constant else [weights.size, counts[0]]) * (op.kind == "BATCH_MATMUL")


def _filled(count: int, tile: int) -> int:
    return -(-count // tile) * tile


def _stored(graph: Graph, tensor: int) -> Tensor:
    """A tensor, or what it is unpacked from."""
    for _ in range(2):
        if (producer := graph.producers.get(tensor)) and producer.kind in ("DEQUANTIZE", "DENSIFY"):
            tensor = producer.inputs[0]
    return graph.tensors.get(tensor) or Tensor(ABSENT, "", "", FLOAT, ())


def _rates(op: Op, kernel: str) -> Sequence[float]:
    """A kind that was not timed counts as the nearest that was."""
    table, spec = _table(), OPS.get(op.kind)
    if spec and spec.weight and op.kind != "EMBEDDING_LOOKUP":
        stand_in = "FULLY_CONNECTED"
    else:
        stand_in = "RESHAPE" if spec and (spec.keeps_values or spec.weight or spec.variadic) else "TANH"
    by_kernel = table.get(_LIKE.get(op.kind, op.kind)) or table[stand_in]
    choices = (kernel, kernel.removesuffix(NARROW), "int8", FLOAT)
    return next(by_kernel[choice] for choice in choices if choice in by_kernel)


@functools.cache
def _table() -> Mapping[str, Mapping[str, Sequence[float]]]:
    return json.loads(RATES_FILE.read_text())["nanoseconds"]
