"""The latency model beside real timings.

    python -m benchmarks.latency [--models NAME ...]    # check it on the published models
    python -m benchmarks.latency --fit [KIND ...]       # time single ops, and rewrite the rates of this CPU

Each kind of CPU has its rates in targets/costs/.
The check exits with 1 if a result that takes over 1.35 times the float model's time
gets no warning, or if one under 0.9 times gets one.
"""

import argparse
import contextlib
import json
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import ai_quant
from ai_quant.base import text
from ai_quant.data.samples import Samples
from ai_quant.data.sources.synthetic.calls import SyntheticCalls
from ai_quant.litert.model.builder import Builder
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.schema import schema
from ai_quant.litert.model.source import ModelSource
from ai_quant.litert.model.writer import model_bytes
from ai_quant.litert.ops.table import LAYERS
from ai_quant.litert.runtime.ports import signature_specs
from ai_quant.litert.runtime.session import Session
from ai_quant.litert.targets import latency
from ai_quant.pipeline.build import build
from ai_quant.pipeline.job import Job
from ai_quant.recipes.config import dynamic_config, static_config, weight_only_config
from ai_quant.recipes.rules import Recipe, Rule
from ai_quant.recipes.settings import Settings
from ai_quant.recipes.support import operation_name
from benchmarks.outside import runnable_models
from benchmarks.tools.samples import write_samples

RECIPES = ("static_wi8_ai8", "static_wi8_ai16", "dynamic_wi8_afp32", "dynamic_wi4_afp32", "weight_only_wi4_afp32")
CONFIGS = (static_config(), static_config(16))
LAYER_CONFIGS = (*CONFIGS, static_config(8, 4), dynamic_config(), dynamic_config(4), weight_only_config(4))
LAYER_SHAPES, OTHER_SHAPES, MAX_PRODUCTS = 60, 10, 8e6
RANDOM = np.random.default_rng(0)
UNARY = (
    *("RELU", "LEAKY_RELU", "HARD_SWISH", "GELU", "LOGISTIC", "TANH"),
    *("EXP", "LOG", "RSQRT", "SOFTMAX", "L2_NORMALIZATION"),
)
OTHERS = (
    *("ADD", "MUL", "DIV", "MAXIMUM", "SQUARED_DIFFERENCE", "PRELU", "MEAN", "MAX_POOL_2D", "AVERAGE_POOL_2D", "PAD"),
    *("RESHAPE", "TRANSPOSE", "CONCATENATION", "STRIDED_SLICE", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
)
Shape = tuple[int, ...]


def pick(*choices: int) -> int:
    return int(RANDOM.choice(choices))


def one_op(kind: str, operands: Sequence[Shape | np.ndarray], result: Shape, options: Any = None) -> Graph:
    """An operand that is a shape becomes an input, and an array a constant."""
    net = Builder()
    inputs = [net.input(f"x{i}", x) if isinstance(x, tuple) else net.constant("c", x) for i, x in enumerate(operands)]
    output = net.tensor("y", result)
    net.add_op(kind, inputs, [output], options=options, version=3 if kind == "TRANSPOSE_CONV" else 1)
    net.end_subgraph({"y": output})
    return net.graph()


def floats(*shape: int) -> np.ndarray:
    return RANDOM.uniform(-0.1, 0.1, shape).astype(np.float32)


def ints(*values: Any) -> np.ndarray:
    return np.array(values, np.int32)


def layer(kind: str) -> Graph:
    side, stride, taps = pick(3, 6, 7, 14, 16, 28, 32, 48, 64, 96), pick(1, 1, 2), pick(1, 1, 3)
    depth, channels = (pick(3, 8, 16, 24, 28, 32, 48, 64, 96, 128, 256, 384, 672) for _ in range(2))
    source, window = (1, side * stride, side * stride, depth), {"strideW": stride, "strideH": stride}
    rows = pick(1, 1, 1, 8, 32, 64, 128)
    if kind == "CONV_2D":
        operands = [source, floats(channels, taps, taps, depth), floats(channels)]
        return one_op(kind, operands, (1, side, side, channels), schema.Conv2DOptionsT(**window))  # type: ignore[arg-type]
    if kind == "DEPTHWISE_CONV_2D":
        taps, options = pick(3, 3, 5), schema.DepthwiseConv2DOptionsT(depthMultiplier=1, **window)
        return one_op(kind, [source, floats(1, taps, taps, depth), floats(depth)], (1, side, side, depth), options)
    if kind == "TRANSPOSE_CONV":
        result, options = (1, 2 * side, 2 * side, channels), schema.TransposeConvOptionsT(strideW=2, strideH=2)
        weights = floats(channels, taps + 1, taps + 1, depth)
        return one_op(kind, [ints(*result), weights, (1, side, side, depth), floats(channels)], result, options)
    if kind == "FULLY_CONNECTED":
        depth, options = pick(32, 64, 128, 384, 640, 1536), schema.FullyConnectedOptionsT()
        return one_op(kind, [(rows, depth), floats(channels, depth), floats(channels)], (rows, channels), options)
    heads, options = pick(1, 4, 12), schema.BatchMatMulOptionsT()
    right = (heads, depth, channels) if heads > 1 else floats(1, depth, channels)
    return one_op(kind, [(heads, rows, depth), right], (heads, rows, channels), options)


def other(kind: str) -> Graph:
    side, depth = pick(2, 4, 8, 16, 32, 48), pick(8, 16, 24, 32, 64, 96)
    x, half, double = ((1, n, n, depth) for n in (side, side // 2, side * 2))
    window = pick(2, side)
    pool = schema.Pool2DOptionsT(schema.Padding.VALID, window, window, window, window)
    forms: dict[str, tuple[Any, ...]] = {
        **dict.fromkeys(("ADD", "MUL", "DIV", "MAXIMUM", "SQUARED_DIFFERENCE"), ([x, x], x)),
        **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D"), ([x], (1, side // window, side // window, depth), pool)),
        "PRELU": ([x, floats(1, 1, depth)], x),
        "LEAKY_RELU": ([x], x, schema.LeakyReluOptionsT(0.1)),
        "SOFTMAX": ([x], x, schema.SoftmaxOptionsT(1.0)),
        "L2_NORMALIZATION": ([x], x, schema.L2NormOptionsT()),
        "MEAN": ([x, ints(1, 2)], (1, 1, 1, depth), schema.ReducerOptionsT(True)),
        "PAD": ([x, ints([0, 0], [0, 0], [0, 0], [0, depth])], (*x[:3], 2 * depth)),
        "RESHAPE": ([x, ints(side * side, depth)], (side * side, depth)),
        "TRANSPOSE": ([x, ints(0, 2, 1, 3)], x),
        "CONCATENATION": ([x, x], (*x[:3], 2 * depth), schema.ConcatenationOptionsT(3)),
        "STRIDED_SLICE": ([x, ints(0, 0, 0, 0), ints(*half), ints(1, 1, 1, 1)], half, schema.StridedSliceOptionsT()),
        "RESIZE_BILINEAR": ([x, ints(*double[1:3])], double, schema.ResizeBilinearOptionsT()),
        "RESIZE_NEAREST_NEIGHBOR": ([x, ints(*double[1:3])], double, schema.ResizeNearestNeighborOptionsT()),
    }
    return one_op(kind, *forms.get(kind, ([x], x)))


def alone(graph: Graph) -> Iterator[Graph]:
    """Each op that takes time, as a model of its own, with the DEQUANTIZE of its weights."""
    main = graph.subgraphs[0]
    once = [op for op in main.ops if graph.constant(op.inputs[0]) and op.kind == "DEQUANTIZE"]
    for op in (op for op in main.ops if op not in once):
        before = [first for first in once if first.outputs[0] in op.inputs]
        inputs = tuple(i for i in op.inputs if not graph.constant(i) and graph.producers.get(i) not in before)
        used = tuple(dict.fromkeys(i for step in (*before, op) for i in step.operands))
        part = replace(main, tensors=used, ops=(*before, op), inputs=inputs, outputs=op.outputs)
        yield replace(graph, subgraphs=(part,))


def cases(kinds: Sequence[str]) -> Iterator[Graph]:
    """Single ops, in every kernel."""
    for kind in kinds:
        is_layer, count = kind in LAYERS, 0
        while count < (LAYER_SHAPES if is_layer else OTHER_SHAPES):
            graph = layer(kind) if is_layer else other(kind)
            if max(latency.counts_of(graph, graph.subgraphs[0].ops[0])) > MAX_PRODUCTS:
                continue
            count += 1
            yield graph
            ranges = ai_quant.Statistics({tensor.label: (1.0, 2.0) for tensor in graph.tensors.values()})
            job = Job(ModelSource.open(model_bytes(graph)), given_statistics=ranges)
            for config in LAYER_CONFIGS if is_layer else CONFIGS:
                recipe = Recipe(
                    (Rule(".*", operation_name(kind), op_config=config),), settings=Settings(rewrites="off")
                )
                for part in alone(build(job, recipe).graph):
                    if part.subgraphs[0].ops[-1].kind == kind or kind == "ADD":  # its conversions stand for all
                        yield part


def runner(model: bytes | Path, graph: Graph) -> Callable[[], None]:
    key, made_up = next(iter(SyntheticCalls.plain(graph)))
    session = Session(model, signature_specs(graph))
    session.run(key, {name: np.full(value.shape, 1.5, np.float32) for name, value in made_up.items()})
    return session.interpreter.invoke


def best_seconds(calls: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """The calls take turns, so that each meets the machine's quiet moments."""
    best, deadline = [np.inf] * len(calls), time.monotonic() + seconds
    while time.monotonic() < deadline:
        for index, call in enumerate(calls):
            for _ in range(3 if best[index] < 1e-3 else 1):
                start = time.perf_counter(), time.thread_time()
                call()
                wall, own = time.perf_counter() - start[0], time.thread_time() - start[1]
                # A long call seldom runs undisturbed on a busy machine, so it counts by its CPU time.
                best[index] = min(best[index], own if own > 1e-3 else wall)
    return best


def fitted(counts: np.ndarray, nanoseconds: np.ndarray) -> np.ndarray:
    """The rates, none negative, with the least squared relative error."""
    rows = counts / nanoseconds[:, None]
    norms = np.maximum(np.linalg.norm(rows, axis=0), 1e-30)
    gram, wanted = (rows / norms).T @ (rows / norms), (rows / norms).sum(0)
    rates = np.zeros(len(norms))
    for index in list(range(len(rates))) * 3000:
        rates[index] = max(0, rates[index] + wanted[index] - gram[index] @ rates)
    return rates / norms


def fit(kinds: Sequence[str]) -> int:
    timed = []
    for graph in (one_op("RESHAPE", [(1,), ints(1)], (1,)), *cases(kinds)):
        with contextlib.suppress(ai_quant.AiQuantError):
            timed.append((graph, runner(model_bytes(graph), graph)))
    empty, *times = best_seconds([call for _, call in timed], 8 + len(timed) / 60)
    rows: dict[tuple[str, str], list[list[float]]] = {}
    for (graph, _), seconds in zip(timed[1:], times, strict=True):
        op = graph.subgraphs[0].ops[-1]
        row = [*latency.counts_of(graph, op), 1e9 * max(seconds - empty, 0) + 100]
        rows.setdefault((op.kind, latency.kernel_of(graph, op)), []).append(row)
    file = latency.rates_file(latency.host_cpu())
    table = json.loads(file.read_text())["nanoseconds"]
    for (kind, kernel), found in sorted(rows.items()):
        counts, nanoseconds = np.array(found)[:, :-1], np.array(found)[:, -1]
        rates = fitted(counts, nanoseconds)
        table.setdefault(kind, {})[kernel] = [round(float(f"{rate:.3g}"), 5) for rate in rates]
        print(f"{kind} {kernel}: off by {np.median(np.abs(counts @ rates / nanoseconds - 1)):.0%} in the median")
    entries = (
        f'  "{kind}": {{\n' + ",\n".join(f'   "{k}": {json.dumps(rates)}' for k, rates in kernels.items()) + "\n  }"
        for kind, kernels in table.items()
    )
    body = ",\n".join(entries)
    file.write_text(f'{{\n "version": {latency.RATES_VERSION},\n "nanoseconds": {{\n{body}\n }}\n}}\n')
    return 0


def measured_ratios(model: Path, others: Sequence[Path], folder: Path, seconds: float = 2.0) -> list[float]:
    """The best time of each of `others` over that of the model, as the judge calls them."""
    sample = Samples(read_model(model), folder / "evaluation.npz").head()[0]
    sessions = [Session(path, signature_specs(read_model(path))) for path in (model, *others)]
    calls = [partial(session.run_stored, sample[0], session.to_stored(*sample)) for session in sessions]
    first, *rest = best_seconds(calls, seconds)
    return [round(time / first, 2) for time in rest]


def check(names: Sequence[str]) -> int:
    rows, errors = [], []
    for model in runnable_models(names):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            write_samples(model, folder)
            ranges = ai_quant.calibrate(model, folder / "calibration.npz")
            results = {
                recipe: ai_quant.quantize(model, recipe, stats=ranges, output=folder / recipe, allow_inaccurate=True)
                for recipe in RECIPES
            }
            ratios = measured_ratios(model, [folder / recipe for recipe in RECIPES], folder)
            for (recipe, result), ratio in zip(results.items(), ratios, strict=True):
                after, before = (
                    latency.CALL_SECONDS + latency.model_seconds(read_model(m), latency.host_cpu())
                    for m in (folder / recipe, model)
                )
                is_warned = any("slower than" in warning for warning in result.warnings)
                is_wrong = ratio < 0.9 if is_warned else ratio > 1.35
                rows.append(
                    (
                        model.stem,
                        recipe,
                        ratio,
                        round(after / before, 2),
                        "yes" if is_warned else "",
                        "WRONG" if is_wrong else "",
                    )
                )
                errors.append(abs(after / before / ratio - 1))
    print(*text.table([("model", "recipe", "measured", "estimated", "warned", ""), *rows]), sep="\n")
    print(f"On {latency.host_cpu()} the ratios are off by {statistics.median(errors):.0%} in the median.")
    return int(any(row[-1] for row in rows))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--fit", nargs="*", metavar="KIND")
    parser.add_argument("--models", nargs="+", default=["*"])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ai_quant.QuantizationWarning)
    return check(arguments.models) if arguments.fit is None else fit(arguments.fit or (*LAYERS, *UNARY, *OTHERS))


if __name__ == "__main__":
    raise SystemExit(main())
