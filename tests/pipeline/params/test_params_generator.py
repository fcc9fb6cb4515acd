"""The planner under the peer's names, and users' own algorithm functions."""

import copy
import dataclasses

import numpy as np
import pytest

import ai_quant
from ai_quant import algorithm_manager, qtyping, recipe_manager
from ai_quant.params_generator import ParamsGenerator
from ai_quant.qtyping import OpToTensorParams, QuantizeMode, TensorTransformationParams
from ai_quant.qtyping import QuantTransformation as Step
from ai_quant.utils import tfl_flatbuffer_utils as flatbuffer_utils
from tests.litert.model.test_model_files import packed
from tests.pipeline.params.test_planning import tied
from tests.support import litert, rules
from tests.support.fast import quantized
from tests.support.nets import Net, two_layers

MODEL, DATA = two_layers()
DENSE = qtyping.TFLOperationName.FULLY_CONNECTED


def generate(model, recipe, qsvs=None, **options):
    manager = recipe_manager.RecipeManager()
    manager.load_quantization_recipe(recipe)
    return ParamsGenerator(model, **options).generate_quantization_parameters(manager, qsvs)


def steps(entry):
    uses = [entry.producer, *(entry.consumers or ())]
    return [use and (use.subgraph_op_id, *(step.name for step in use.transformations)) for use in uses]


@pytest.mark.parametrize(
    ("recipe", "step", "dtype"),
    [
        ("dynamic_wi8_afp32", "QUANTIZE_TENSOR", np.int8),
        ("weight_only_wi4_afp32", "ADD_DEQUANTIZE", np.int8),
        ("fp16", "ADD_DEQUANTIZE", np.float16),
    ],
)
def test_weight_recipes(recipe, step, dtype):
    results = generate(MODEL, recipe)
    assert steps(results["x"]) == [(-1, "NO_QUANTIZE"), (0, "NO_QUANTIZE")]
    assert steps(results["fc2/weights"]) == [None, (1, step)]
    assert steps(results["fc2/bias"]) == [None, (1, "NO_QUANTIZE")]
    assert results["fc2/weights"].consumers[0].parameters.quantized_data.dtype == dtype


def test_static_recipe_gives_the_parameters_that_quantize_writes():
    results = generate(MODEL, "static_wi8_ai8", dict(ai_quant.calibrate(MODEL, DATA)))
    assert steps(results["x"]) == [(-1, "ADD_DEQUANTIZE"), (0, "ADD_QUANTIZE")]
    assert steps(results["fc2"]) == [(1, "ADD_DEQUANTIZE"), (-1, "ADD_QUANTIZE")]
    assert results["fc1"].producer.parameters == results["fc1"].consumers[0].parameters
    for tensor in litert.ops(quantized(MODEL, "static_wi8_ai8", DATA))[1].inputs:
        parameters = results[tensor.name].consumers[0].parameters
        assert (tuple(parameters.scale.ravel()), tuple(parameters.zero_point.ravel())) == tensor.qparams
        assert tensor.data is None or parameters.quantized_data.tobytes() == tensor.data.tobytes()


PERCENTILE = rules.static()
PERCENTILE["op_config"]["activation_tensor_config"] |= {"range_method": "percentile", "percentile": 90}


@pytest.mark.parametrize(
    "recipe",
    [
        {"rules": [rules.static()], "overrides": {"fc1": {"scale": 0.5, "zero_point": 3}}},
        {"rules": [rules.static()], "overrides": {"fc2/weights": {"scale": 0.25}}},
        {"rules": [rules.static()], "bias_scale_factor": 2, "export_only": True},
        {"rules": [rules.static(), rules.static(16) | {"after": "fc1"}]},
        {"rules": [rules.dynamic()], "target": {"version": 1, "name": "npu", "granularities": ["tensor"]}},
        {"rules": [PERCENTILE]},
    ],
    ids=["activation override", "weight override", "bias factor", "after", "target", "range method"],
)
def test_it_agrees_with_the_written_file_under_settings(recipe):
    recipe = {"version": 1, **recipe}
    qsvs = dict(ai_quant.calibrate(MODEL, DATA, recipe))
    results = generate(MODEL, recipe, qsvs)
    assert results != generate(MODEL, [rules.dynamic() if "target" in recipe else rules.static()], qsvs)
    layers = [
        op
        for op in litert.ops(ai_quant.quantize(MODEL, recipe, DATA, allow_inaccurate=True))
        if op.kind == "FULLY_CONNECTED"
    ]
    assert len(layers) == 2
    for layer, names in zip(
        layers, (("x", "fc1/weights", "fc1/bias"), ("fc1", "fc2/weights", "fc2/bias")), strict=True
    ):
        for tensor, name in zip(layer.inputs, names, strict=True):
            planned = results[name].consumers[0].parameters
            assert tensor.scale == (tuple(planned.scale.ravel()) if planned else ())


def test_overrides_can_stand_for_calibration():
    overrides = {name: {"scale": 0.5} for name in ("x", "fc1", "fc2")}
    results = generate(MODEL, {"version": 1, "rules": [rules.static()], "overrides": overrides})
    assert results["fc1"].producer.parameters.scale == 0.5


@pytest.mark.parametrize(
    "setting", [{"recovery": ["bias"]}, {"masks": "everywhere"}, {"rewrites": "all"}, {"adjust_convolutions": True}]
)
def test_it_names_the_settings_that_only_quantize_applies(setting):
    with pytest.warns(ai_quant.QuantizationWarning, match=f"does not apply {next(iter(setting))};"):
        generate(MODEL, {"version": 1, "rules": [rules.dynamic()], **setting})


def test_the_answer_of_a_managers_subclass_wins():
    class Sparing(recipe_manager.RecipeManager):
        def get_quantization_configs(self, name, scope):
            return super().get_quantization_configs("INPUT" if scope == "fc2;" else name, scope)

    manager = Sparing()
    manager.load_quantization_recipe("dynamic_wi8_afp32")
    results = ParamsGenerator(MODEL).generate_quantization_parameters(manager)
    assert [steps(results[f"{name}/weights"])[1][1] for name in ("fc1", "fc2")] == ["QUANTIZE_TENSOR", "NO_QUANTIZE"]


def test_it_takes_a_path_bytes_or_tables_and_changes_nothing(tmp_path):
    (tmp_path / "m.tflite").write_bytes(MODEL)
    tables, qsvs = litert.tables(MODEL), dict(ai_quant.calibrate(MODEL, DATA))
    before = packed(tables), repr(qsvs)
    manager, generator = recipe_manager.RecipeManager(), ParamsGenerator(tables)
    manager.load_quantization_recipe("static_wi8_ai16")
    first = copy.deepcopy(generator.generate_quantization_parameters(manager, qsvs))
    assert first == generator.generate_quantization_parameters(manager, qsvs) == generator.model_quant_results
    for model in (MODEL, bytearray(MODEL), str(tmp_path / "m.tflite")):
        assert generate(model, "static_wi8_ai16", qsvs) == first != generate(model, "static_wi8_ai8", qsvs)
    assert (packed(tables), repr(qsvs)) == before
    assert generator.flatbuffer_model is tables
    assert [tensor.name for tensor in generator.buffer_to_tensors[1]] == [b"fc1/weights"]


def test_it_asks_the_manager_about_each_op_then_input_and_output():
    asked = []

    class Spy(recipe_manager.RecipeManager):
        def get_quantization_configs(self, name, scope):
            asked.append((name, scope))
            return super().get_quantization_configs(name, scope)

    ParamsGenerator(MODEL).generate_quantization_parameters(Spy())
    assert asked == [(DENSE, "fc1;"), (DENSE, "fc2;"), ("INPUT", "x;"), ("OUTPUT", "fc2;")]


def test_unknown_ops_are_left_alone_and_absent_operands_skipped():
    net = Net()
    hidden = net.op("CUSTOM", net.dense(net.feed("x", (1, 8)), bias=None), custom_code="Mine", shapes=[(1, 8)])
    results = generate(net.model(hidden), "static_wi8_ai8", {"x": {"min": 0, "max": 1}, "dense": {"min": -1, "max": 1}})
    assert steps(results["dense"]) == [(0, "ADD_DEQUANTIZE"), (1, "NO_QUANTIZE")]
    assert set(results) == {"x", "dense", "dense/weights", "custom"}


@pytest.mark.parametrize("qsvs", [None, {}])
def test_a_static_recipe_needs_statistics(qsvs):
    with pytest.raises(RuntimeError, match="needs calibration"):
        generate(MODEL, "static_wi8_ai8", qsvs)


def test_strict_mode():
    recipe = [rules.dynamic(), rules.skip("fc2")]
    with pytest.raises(RuntimeError, match='"w1" and "w2"'):
        generate(tied(same_tensor=False)[0], recipe)
    assert steps(generate(tied(same_tensor=False)[0], recipe, strict=False)["w2"]) == [None, (1, "NO_QUANTIZE")]
    with pytest.raises(ValueError, match="already quantized"):
        ParamsGenerator(quantized(MODEL, "dynamic_wi8_afp32"))
    tables = litert.tables(MODEL)
    tables.subgraphs[0].tensors[3].name = b"fc2"
    with pytest.raises(ValueError, match='"fc2" is not unique'):
        ParamsGenerator(tables)
    assert {"fc2", "fc2#3"} < set(generate(tables, recipe, strict=False))
    result = ai_quant.quantize(packed(tables), [rules.dynamic(), rules.dynamic(4, regex="fc2#3;")])
    assert [(op.outputs[0].name, op.inputs[1].dtype) for op in litert.ops(result)] == [
        ("fc2#3", "int4"),
        ("fc2", "int8"),
    ]


def test_a_second_producer_is_an_error():
    tables = litert.tables(MODEL)
    tables.subgraphs[0].operators.append(tables.subgraphs[0].operators[0])
    with pytest.raises(RuntimeError, match='"fc1" has more than one producer'):
        generate(tables, "fp16")
    claim = [TensorTransformationParams("x", OpToTensorParams(0, [Step.NO_QUANTIZE]))]
    algorithm_manager.register_quantized_op("mine", DENSE, materialize_func=lambda *arguments: claim)
    with pytest.raises(RuntimeError, match='"x" has more than one producer'):
        generate(MODEL, [rules.dynamic() | {"algorithm_key": "mine"}])


def coarse(op_info, graph_info, tensor_name_to_qsv, tensor_quant_params_cache=None):
    """Weights in steps of 1/64."""
    tensor = graph_info.subgraph_tensors[op_info.op.inputs[1]]
    codes = np.rint(flatbuffer_utils.get_tensor_data(tensor, graph_info.buffers) * 64).astype(np.int8)
    parameters = qtyping.UniformQuantParams(8, None, np.array([1 / 64]), np.array([0]), quantized_data=codes)
    use = OpToTensorParams(op_info.subgraph_op_index, [Step.QUANTIZE_TENSOR], parameters)
    return [TensorTransformationParams(flatbuffer_utils.get_tensor_name(tensor), consumers=[use])]


@pytest.mark.parametrize(
    "function", [coarse, lambda op, graph, qsvs: coarse(op, graph, qsvs)], ids=["keywords", "positions"]
)
@pytest.mark.parametrize("key", ["mine", rules.MIN_MAX])
def test_a_registered_function_plans_its_op(function, key):
    algorithm_manager.register_quantized_op(key, DENSE, None, None, function)
    assert algorithm_manager.get_quantization_func(key, DENSE, QuantizeMode.MATERIALIZE) is function
    recipe = [rules.dynamic() | {"algorithm_key": key}]
    assert generate(MODEL, recipe)["fc1/weights"].consumers[0].parameters.scale == 1 / 64
    result = ai_quant.quantize(MODEL, recipe)
    assert {op.inputs[1].scale for op in litert.ops(result)} == {(1 / 64,)}
    assert litert.worst_snr(MODEL, result, DATA) > 22
    assert len({op.inputs[1].buffer for op in litert.ops(ai_quant.quantize(tied(False)[0], recipe, strict=True))}) == 1


@pytest.mark.parametrize(
    "recipe", [rules.static(), rules.weight_only(4), rules.dynamic(4, "BLOCKWISE_32"), rules.fp16()]
)
def test_a_registered_function_can_wrap_the_builtin_one(recipe):
    key = recipe["algorithm_key"]
    for op in algorithm_manager.get_supported_ops(key):
        functions = (algorithm_manager.get_quantization_func(key, op, mode) for mode in QuantizeMode)
        algorithm_manager.register_quantized_op("wrapped", op, algorithm_manager.get_init_qsv_func(key, op), *functions)
    wrapped = ai_quant.quantize(MODEL, [recipe | {"algorithm_key": "wrapped"}], DATA)
    assert litert.worst_snr(quantized(MODEL, [recipe], DATA), wrapped, DATA) > 99
    assert litert.port_types(wrapped) == litert.port_types(quantized(MODEL, [recipe], DATA))


def test_a_registered_function_gets_the_statistics_that_it_gathers():
    seen = []

    def calibrate(op, graph_info, contents):
        return {"x": {"energy": float(np.sum(contents["x"] ** 2))}} if "x" in contents else {}

    def materialize(op_info, graph_info, tensor_name_to_qsv):
        seen.append(tensor_name_to_qsv.get("x"))
        builtin = algorithm_manager.get_quantization_func(rules.MIN_MAX, DENSE, QuantizeMode.MATERIALIZE)
        return builtin(op_info, graph_info, tensor_name_to_qsv)

    def add(old, new):
        return {"energy": old["energy"] + new["energy"]}

    algorithm_manager.register_quantized_op("mine", DENSE, None, calibrate, materialize, add)
    ai_quant.quantize(MODEL, [rules.static() | {"algorithm_key": "mine"}], DATA)
    assert seen[0]["energy"] == pytest.approx(np.sum(DATA["x"] ** 2))


def test_parameters_that_do_not_fit_are_named():
    def wrong(*arguments):
        (entry,) = coarse(*arguments)
        use = entry.consumers[0]
        broken = dataclasses.replace(use.parameters, quantized_data=np.zeros(3))
        return [dataclasses.replace(entry, consumers=[dataclasses.replace(use, parameters=broken)])]

    algorithm_manager.register_quantized_op("mine", DENSE, materialize_func=wrong)
    with pytest.raises(RuntimeError, match='"fc1/weights" do not fit'):
        ai_quant.quantize(MODEL, [rules.dynamic() | {"algorithm_key": "mine"}])
