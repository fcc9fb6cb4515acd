"""Run models on emulated devices, on old runtimes and through makers' compilers, none of which gets a network."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ai_quant.litert.model.graph import Graph, Tensor
from ai_quant.litert.model.reader import read_model
from benchmarks.environments import python_of, vulkan_driver
from benchmarks.outside import PROJECT

Arrays = Mapping[str, np.ndarray]  # by input name, with samples along the first axis
WITHOUT_NETWORK = ("unshare", "--map-root-user", "--net")
# Each judge's device in benchmarks.tools.on_device, and its environment, unless it runs in this one.
JUDGES: dict[str, tuple[str, str | None]] = {
    "cpu": ("litert", None),
    "gpu": ("gpu", None),
    "qualcomm": ("qualcomm", "qualcomm"),
    "2.14": ("tflite", "tflite214"),
    "1.2": ("litert", "litert12"),
    "2.0": ("litert", "litert20"),
    "2.1": ("litert", "litert21"),
    "2.1-plain": ("plain", "litert21"),
    "tflite-micro": ("micro", "judges"),
    "ethos-u": ("vela", "judges"),
    "ethos-u85": ("vela-u85", "judges"),
}


@dataclass(frozen=True)
class Outcome:
    """What one judge made of one model."""

    error: str | None = None
    cpu_ops: int = 0
    refused: Sequence[str] = ()  # what the judge says of those ops
    outputs: Sequence[np.ndarray] = field(default=(), repr=False)  # real values, in the order of the graph


def run_on(judge: str, models: Sequence[tuple[bytes, Arrays]]) -> list[Outcome]:
    """Run each model on its samples, all in one process. Without samples a model is only loaded or compiled."""
    device, environment = JUDGES[judge]
    python = python_of(environment) if environment else sys.executable
    variables = {**os.environ, "PYTHONPATH": str(PROJECT), **(_gpu_variables() if judge == "gpu" else {})}
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.tflite") for number in range(len(models))]
        graphs = [read_model(content) for content, _ in models]
        for path, graph, (content, samples) in zip(paths, graphs, models, strict=True):
            path.write_bytes(content)
            np.savez(f"{path}.inputs.npz", *_stored_inputs(graph, samples))
        command = [*WITHOUT_NETWORK, str(python), "-B", "-m", "benchmarks.tools.on_device", device, *map(str, paths)]
        done = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, check=True)
        outcomes = []
        for path, graph, line in zip(paths, graphs, done.stdout.splitlines(), strict=True):
            answer = json.loads(line)
            outputs = [] if "error" in answer else _real_outputs(graph, Path(f"{path}.outputs.npz"))
            outcomes.append(Outcome(**answer, outputs=outputs))
    return outcomes


def snrs_db(expected: Outcome, actual: Outcome) -> list[float]:
    """Return the SNR of each output, from -100 to 100 dB."""
    pairs = zip(expected.outputs, actual.outputs, strict=True)
    ratios = np.nan_to_num([np.sum(e**2) / (np.sum((e - a) ** 2) + 1e-30) for e, a in pairs])
    return [round(float(10 * np.log10(ratio)), 1) for ratio in np.clip(ratios, 1e-10, 1e10)]


def is_right(device_db: float, cpu_db: float) -> bool:
    """Tell whether a device's SNR is within 3 dB of the same file's on a current CPU runtime, or over 30 dB."""
    return device_db >= cpu_db - 3 or device_db > 30


def _gpu_variables() -> dict[str, str]:
    folder = vulkan_driver()
    return {
        "LD_LIBRARY_PATH": f"{folder}/lib",
        "VK_ICD_FILENAMES": f"{folder}/share/vulkan/icd.d/lvp_icd.x86_64.json",
        "MESA_SHADER_CACHE_DIR": f"{folder}/shaders",
        "GALLIVM_PERF": "nopt",  # shaders compile twice as fast
    }


def _stored_inputs(graph: Graph, samples: Arrays) -> list[np.ndarray]:
    columns = {tensor: samples[name] for name, tensor in graph.entry_points[0].inputs.items() if samples}
    return [_stored(columns[i], graph.tensors[i]) for i in graph.subgraphs[0].inputs if samples]


def _stored(values: np.ndarray, tensor: Tensor) -> np.ndarray:
    if tensor.is_quantized and tensor.qparams:
        limits = np.iinfo(tensor.dtype)
        values = np.clip(np.rint(values / tensor.qparams.scale) + tensor.qparams.zero_point, limits.min, limits.max)
    return values.astype(tensor.dtype).reshape(len(values), *tensor.shape)


def _real_outputs(graph: Graph, path: Path) -> list[np.ndarray]:
    outputs = []
    with np.load(path) as stored:
        for values, i in zip(stored.values(), graph.subgraphs[0].outputs, strict=False):
            qparams = graph.tensors[i].qparams if graph.tensors[i].is_quantized else None
            flat = values.ravel().astype(float)
            outputs.append((flat - qparams.zero_point) * qparams.scale if qparams else flat)
    return outputs
