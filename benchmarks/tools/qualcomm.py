"""Qualcomm's HTP compiler for the SM8650, and its emulator, in the environment of third_party/qualcomm.txt.

LiteRT's plugin loads the QNN libraries of Qualcomm's onnxruntime-qnn wheel. Each partition then runs in the
emulator, through ONNX Runtime, and each other op on the CPU.
"""

import copy
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ai_edge_litert
import flatbuffers
import numpy as np
import onnxruntime
import onnxruntime_qnn
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from flatbuffers import flexbuffers
from onnx import helper

LITERT = Path(ai_edge_litert.__file__).parent
QNN = Path(onnxruntime_qnn.__file__).parent
OP_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
TYPE_NAMES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
PROVIDER = "QNNExecutionProvider"
ON_NPU = "DISPATCH_OP"
Step = Callable[[list[np.ndarray]], list[np.ndarray]]


def compile_and_emulate(path: str, feeds: list[list[np.ndarray]]) -> tuple[list[list[np.ndarray]], list[str]]:
    """Return the outputs for each feed, and the kinds of the ops that were left on the CPU."""
    compiled = compile_for_htp(path)
    model = schema.ModelT.InitFromPackedBuf(compiled, 0)
    graph = model.subgraphs[0]
    kinds = [_kind(model.operatorCodes[op.opcodeIndex]) for op in graph.operators]
    left = [kind for kind in kinds if kind != ON_NPU]
    if not feeds:
        return [], left
    onnxruntime.disable_telemetry_events()
    onnxruntime.register_execution_provider_library(PROVIDER, onnxruntime_qnn.get_library_path())
    samples = [dict(zip(graph.inputs, feed, strict=True)) for feed in feeds]
    for op, kind in zip(graph.operators, kinds, strict=True):
        inputs = [i for i in dict.fromkeys(op.inputs) if i in samples[0]]
        if kind == ON_NPU:
            step = in_emulator(compiled, op, *([graph.tensors[i] for i in side] for side in (inputs, op.outputs)))
        else:
            step = in_interpreter(compiled, model, op, inputs)
        for values in samples:
            values.update(zip(op.outputs, step([values[i] for i in inputs]), strict=True))
    return [[values[i] for i in graph.outputs] for values in samples], left


def _kind(code: Any) -> str:
    return code.customCode.decode() if code.customCode else OP_NAMES[max(code.builtinCode, code.deprecatedBuiltinCode)]


def compile_for_htp(path: str) -> bytes:
    """Return the compiled model, or the model itself if the plugin takes none of its ops."""
    with tempfile.NamedTemporaryFile() as out:
        command = [f"{LITERT}/tools/apply_plugin_main", "--cmd=apply", f"--model={path}", f"--o={out.name}", "--err=--"]
        command += ["--soc_manufacturer=Qualcomm", "--soc_model=SM8650", f"--libs={LITERT}/vendors/qualcomm/compiler"]
        variables = {**os.environ, "LD_LIBRARY_PATH": f"{QNN}:{LITERT}"}
        done = subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace")
        content = Path(out.name).read_bytes()
    if content:
        return content
    log = done.stdout + done.stderr
    if "resulted in 0 partitions" in log:
        return Path(path).read_bytes()
    # Errors before this harmless one are refusals of single ops, which do not stop the compiler.
    causes = re.findall(r"ERROR(?: \]|:) *(?:<E> )?(.+)", log.rpartition("GraphHtpSettings option 66")[2])
    raise RuntimeError("it does not compile: " + next(iter(causes), f"status {done.returncode}"))


def in_emulator(compiled: bytes, op: Any, inputs: list[Any], outputs: list[Any]) -> Step:
    """Return the function that runs one compiled partition."""

    def described(tensor: Any) -> Any:
        dtype = helper.np_dtype_to_tensor_dtype(np.dtype(TYPE_NAMES[tensor.type]))
        return helper.make_tensor_value_info(tensor.name.decode(), dtype, [int(n) for n in tensor.shape])

    place = flexbuffers.Loads(bytes(op.customOptions))
    names = [[tensor.name.decode() for tensor in side] for side in (inputs, outputs)]
    context = compiled[place["bytecode_offset"] :][: place["bytecode_size"]]
    node = helper.make_node(
        "EPContext", *names, place["name"], domain="com.microsoft", embed_mode=1, main_context=1,
        ep_cache_context=context, source=PROVIDER, partition_name=place["name"],
    )  # fmt: skip
    graph = helper.make_graph([node], "model", [*map(described, inputs)], [*map(described, outputs)])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    options = onnxruntime.SessionOptions()
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == PROVIDER]
    options.add_provider_for_devices(devices, {"backend_path": onnxruntime_qnn.get_qnn_htp_path(), "soc_model": "57"})
    wrapper = helper.make_model(graph, ir_version=10, opset_imports=opsets)
    session = onnxruntime.InferenceSession(wrapper.SerializeToString(), options)
    return lambda values: session.run(None, dict(zip(names[0], values, strict=True)))


def in_interpreter(compiled: bytes, model: Any, op: Any, inputs: list[int]) -> Step:
    """Return the function that runs one op on the CPU, as a model of its own."""
    used = sorted({*op.inputs, *op.outputs} - {-1})
    tensors = [copy.copy(model.subgraphs[0].tensors[i]) for i in used]
    buffers = [schema.BufferT()]
    for tensor in tensors:
        buffer = model.buffers[tensor.buffer]
        data = np.frombuffer(compiled, np.uint8, buffer.size, buffer.offset) if buffer.offset > 1 else buffer.data
        tensor.buffer = len(buffers)
        buffers.append(schema.BufferT(data=data))
    index = {old: new for new, old in enumerate(used)} | {-1: -1}
    alone = copy.copy(op)
    alone.opcodeIndex = 0
    alone.inputs = [index[i] for i in op.inputs]
    alone.outputs = [index[i] for i in op.outputs]
    graph = schema.SubGraphT(tensors, [index[i] for i in inputs], alone.outputs, [alone])
    builder = flatbuffers.Builder()
    codes = [model.operatorCodes[op.opcodeIndex]]
    builder.Finish(schema.ModelT(3, codes, [graph], buffers=buffers).Pack(builder), file_identifier=b"TFL3")
    interpreter = Interpreter(model_content=bytes(builder.Output()))
    interpreter.allocate_tensors()

    def step(values: list[np.ndarray]) -> list[np.ndarray]:
        for i, value in zip(graph.inputs, values, strict=True):
            interpreter.set_tensor(i, value)
        interpreter.invoke()
        return [interpreter.get_tensor(i) for i in graph.outputs]

    return step
