"""Run models on a device, or on what stands in for it. `benchmarks.judges` starts this in the device's environment.

    python -m benchmarks.tools.on_device DEVICE MODEL...

MODEL.inputs.npz holds the stored values of each input, in the order of the graph, with samples along the first axis.
The outputs go to MODEL.outputs.npz. Each model gets one line of JSON, with `error` if it did not run, and `cpu_ops`.
"""

import importlib
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Rows = list[list[np.ndarray]]  # per sample, one array for each input or output
Answer = dict[str, Any]
_GPU_REFUSALS = r"not supported by GPU delegate:\n(.*?)\n(?:\d+|No) operations will run on the GPU.*?(\d+)"


def cpu(
    path: str, feeds: Rows, log: Path, module: str = "ai_edge_litert.interpreter", kernels: str = "AUTO"
) -> tuple[Rows, Answer]:
    """Run the model in the interpreter of this environment."""
    runtime = importlib.import_module(module)
    interpreter = runtime.Interpreter(
        path, num_threads=1, experimental_op_resolver_type=runtime.OpResolverType[kernels]
    )
    interpreter.allocate_tensors()
    rows = []
    for feed in feeds:
        for details, value in zip(interpreter.get_input_details(), feed, strict=True):
            interpreter.set_tensor(details["index"], value)
        interpreter.invoke()
        rows.append([interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()])
    return rows, {}


def without_xnnpack(path: str, feeds: Rows, log: Path) -> tuple[Rows, Answer]:
    return cpu(path, feeds, log, kernels="BUILTIN_WITHOUT_DEFAULT_DELEGATES")


def tflite(path: str, feeds: Rows, log: Path) -> tuple[Rows, Answer]:
    return cpu(path, feeds, log, "tflite_runtime.interpreter")


def gpu(path: str, feeds: Rows, log: Path) -> tuple[Rows, Answer]:
    """Run the model in LiteRT's WebGPU accelerator, in float32."""
    from ai_edge_litert.compiled_model import CompiledModel
    from ai_edge_litert.hardware_accelerator import HardwareAccelerator
    from ai_edge_litert.interpreter import Interpreter
    from ai_edge_litert.options import Options

    interpreter = Interpreter(path)
    sources, results = interpreter.get_input_details(), interpreter.get_output_details()
    names = {details["index"]: details["name"] for details in sources + results}
    for key in list(interpreter.get_signature_list())[:1]:
        runner = interpreter.get_signature_runner(key)
        for side in (runner.get_input_details(), runner.get_output_details()):
            names |= {details["index"]: name for name, details in side.items()}
    options = Options(hardware_accelerators=HardwareAccelerator.GPU | HardwareAccelerator.CPU)
    options.gpu_options.enforce_f32 = True
    model = CompiledModel.from_file(path, options=options)
    key = model.get_signature_by_index(0)["key"]
    inputs = {names[d["index"]]: model.create_input_buffer_by_name(key, names[d["index"]]) for d in sources}
    outputs = {names[d["index"]]: model.create_output_buffer_by_name(key, names[d["index"]]) for d in results}
    sizes = [int(np.prod(d["shape"])) * np.dtype(d["dtype"]).itemsize for d in results]
    rows = []
    for feed in feeds:
        for buffer, value in zip(inputs.values(), feed, strict=True):
            buffer.write(value.ravel().view(np.int8))  # as bytes, since the binding knows no int16
        model.run_by_name(key, inputs, outputs)
        columns = zip(outputs.values(), sizes, results, strict=True)
        rows.append([buffer.read(size, np.int8).view(details["dtype"]) for buffer, size, details in columns])
    text = log.read_text(errors="replace")
    # A shader that does not compile raises nothing. The model builder logs errors for ops that it merely declines.
    fault = re.search(r"^E0000(?!.* model_builder).*?\] (.*)", text, re.M)
    if fault:
        raise RuntimeError(fault[1])
    refused = re.search(_GPU_REFUSALS, text, re.S)
    if not refused and "Initializing WebGPU-based API" not in text:
        raise RuntimeError("the accelerator did not start")
    return rows, {"cpu_ops": int(refused[2]), "refused": refused[1].splitlines()} if refused else {}


def qualcomm(path: str, feeds: Rows, log: Path) -> tuple[Rows, Answer]:
    from benchmarks.tools.qualcomm import compile_and_emulate

    rows, left = compile_and_emulate(path, feeds)
    return rows, {"cpu_ops": len(left), "refused": left}


def micro(path: str, feeds: Rows, log: Path) -> tuple[Rows, Answer]:
    """Run the model in TFLite Micro's interpreter, and return its first output."""
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    interpreter = Interpreter.from_file(path, arena_size=1 << 27)
    rows = []
    for feed in feeds:
        for index, value in enumerate(feed):
            interpreter.set_input(value, index)
        interpreter.invoke()
        rows.append([interpreter.get_output(0)])
    return rows, {}


def vela(path: str, feeds: Rows, log: Path, chip: str = "ethos-u55-128") -> tuple[Rows, Answer]:
    """Compile the model with Vela, which runs nothing."""
    from ethosu.vela.vela import main

    main([path, "--output-dir", str(log.parent), "--accelerator-config", chip])
    sys.stdout.flush()
    text = log.read_text(errors="replace")
    count = re.search(r"CPU operators = (\d+)", text)
    if not count:
        raise RuntimeError("Vela gave no summary")
    return [], {"cpu_ops": int(count[1]), "refused": re.findall(r"(?:Reason: |will be placed on CPU).*\n?.*", text)}


def vela_u85(path: str, feeds: Rows, log: Path) -> tuple[Rows, Answer]:
    return vela(path, feeds, log, "ethos-u85-256")


# Each device's function, and the module that is worth importing once for all models.
DEVICES: dict[str, tuple[Callable[[str, Rows, Path], tuple[Rows, Answer]], str]] = {
    "litert": (cpu, "ai_edge_litert.interpreter"),
    "plain": (without_xnnpack, "ai_edge_litert.interpreter"),
    "tflite": (tflite, "tflite_runtime.interpreter"),
    "gpu": (gpu, "ai_edge_litert.compiled_model"),
    "qualcomm": (qualcomm, "benchmarks.tools.qualcomm"),
    "micro": (micro, "tflite_micro.python.tflite_micro.runtime"),
    "vela": (vela, "ethosu.vela.vela"),
    "vela-u85": (vela_u85, "ethosu.vela.vela"),
}


def _last_lines(log: Path) -> str:
    lines = log.read_text(errors="replace").splitlines()
    return " ".join([line for line in lines if not line.startswith(("Warning", "INFO"))][-2:])[-300:]


def _run(device: str, path: str, log: Path) -> Answer:
    feeds = [[np.asarray(value) for value in row] for row in zip(*np.load(f"{path}.inputs.npz").values(), strict=True)]
    try:
        rows, answer = DEVICES[device][0](path, feeds, log)
    except Exception as error:  # each tool has its own kinds
        return {"error": f"{error} {_last_lines(log)}"}
    np.savez(f"{path}.outputs.npz", *map(np.stack, zip(*rows, strict=True)))
    return answer


def run_in_child(device: str, path: str) -> Answer:
    """Run one model in a fork, since kernels and compilers abort."""
    with tempfile.TemporaryDirectory() as folder:
        log, result = Path(folder, "log"), Path(folder, "answer")
        child = os.fork()
        if not child:
            try:
                descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
                os.dup2(descriptor, 1)
                os.dup2(descriptor, 2)
                result.write_text(json.dumps(_run(device, path, log)))
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        if not result.exists():
            return {"error": f"it crashed: {_last_lines(log)}"}
        return json.loads(result.read_text())


if __name__ == "__main__":
    importlib.import_module(DEVICES[sys.argv[1]][1])
    for model in sys.argv[2:]:
        print(json.dumps(run_in_child(sys.argv[1], model)), flush=True)
