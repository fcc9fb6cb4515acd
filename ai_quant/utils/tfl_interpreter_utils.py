"""The helpers of litert-quantizer's API that run a model in LiteRT's own interpreter."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ai_quant.errors import DataError, suggest
from ai_quant.litert.model.calls import Feed
from ai_quant.litert.model.constants import along_axis
from ai_quant.litert.model.graph import Graph, Signature
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.source import ModelLike, ModelSource
from ai_quant.litert.runtime.ports import Port, signature_specs
from ai_quant.litert.runtime.session import make_interpreter
from ai_quant.numerics import affine

DEFAULT_SIGNATURE_KEY = "serving_default"
Details = Mapping[str, Any]  # an entry of the interpreter's `get_tensor_details()`


def create_tfl_interpreter(
    tflite_model: ModelLike,
    allocate_tensors: bool = True,
    use_xnnpack: bool = True,
    num_threads: int = 16,
    preserve_all_tensors: bool = True,
    disable_delegate_node_fusion: bool = False,
    force_delegate_node_profiling: bool = False,
) -> Any:
    interpreter = make_interpreter(
        ModelSource.open(tflite_model).runnable,
        use_xnnpack,
        num_threads,
        preserve_all_tensors,
        experimental_disable_delegate_node_fusion=disable_delegate_node_fusion,
        experimental_force_delegate_node_profiling=force_delegate_node_profiling,
    )
    if allocate_tensors:
        interpreter.allocate_tensors()
    return interpreter


def has_quantization_params(tensor_detail: Details) -> bool:
    return bool(len(tensor_detail["quantization_parameters"]["scales"]))


def invoke_interpreter_signature(
    tflite_interpreter: Any, signature_input_data: Feed, signature_key: str | None = None, quantize_input: bool = True
) -> Feed:
    runner = tflite_interpreter.get_signature_runner(signature_key)
    if not quantize_input:
        return runner(**signature_input_data)
    details = runner.get_input_details()
    return runner(**{name: _stored(value, details[name]) for name, value in signature_input_data.items()})


def invoke_interpreter_once(
    tflite_interpreter: Any, input_data_list: Sequence[np.ndarray], quantize_input: bool = True
) -> None:
    for value, details in zip(input_data_list, tflite_interpreter.get_input_details(), strict=True):
        tflite_interpreter.set_tensor(details["index"], _stored(value, details) if quantize_input else value)
    tflite_interpreter.invoke()


def get_tensor_data(
    tflite_interpreter: Any, tensor_detail: Details, subgraph_index: int = 0, dequantize: bool = True
) -> np.ndarray:
    values = tflite_interpreter.get_tensor(tensor_detail["index"], subgraph_index)
    if not (dequantize and has_quantization_params(tensor_detail)):
        return values
    qparams = tensor_detail["quantization_parameters"]
    axis = qparams["quantized_dimension"]
    scale = along_axis(qparams["scales"], axis, values, 0)
    zero_point = along_axis(qparams["zero_points"], axis, values, 0)
    return affine.dequantize(values, scale, zero_point)


def get_tensor_name_to_details_map(tflite_interpreter: Any, subgraph_index: int = 0) -> dict[str, Details]:
    return {
        details["name"]: details for details in tflite_interpreter.get_tensor_details(subgraph_index) if details["name"]
    }


def get_tensor_name_to_content_map(tflite_interpreter: Any, subgraph_index: int = 0, dequantize: bool = False) -> Feed:
    contents = {}
    for name, details in get_tensor_name_to_details_map(tflite_interpreter, subgraph_index).items():
        try:
            contents[name] = get_tensor_data(tflite_interpreter, details, subgraph_index, dequantize)
        except ValueError:
            continue  # a kernel's scratch tensor, which has no data
    return contents


def get_input_tensor_names(tflite_model: ModelLike, signature_name: str | None = None) -> list[str]:
    graph = read_model(tflite_model)
    return [graph.tensors[i].label for i in _signature(graph, signature_name).inputs.values()]


def get_output_tensor_names(tflite_model: ModelLike, signature_name: str | None = None) -> list[str]:
    graph = read_model(tflite_model)
    return [graph.tensors[i].label for i in _signature(graph, signature_name).outputs.values()]


def get_constant_tensor_names(
    tflite_model: ModelLike, subgraph_index: int = 0, min_constant_size: int = 1
) -> list[str]:
    graph = read_model(tflite_model)
    tensors = (graph.tensors[i] for i in graph.subgraphs[subgraph_index].tensors)
    return [tensor.label for tensor in tensors if tensor.is_constant and tensor.size >= min_constant_size]


def create_random_normal_input_data(
    tflite_model: ModelLike,
    num_samples: int = 4,
    random_seed: int = 666,
    min_max_range: tuple[float, float] | None = None,
) -> dict[str, list[Feed]]:
    """Return samples for each signature. Floats are normal, or uniform in `min_max_range`; integers are 0 or 1."""
    random = np.random.default_rng(random_seed)
    samples = {}
    for signature in signature_specs(read_model(tflite_model)):
        details = {name: {"dtype": port.zeros().dtype, "shape": port.shape} for name, port in signature.inputs.items()}
        samples[signature.key or DEFAULT_SIGNATURE_KEY] = create_random_dataset(
            details, num_samples, random, min_max_range
        )
    return samples


def create_random_dataset(
    input_details: Mapping[str, Details],
    num_samples: int,
    random_seed: int | np.random.Generator,
    min_max_range: tuple[float, float] | None = None,
) -> list[Feed]:
    """Return samples for a runner's `get_input_details()`, drawn as `create_random_normal_input_data` does."""
    random = np.random.default_rng(random_seed)

    def draw(details: Details) -> np.ndarray:
        dtype = np.dtype(details["dtype"])
        shape = tuple(details["shape"])
        if min_max_range:
            return np.asarray(random.uniform(*min_max_range, shape), dtype)
        if dtype.kind == "f":
            return np.asarray(random.normal(size=shape), dtype)
        return np.asarray(random.integers(0, 2, shape), dtype)

    return [{name: draw(details) for name, details in input_details.items()} for _ in range(num_samples)]


def get_signature_main_subgraph_index(tflite_interpreter: Any, signature_key: str | None = None) -> int:
    return tflite_interpreter.get_signature_runner(signature_key)._subgraph_index


def _stored(value: np.ndarray, details: Details) -> np.ndarray:
    """Return real values in the type that an input stores, quantized if it is."""
    return Port(0, np.dtype(details["dtype"]).name, (), *details["quantization"]).to_stored(np.asarray(value))


def _signature(graph: Graph, key: str | None) -> Signature:
    by_key = {signature.key: signature for signature in graph.entry_points}
    if key is not None and key not in by_key:
        raise DataError(f'{graph.source}: it has no signature "{key}"; {suggest(key, by_key)}')
    return graph.entry_points[0] if key is None else by_key[key]
