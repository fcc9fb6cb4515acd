"""Quantize a model with litert-quantizer. Run it in an environment that has that package.

    python -m benchmarks.tools.peer MODEL.tflite RECIPE SAMPLES_DIR OUT.tflite [--prepare]

RECIPE is a JSON file, the name of a function in the peer's `recipe` module, or `fp16`. The peer needs
today's op codes, dense float32 weights and a signature. --prepare gives it those first, and makes it
take true minima and maxima where it would average them: that is the peer at its best.
"""

import sys
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from litert_quantizer import calibrator, quantizer, recipe, recipe_manager
from litert_quantizer.utils import qsv_utils

FP16 = {
    "regex": ".*",
    "operation": "*",
    "algorithm_key": "float_casting",
    "op_config": {
        "weight_tensor_config": {"num_bits": 16, "dtype": "FLOAT"},
        "compute_precision": "FLOAT",
        "explicit_dequantize": True,
    },
}


def expand_constants(model: schema.ModelT, content: bytes) -> None:
    """Replace each DENSIFY and DEQUANTIZE of a constant with its result, and drop the unused tensors."""
    graph, builtin = model.subgraphs[0], schema.BuiltinOperator
    kind = {id(op): model.operatorCodes[op.opcodeIndex].builtinCode for op in graph.operators}
    if builtin.DENSIFY in kind.values():
        interpreter = Interpreter(
            model_content=content,
            experimental_preserve_all_tensors=True,
            experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        )
        interpreter.allocate_tensors()
        interpreter.invoke()
    folded = [op for op in graph.operators if kind[id(op)] in (builtin.DENSIFY, builtin.DEQUANTIZE)]
    for op in folded:
        source = model.buffers[graph.tensors[op.inputs[0]].buffer]
        if kind[id(op)] == builtin.DENSIFY:
            values = interpreter.get_tensor(op.outputs[0])
        else:
            values = np.frombuffer(source.data.tobytes(), np.float16).astype(np.float32)
        model.buffers.append(schema.BufferT(data=np.frombuffer(values.tobytes(), np.uint8)))
        graph.tensors[op.outputs[0]].buffer = len(model.buffers) - 1
    for op in folded:
        model.buffers[graph.tensors[op.inputs[0]].buffer].data = None
    graph.operators = [op for op in graph.operators if op not in folded]
    users = [graph, *graph.operators]
    used = sorted({int(i) for user in users for i in (*user.inputs, *user.outputs)} - {-1})
    if folded:
        renumbered = {-1: -1} | {old: new for new, old in enumerate(used)}
        graph.tensors = [graph.tensors[i] for i in used]
        for user in users:
            user.inputs = [renumbered[i] for i in user.inputs]
            user.outputs = [renumbered[i] for i in user.outputs]
        model.signatureDefs = None


def prepared(content: bytes) -> bytes:
    """The model with today's op codes, dense float32 constants and a signature."""
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    for code in model.operatorCodes:
        code.builtinCode = max(code.builtinCode, code.deprecatedBuiltinCode)
    expand_constants(model, content)
    if not model.signatureDefs:
        graph = model.subgraphs[0]
        inputs = [schema.TensorMapT(graph.tensors[i].name, i) for i in graph.inputs]
        outputs = [schema.TensorMapT(f"{n:03}", i) for n, i in enumerate(graph.outputs)]
        model.signatureDefs = [schema.SignatureDefT(inputs, outputs, "serving_default")]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def calibration_data(model: bytes, folder: Path) -> dict[str | None, list[dict[str, np.ndarray]]]:
    interpreter = Interpreter(model_content=model)
    signature = next(iter(interpreter.get_signature_list()), None)
    if signature:
        details = interpreter.get_signature_runner(signature).get_input_details()
    else:
        details = {detail["name"]: detail for detail in interpreter.get_input_details()}
    arrays = dict(np.load(folder / "calibration.npz"))
    count = len(next(iter(arrays.values())))
    return {signature: [{n: a[i].reshape(details[n]["shape"]) for n, a in arrays.items()} for i in range(count)]}


def main(path: str, name: str, folder: str, out: str, prepare: bool) -> None:
    model = prepared(Path(path).read_bytes()) if prepare else None
    peer = quantizer.Quantizer(bytearray(model) if model else path)
    if name.endswith(".json"):
        peer.load_quantization_recipe(name)
    else:
        peer.load_quantization_recipe([FP16] if name == "fp16" else getattr(recipe, name)())
    statistics = None
    if peer.need_calibration and model:
        rules = recipe_manager.RecipeManager()
        rules.load_quantization_recipe(peer.get_quantization_recipe())
        observer = calibrator.Calibrator(model, 2, qsv_update_func=qsv_utils.min_max_update)
        observer.calibrate(calibration_data(model, Path(folder)), rules)
        statistics = observer.get_model_qsvs()
    elif peer.need_calibration:
        statistics = peer.calibrate(calibration_data(Path(path).read_bytes(), Path(folder)), num_threads=2)
    peer.quantize(statistics).export_model(out, overwrite=True)


if __name__ == "__main__":
    model_path, recipe_name, samples, output = sys.argv[1:5]
    main(model_path, recipe_name, samples, output, prepare="--prepare" in sys.argv)
