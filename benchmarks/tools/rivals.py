"""Quantize a .tflite model to static int8 with NNCF or ONNX Runtime, and write the figures as JSON.

    python -m benchmarks.tools.rivals nncf|onnxruntime MODEL CALIBRATION.npz EVALUATION.npz OUT.json [--transformer]

Each rival has weights per channel, and else its defaults. For a transformer, NNCF has its mode for those, and ONNX
Runtime quantizes only matrix products. ONNX Runtime has unsigned activations, which its x86 kernels want.
The CPU seconds are those of the quantizer alone, without imports or conversion.
Time and SNR are against the same runtime's float32, on one thread. Needs the environment of third_party/rivals.txt.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.tools.footprint import interleaved
from benchmarks.tools.judge import snr_db

Feed = dict[str, np.ndarray]
Run = Callable[[Feed], Sequence[np.ndarray]]
_PRODUCTS = ["MatMul", "Gemm"]
# Not a Pad, whose value of minus infinity before a MaxPool would set the range.
_AROUND_CONVOLUTIONS = ["Conv", "Add", "Relu", "Clip", "MaxPool", "GlobalAveragePool", "Reshape", "Transpose"]


def _fed(feed: Feed, shapes: dict[str, Any]) -> Feed:
    """Return a sample under a runtime's names of the inputs, which hold its own names, or else go in order."""
    return {
        name: next((value for key, value in feed.items() if key in name), unnamed).reshape(shape)
        for (name, shape), unnamed in zip(shapes.items(), feed.values(), strict=True)
    }


def with_nncf(model: Path, samples: list[Feed], is_transformer: bool, folder: Path) -> tuple[Run, Run, float]:
    import nncf
    import openvino

    core = openvino.Core()
    original = core.read_model(model)
    shapes = {port.any_name: list(port.get_partial_shape().get_min_shape()) for port in original.inputs}
    original.reshape(shapes := {name: [max(size, 1) for size in shape] for name, shape in shapes.items()})
    dataset = nncf.Dataset([_fed(feed, shapes) for feed in samples])
    start = time.process_time()
    quantized = nncf.quantize(original, dataset, model_type=nncf.ModelType.TRANSFORMER if is_transformer else None)
    seconds = time.process_time() - start

    def loaded(form: Any) -> Run:
        compiled = core.compile_model(form, "CPU", {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"})
        return lambda feed: compiled(_fed(feed, shapes)).to_tuple()

    return loaded(original), loaded(quantized), seconds


def with_onnxruntime(model: Path, samples: list[Feed], is_transformer: bool, folder: Path) -> tuple[Run, Run, float]:
    import onnxruntime
    import tf2onnx
    from onnxruntime import quantization

    original, quantized = folder / "float.onnx", folder / "int8.onnx"
    converted, _ = tf2onnx.convert.from_tflite(str(model), opset=17)
    converted.opset_import.add(domain="com.microsoft", version=1)
    for node in converted.graph.node:
        if node.op_type == "TFL_GELU":  # which the converter lacks, and ONNX Runtime has among its own ops
            node.op_type, node.domain = "Gelu", "com.microsoft"
            node.ClearField("attribute")
    original.write_bytes(converted.SerializeToString())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    inputs = onnxruntime.InferenceSession(original, options).get_inputs()
    shapes = {port.name: [size if isinstance(size, int) else 1 for size in port.shape] for port in inputs}
    reader = SimpleNamespace(get_next=partial(next, (_fed(feed, shapes) for feed in samples), None))
    start = time.process_time()
    quantization.quant_pre_process(original, quantized, skip_symbolic_shape=True)
    quantization.quantize_static(
        quantized,
        quantized,
        reader,
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        op_types_to_quantize=_PRODUCTS if is_transformer else _PRODUCTS + _AROUND_CONVOLUTIONS,
    )
    seconds = time.process_time() - start

    def loaded(form: Path) -> Run:
        session = onnxruntime.InferenceSession(form, options)
        return lambda feed: list(session.run(None, _fed(feed, shapes)))

    return loaded(original), loaded(quantized), seconds


RIVALS = {"nncf": with_nncf, "onnxruntime": with_onnxruntime}


def _samples(path: Path) -> list[Feed]:
    with np.load(path) as arrays:
        return [dict(zip(arrays, values, strict=True)) for values in zip(*arrays.values(), strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rival", choices=RIVALS)
    for name in ("model", "calibration", "evaluation", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--transformer", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        *runs, seconds = RIVALS[given.rival](given.model, _samples(given.calibration), given.transformer, Path(folder))
    samples = _samples(given.evaluation)
    expected, actual = ([np.stack(own) for own in zip(*map(run, samples), strict=True)] for run in runs)
    times = interleaved([partial(run, samples[0]) for run in runs], 0.5)
    figures = {
        "cpu_seconds": seconds,
        "time": np.median(times[:, 1] / times[:, 0]),
        "float_milliseconds": 1e3 * times[:, 0].min(),
        "mean_db": statistics.mean(map(snr_db, expected, actual)),
    }
    given.output.write_text(json.dumps({name: round(float(value), 2) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
