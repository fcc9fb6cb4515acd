"""How long an op takes in LiteRT with XNNPACK on one thread, estimated from its shapes and types.

An op's time is the sum of a few counts, each at a rate for its kind and kernel. `benchmarks/latency.py` fits the rates
of each kind of CPU.
"""

import contextlib
import functools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ai_quant.litert.model.graph import ABSENT, Graph, Op, Tensor
from ai_quant.litert.ops.kernel import DYNAMIC as DYNAMIC
from ai_quant.litert.ops.table import LAYERS, OPS
from ai_quant.litert.ops.window import Window
from ai_quant.numerics import dtypes

AVX2 = "avx2"  # x86 without VNNI, where int8 is at its slowest
DOT_PRODUCT = "dot-product"  # x86 with VNNI, on which it was timed, or Arm since Cortex-A55
CPUS = (AVX2, DOT_PRODUCT)
CALL_SECONDS = 5e-6  # what a call costs beside its ops, which hides the differences among the smallest models
RATES_VERSION = 1
FLOAT = "float32"
NARROW = "/narrow"  # ends the name of a kernel whose weights XNNPACK does not unpack
_REFERENCE_SLOWDOWN = 20.0  # of a dynamic TRANSPOSE_CONV in LiteRT's reference kernel, against XNNPACK's
_LIKE = {"SUB": "ADD", "MINIMUM": "MAXIMUM", "RELU6": "RELU", "RELU_N1_TO_1": "RELU", "PADV2": "PAD", "SUM": "MEAN"}
_DOT_PRODUCT_FLAGS = {"avx512_vnni", "avx_vnni", "asimddp"}


@dataclass(frozen=True)
class CostModel:
    """Estimates the time that ops take on a target. `Target.cost` returns it."""

    cpu: str

    def op_seconds(self, graph: Graph, op: Op, kernel: str | None = None) -> float:
        return op_seconds(graph, op, self.cpu, kernel)

    def model_seconds(self, graph: Graph) -> float:
        return model_seconds(graph, self.cpu)


def op_seconds(graph: Graph, op: Op, cpu: str = AVX2, kernel: str | None = None) -> float:
    """Estimate the time of one op. With `kernel`, estimate it as if the op ran on that kernel."""
    if runs_once(graph, op):
        return 0.0
    kernel = kernel or kernel_of(graph, op)
    fixed, *times = (rate * count for rate, count in zip(_rates(op, kernel, cpu), counts_of(graph, op), strict=False))
    is_reference = kernel == DYNAMIC and op.kind == "TRANSPOSE_CONV" and is_slow_if_dynamic(graph, op)
    return 1e-9 * (fixed + sum(times) * (_REFERENCE_SLOWDOWN if is_reference else 1))


def model_seconds(graph: Graph, cpu: str = AVX2) -> float:
    """Estimate the time of one run of each subgraph."""
    return sum(op_seconds(graph, op, cpu) for op in graph.ops())


def runs_once(graph: Graph, op: Op) -> bool:
    """Tell whether the op unpacks a constant, which it does as the model is loaded."""
    return op.kind in ("DEQUANTIZE", "DENSIFY") and _stored(graph, op.inputs[0]).is_constant


def conversion_seconds(values: int, cpu: str) -> float:
    """Estimate the time of converting between float32 and int8, which is about the same either way."""
    fixed, written, read, _ = _table(cpu)["DEQUANTIZE"]["int8"]
    return 1e-9 * (fixed + values * (written + read))


def kernel_of(graph: Graph, op: Op) -> str:
    """Name the type that the op computes in, with a suffix for weights of under 8 bits."""
    operands = (graph.tensors[i] for i in op.operands)
    types = {tensor.dtype for tensor in operands if tensor.is_quantized and not tensor.is_constant}
    kernel = FLOAT
    if types:
        kernel = "int16" if "int16" in types else "int8"
    if op.kind not in LAYERS:
        return kernel
    weights = _stored(graph, op.input(1))
    if not weights.is_quantized:
        return kernel
    is_dequantized = weights.id != op.inputs[1]
    if kernel == FLOAT and not is_dequantized:
        kernel = DYNAMIC
    # XNNPACK unpacks no narrow or asymmetric weights, and then leaves their op to slower kernels.
    qparams = weights.qparams
    is_offset = is_dequantized and qparams and not qparams.pending and qparams.zero_point.any()
    if weights.is_constant and (dtypes.bits(weights.dtype) < 8 or is_offset):
        return kernel + NARROW
    return kernel


def counts_of(graph: Graph, op: Op) -> list[float]:
    """Count the op's work: one call, the values written, the values read, and then what its kind does."""
    inputs = [graph.tensors[i] for i in op.inputs if i != ABSENT]
    written = sum(graph.tensors[i].size for i in op.outputs if i != ABSENT)
    if op.kind in LAYERS and len(inputs) > max(1, OPS[op.kind].data_position) and len(inputs[1].shape) > 1:
        source = inputs[OPS[op.kind].data_position]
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
    """Return the kind of this machine's CPU."""
    import platform

    if platform.machine().lower() in ("arm64", "aarch64"):
        return DOT_PRODUCT
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as info:
        flags = next((line.split() for line in info if line.startswith("flags")), [])
        return AVX2 if _DOT_PRODUCT_FLAGS.isdisjoint(flags) else DOT_PRODUCT
    return AVX2


def is_slow_if_dynamic(graph: Graph, op: Op) -> bool:
    """Tell whether XNNPACK leaves a layer's dynamic form to a kernel that is far slower than the float one.

    It leaves each depthwise layer, and a TRANSPOSE_CONV whose shape is computed or whose stride passes its window.
    """
    window = Window.of(graph, op) if op.kind == "TRANSPOSE_CONV" else None
    if window is None:
        return op.kind == "DEPTHWISE_CONV_2D"
    has_gaps = any(stride > size for stride, size in zip(window.strides, window.size, strict=True))
    return has_gaps or not graph.tensors[op.inputs[0]].is_constant


def rates_file(cpu: str) -> Path:
    return Path(__file__).parent / "costs" / f"{cpu}.json"


def _products(op: Op, source: Tensor, weights: Tensor, is_constant: bool, written: int) -> list[float]:
    """Count a layer's products: exactly, rounded up to the float and the integer kernels' tiles, and by sums."""
    shape = weights.shape
    taps = math.prod(shape[1:-1])
    if op.kind == "DEPTHWISE_CONV_2D":
        places = written / max(shape[-1], 1)
        tiled = 9 if taps <= 9 else _filled(taps, 25)
        return [written * taps, *(places * tiled * _filled(shape[-1], n) for n in (8, 16)), places * taps]
    channels, depth = shape[0], shape[-1]
    if op.kind == "BATCH_MATMUL":
        taps = 1
        channels, depth = (shape[-2], shape[-1]) if op.option("adjY") else (shape[-1], shape[-2])
    places = source.size / max(depth, 1) if op.kind == "TRANSPOSE_CONV" else written / max(channels, 1)
    tiles = channels * depth, _filled(channels, 16) * depth, _filled(channels, 8) * _filled(depth, 8), channels
    counts: list[float] = [places * taps * count for count in tiles]
    if op.kind == "BATCH_MATMUL":
        # Weights that are computed are packed on every run, and in int8 have a slower kernel.
        counts += [0, 0] if is_constant else [weights.size, counts[0]]
    return counts


def _filled(count: int, tile: int) -> int:
    """Round `count` up to whole tiles."""
    return -(-count // tile) * tile


def _stored(graph: Graph, tensor: int) -> Tensor:
    """Return the tensor that this one is unpacked from, by a DENSIFY, a DEQUANTIZE or both, or else itself."""
    for _ in range(2):
        producer = graph.producers.get(tensor)
        if producer and producer.kind in ("DEQUANTIZE", "DENSIFY"):
            tensor = producer.inputs[0]
    return graph.tensors.get(tensor) or Tensor(ABSENT, "", "", FLOAT, ())


def _rates(op: Op, kernel: str, cpu: str) -> Sequence[float]:
    """Return the nanoseconds for each of the op's counts. A kind that was not timed takes the nearest one's."""
    table = _table(cpu)
    spec = OPS.get(op.kind)
    if spec and spec.weight and op.kind != "EMBEDDING_LOOKUP":
        stand_in = "FULLY_CONNECTED"
    else:
        stand_in = "RESHAPE" if spec and (spec.keeps_values or spec.weight or spec.variadic) else "TANH"
    by_kernel = table.get(_LIKE.get(op.kind, op.kind)) or table[stand_in]
    nearest = (kernel, kernel.removesuffix(NARROW), "int8", FLOAT)
    return next(by_kernel[name] for name in nearest if name in by_kernel)


@functools.cache
def _table(cpu: str) -> Mapping[str, Mapping[str, Sequence[float]]]:
    return json.loads(rates_file(cpu).read_text())["nanoseconds"]
