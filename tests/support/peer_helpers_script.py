"""A script for the peer's helper modules. It runs under either package, and prints what each of its calls gave.

    python peer_helpers_script.py FOLDER [--stand-in]

FOLDER holds model.tflite, data.npz and both.litertlm.
"""

import dataclasses
import functools
import json
import os
import sys

import numpy as np

if "--stand-in" in sys.argv:
    import ai_quant

    ai_quant.stand_in()

from litert_quantizer import algorithm_manager, default_policy, model_validator, qtyping, quantizer, recipe
from litert_quantizer.algorithms.uniform_quantize import common_quantize, naive_min_max_quantize
from litert_quantizer.algorithms.uniform_quantize import uniform_quantize_tensor as uniform
from litert_quantizer.algorithms.utils import common_utils
from litert_quantizer.utils import calibration_utils, litertlm_utils, qsv_utils, recipe_utils, validation_utils
from litert_quantizer.utils import tfl_flatbuffer_utils as tables
from litert_quantizer.utils import tfl_interpreter_utils as running

os.chdir(sys.argv[1])
Op, Granularity = qtyping.TFLOperationName, qtyping.QuantGranularity
MIN_MAX = quantizer.AlgorithmName.MIN_MAX_UNIFORM_QUANT
random = np.random.default_rng(0)
a, b = random.uniform(0, 1, (2, 4, 64)).astype(np.float32)
data = {"serving_default": [{"x": x} for x in np.load("data.npz")["x"]]}
facts = {metric.value: validation_utils.get_validation_func(metric)(a, b) for metric in quantizer.ValidationErrorMetric}

for bits, symmetric in ((8, True), (8, False), (4, True), (16, True)):
    span = (a - 0.3).min(1, keepdims=True), (a - 0.3).max(1, keepdims=True)
    zero_point, scale = uniform.tensor_zp_scale_from_min_max(*span, bits, symmetric, Granularity.CHANNELWISE)
    params = qtyping.UniformQuantParams(bits, 0, scale.ravel(), zero_point.ravel(), symmetric)
    stored = uniform.uniform_quantize(3 * b[:, :8] - 2, params)
    facts[f"{bits} {symmetric}"] = [scale, zero_point, stored, uniform.uniform_dequantize(stored.astype(int), params)]
blocks = qtyping.UniformQuantParams(4, 1, a[:, :2] / 4, np.zeros((4, 2), np.int8), block_size=32)
facts["blocks"] = uniform.uniform_dequantize(uniform.uniform_quantize(b, blocks, True), blocks)

first, second = ({"min": v.min(), "max": v.max(), "hessian": v @ v.T, "num_samples": n} for v, n in ((a, 1), (b, 3)))
merged = qsv_utils.gptq_and_moving_average_update(first, second)
facts["merged"] = [merged[key] for key in first]

model = tables.read_model("model.tflite")
tensors = model.subgraphs[0].tensors
interpreter = running.create_tfl_interpreter("model.tflite")
(sample,) = running.create_random_dataset(interpreter.get_signature_runner().get_input_details(), 1, 0)
facts["sample"] = [sample["x"], running.get_signature_main_subgraph_index(interpreter)]
facts["words"] = [
    tables.TENSOR_CODE_TO_TYPE[tensors[0].type],
    tables.get_op_name_by_index(model, 0, 0).value,
    recipe_utils.resolve_recipe("dynamic_wi8_afp32") == recipe.__dict__["dynamic_wi8_afp32"](),
    list(recipe_utils.resolve_litertlm_recipe_or_mapping("gemma4_mixed48")),
    qtyping.OpQuantizationConfig.from_dict(recipe.dynamic_wi8_afp32()[0]["op_config"])
    in default_policy.DEFAULT_CONFIG_CHECK_POLICY[Op.FULLY_CONNECTED],
]

container = litertlm_utils.LiteRTLMFile("both.litertlm")
facts["words"] += [container.get_system_metadata(), container.get_section_metadata(0), container.get_model_type(0)]
facts["words"] += [len(container.read_model(0).subgraphs), container.read_model(1), container.sections[1].dataType]
container.serialize("new.litertlm", {1: b"another tokenizer"})
rewritten = litertlm_utils.LiteRTLMFile("new.litertlm")
facts["words"] += [bytes(rewritten.get_section_buffer(1)).decode(), len(rewritten.get_section_buffer(0))]

# Fixed ranges, since the two packages calibrate differently.
with open("ranges.json", "w") as file:
    ranges = {"x": (-1, 1), "fc1": (0, 2), "fc2": (-1.5, 0.5)}
    qsvs = {name: {"min": np.float32([low]), "max": np.float32([high])} for name, (low, high) in ranges.items()}
    json.dump({"model_qsvs": qsvs, "metadata": {"by": "me"}}, file, cls=calibration_utils.NumpyEncoder)
qsvs, metadata = calibration_utils.load_calibration_results("ranges.json")
facts["words"].append(metadata)
aligner = calibration_utils.CalibrationQsvAlignmentUtils("model.tflite")
facts["aligned"] = [aligner.align_quant_stats(qsvs, {"serving_default": ["x", "y0"]}), qsvs["fc2"]["max"]]


def doubled(op_info, config, content=None, qsv=None):
    """Min-max, with weights at twice the scale."""
    params = naive_min_max_quantize.get_tensor_quant_params(op_info, config, content, qsv)
    if content is None:
        return params
    params = dataclasses.replace(params, scale=2 * params.scale)
    return dataclasses.replace(params, quantized_data=uniform.uniform_quantize(content, params))


def float_input(op_info, graph_info, tensor_name_to_qsv, tensor_quant_params_cache):
    arguments = op_info, graph_info, tensor_name_to_qsv, naive_min_max_quantize.get_tensor_quant_params
    return common_utils.materialize_standard_op(*arguments, tensor_quant_params_cache, outputs_to_ignore=[0])


functions = {
    Op.FULLY_CONNECTED: functools.partial(common_quantize.materialize_fc_conv, doubled),
    Op.INPUT: float_input,
    Op.OUTPUT: functools.partial(
        common_utils.materialize_standard_op, get_tensor_quant_params_fn=naive_min_max_quantize.get_tensor_quant_params
    ),
}
for op, function in functions.items():
    algorithm_manager.register_quantized_op(
        MIN_MAX, op, naive_min_max_quantize.init_qsvs, naive_min_max_quantize.min_max_calibrate, function
    )
result = quantizer.Quantizer("model.tflite", recipe.static_wi8_ai8()).quantize(qsvs, enable_progress_report=False)
content = bytes(dataclasses.replace(result, quantized_model=bytearray(result.quantized_model)).quantized_model)
graph = tables.read_model(content).subgraphs[0]
facts["words"].append([tables.TENSOR_CODE_TO_TYPE[graph.tensors[i].type] for i in (*graph.inputs, *graph.outputs)])
scales = {tensor.name: tensor.quantization for tensor in graph.tensors}
facts["registered"] = [scales[name].scale for name in (b"fc1", b"fc1/weights", b"fc2/weights", b"fc2/bias")]

metric = quantizer.ValidationErrorMetric.MSE
reference = tables.get_model_content("model.tflite")
comparison = model_validator.compare_model(reference, content, data, [metric], [lambda x, y: np.max(x) - 9 * np.max(y)])
nodes = json.loads(model_validator.create_json_for_model_explorer(comparison, metric, [1, 2]))
facts["compared"] = [nodes["results"]["fc2"]["value"], [entry["value"] for entry in nodes["thresholds"]]]
print(json.dumps(facts, cls=calibration_utils.NumpyEncoder))
