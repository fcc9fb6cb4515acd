"""Run and read models with LiteRT alone, so that the product is not its own judge."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

OP_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
TYPE_NAMES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")


def content(model):
    return model.read_bytes() if isinstance(model, Path) else getattr(model, "quantized_model", model)


def call(model, feeds, xnnpack=True, signature=None):
    """The real values of the outputs for each feed."""
    resolver = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=content(model), experimental_op_resolver_type=resolver)
    if keys := interpreter.get_signature_list():
        runner = interpreter.get_signature_runner(signature or next(iter(keys)))
        inputs, outputs = runner.get_input_details(), runner.get_output_details()
    else:
        interpreter.allocate_tensors()
        inputs = {details["name"]: details for details in interpreter.get_input_details()}
        outputs = {f"y{i}": details for i, details in enumerate(interpreter.get_output_details())}

        def runner(**feed):
            for name, value in feed.items():
                interpreter.set_tensor(inputs[name]["index"], value)
            interpreter.invoke()
            return {name: interpreter.get_tensor(details["index"]) for name, details in outputs.items()}

    results = []
    for feed in feeds:
        feed = feed(results[-1] if results else None) if callable(feed) else feed
        stored = runner(**{name: to_stored(feed[name], details) for name, details in inputs.items()})
        results.append({name: _to_real(stored[name], details) for name, details in outputs.items()})
    return results


def to_stored(value, details):
    scale, zero_point = details["quantization"]
    if scale and value.dtype.kind == "f":
        limits = np.iinfo(details["dtype"])
        value = np.clip(np.rint(value.astype(np.float64) / scale) + zero_point, limits.min, limits.max)
    return np.asarray(value, details["dtype"]).reshape((1,) * (len(details["shape"]) - value.ndim) + value.shape)


def _to_real(value, details):
    scale, zero_point = details["quantization"]
    return (value.astype(np.float32) - zero_point) * np.float32(scale) if scale else value


def feeds_of(data):
    if isinstance(data, list):
        return data
    return [dict(zip(data, values, strict=True)) for values in zip(*data.values(), strict=True)]


def run(model, data, xnnpack=True, signature=None):
    """Each output, stacked over the samples."""
    results = call(model, feeds_of(data), xnnpack, signature)
    return {name: np.stack([result[name] for result in results]) for name in results[0]}


def snr_db(expected, actual):
    expected, actual = expected.astype(np.float64), actual.astype(np.float64)
    noise = np.sum((expected - actual) ** 2)
    if not np.isfinite(noise):
        return -100.0
    return float(10 * np.log10(np.clip(np.sum(expected**2) / noise, 1e-10, 1e10))) if noise else 100.0


def worst_snr(original, quantized, data, signature=None, modes=(True, False)):
    """The lowest SNR of any output, with and without XNNPACK."""
    expected = run(original, data, modes[-1], signature)
    results = (run(quantized, data, xnnpack, signature) for xnnpack in modes)
    return min(snr_db(expected[name], actual[name]) for actual in results for name in expected)


def tables(model):
    return schema.ModelT.InitFromPackedBuf(content(model), 0)


def ops(model, *kinds):
    """The ops of all subgraphs, with their tensors at hand."""
    root, found = tables(model), []
    for number, subgraph in enumerate(root.subgraphs):
        for op in subgraph.operators or ():
            code = root.operatorCodes[op.opcodeIndex]
            kind = OP_NAMES[max(code.builtinCode, code.deprecatedBuiltinCode)]
            inputs, outputs = (
                [None if i < 0 else _tensor(root, subgraph.tensors[i]) for i in (() if side is None else side)]
                for side in (op.inputs, op.outputs)
            )
            if not kinds or kind in kinds:
                details = {"version": code.version, "options": op.builtinOptions, "subgraph": number}
                found.append(SimpleNamespace(kind=kind, inputs=inputs, outputs=outputs, **details))
    return found


def kinds(model):
    return [op.kind for op in ops(model)]


def float_ops(model):
    computing = (op for op in ops(model) if op.kind not in CONVERSIONS)
    return [op.kind for op in computing if any(tensor.dtype == "float32" for tensor in op.outputs)]


def port_types(model):
    root = tables(model)
    main = root.subgraphs[0]
    return [TYPE_NAMES[main.tensors[i].type] for i in (*main.inputs, *main.outputs)]


def _tensor(root, table):
    qparams = table.quantization or schema.QuantizationParametersT()
    scale, zero_point = (
        () if vector is None else tuple(vector.tolist()) for vector in (qparams.scale, qparams.zeroPoint)
    )
    return SimpleNamespace(
        name=(table.name or b"").decode(),
        dtype=TYPE_NAMES[table.type],
        shape=tuple(() if table.shape is None else table.shape),
        buffer=table.buffer,
        data=root.buffers[table.buffer].data,
        scale=scale,
        zero_point=zero_point,
        qparams=(scale, zero_point),
        axis=qparams.quantizedDimension,
        details=qparams.details,
    )
