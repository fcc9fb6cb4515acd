"""Scripts written for the peer run once their import says ai_quant."""

import json

import numpy as np
import pytest

import ai_quant
from ai_quant import algorithm_manager, calibrator, qtyping, quantizer, recipe, recipe_manager
from ai_quant.litert.model import foreign
from ai_quant.utils import qsv_utils, test_utils, tfl_flatbuffer_utils, tfl_interpreter_utils
from tests.support import litert, rules
from tests.support.nets import two_layers

MODEL, DATA = two_layers()
SAMPLES = {"serving_default": litert.feeds_of(DATA)}
DENSE = qtyping.TFLOperationName.FULLY_CONNECTED


def test_a_subclass_can_override_how_rules_are_added():
    class Narrow(quantizer.Quantizer):
        def add_dynamic_config(self, regex, operation_name, num_bits):
            super().add_dynamic_config(regex, operation_name, num_bits=4)

    narrow = Narrow(MODEL)
    narrow.add_dynamic_config(".*", DENSE, 8)
    assert narrow.get_quantization_recipe()[0]["op_config"]["weight_tensor_config"]["num_bits"] == 4


def test_the_interpreter_takes_the_options_for_delegates():
    interpreter = tfl_interpreter_utils.create_tfl_interpreter(MODEL, True, True, 1, False, True, True)
    outputs = tfl_interpreter_utils.invoke_interpreter_signature(interpreter, SAMPLES["serving_default"][0])
    assert np.allclose(outputs["y0"], litert.run(MODEL, DATA)["y0"][0], atol=1e-5)


def test_calibrate_quantize_validate_save(folder):
    qt = quantizer.Quantizer("model.tflite", recipe.static_wi8_ai8())
    assert qt.need_calibration is True
    with pytest.raises(RuntimeError, match="calibration"):
        qt.quantize()
    first = qt.calibrate({"serving_default": iter(SAMPLES["serving_default"][:3])})
    statistics = qt.calibrate(SAMPLES, first)
    assert type(statistics) is dict and statistics["x"]["min"] == DATA["x"].min() < first["x"]["min"]
    result = qt.quantize(statistics)
    result.save("out", "small")
    assert (folder / "out/small.tflite").read_bytes() == result.quantized_model
    assert json.loads((folder / "out/small_recipe.json").read_text()) == result.recipe == qt.get_quantization_recipe()
    for taken in ("out/small.tflite", "model.tflite"):
        with pytest.raises(ValueError, match=taken):
            result.export_model(taken, overwrite=taken == "model.tflite")
    comparison = qt.validate(SAMPLES, list(quantizer.ValidationErrorMetric), save_folder="out")
    errors = comparison.get_signature_comparison_result()
    assert [set(part) for part in (errors.input_tensors, errors.intermediate_tensors)] == [{"x"}, {"fc1"}]
    expected, actual = (litert.run(model, DATA)["y0"] for model in (MODEL, result))
    assert errors.output_tensors["fc2"]["mse"] == pytest.approx(np.mean((expected - actual) ** 2), rel=1e-3)
    assert errors.constant_tensors["fc1/weights"]["cosine_similarity"] > 0.9999
    assert comparison.get_model_size_reduction()[0] == len(MODEL) - len(result.quantized_model)
    assert "fc1" in json.loads((folder / "out/model_comparison_result_me_input_snr.json").read_text())["results"]


def test_rules_added_one_by_one():
    qt = ai_quant.Quantizer(bytearray(MODEL))
    qt.add_dynamic_config(".*", qtyping.TFLOperationName.ALL_SUPPORTED, 8)
    qt.add_weight_only_config("fc2", DENSE, 4, qtyping.QuantGranularity.TENSORWISE)
    assert not qt.need_calibration and qt.calibrate(SAMPLES) == {}
    assert [op.inputs[0].dtype for op in litert.ops(qt.quantize(), "DEQUANTIZE")] == ["int4"]
    qt.add_weight_only_config("fc2", DENSE, 16, algorithm_key=quantizer.AlgorithmName.FLOAT_CASTING)
    assert [op.inputs[0].dtype for op in litert.ops(qt.quantize(), "DEQUANTIZE")] == ["float16"]
    qt.update_quantization_recipe("fc2", DENSE, algorithm_key="no_quantize")
    qt.add_static_config("fc1", DENSE, 16, 8)
    assert litert.kinds(qt.quantize(qt.calibrate(SAMPLES))) == ["QUANTIZE", DENSE, "DEQUANTIZE", DENSE]
    with pytest.raises(ValueError, match="cannot take this config"):
        qt.add_dynamic_config(".*", "SOFTMAX", 8)


def test_an_earlier_result_is_validated_on_made_up_data():
    earlier = ai_quant.quantize(MODEL, recipe.dynamic_wi4b32_afp32(regex="fc1", operation_name=DENSE)).quantized_model
    qt = quantizer.Quantizer(MODEL, previous_quantized_model=earlier)
    errors = qt.validate().get_all_tensor_results()
    assert errors["fc2/weights"]["mse"] == 0 < errors["fc1/weights"]["mse"] < 1e-3
    assert list(qt.validate(validate_output_tensors_only=True).get_all_tensor_results()) == ["fc2"]


def test_config_policy(tmp_path):
    config = {"compute_precision": "INTEGER", **rules.weights(8, ["TENSORWISE", "CHANNELWISE"], symmetric=[True])}
    (tmp_path / "p.json").write_text(json.dumps({"configs": {"a": config}, "ops_per_config": {"a": [DENSE]}}))
    qt = quantizer.Quantizer(MODEL)
    qt.load_config_policy(tmp_path / "p.json")
    qt.load_quantization_recipe([rules.dynamic(), rules.dynamic(4, regex="fc2")])
    assert [op.inputs[1].dtype for op in litert.ops(qt.quantize())] == ["int8", "int8"]
    with pytest.raises(ValueError, match="policy"):
        qt.add_dynamic_config(".*", DENSE, 4)


def test_configs_round_trip_and_are_checked():
    manager = recipe_manager.RecipeManager()
    manager.load_quantization_recipe(recipe.static_wi8_ai16())
    key, config = manager.get_quantization_configs(DENSE, "any;")
    assert key is quantizer.AlgorithmName.MIN_MAX_UNIFORM_QUANT
    assert qtyping.OpQuantizationConfig.from_dict(json.loads(json.dumps(config.to_dict()))) == config
    assert manager.get_quantization_configs("HARD_SWISH", "any;")[0] == "no_quantize"
    with pytest.raises(ValueError, match="no int16 kernel"):
        algorithm_manager.check_op_quantization_config(key, "HARD_SWISH", config)
    with pytest.raises(ValueError, match="not registered"):
        algorithm_manager.get_quantization_func("float_casting", "ADD", qtyping.QuantizeMode.MATERIALIZE)


def test_calibrator_accumulates_and_takes_another_update(tmp_path):
    observer = calibrator.Calibrator(MODEL)
    for half in (slice(8), slice(8, None)):
        observer.calibrate({"serving_default": SAMPLES["serving_default"][half]}, recipe_manager.RecipeManager())
    observer.save_calibration_result(tmp_path / "s.json")
    assert ai_quant.Statistics.load(tmp_path / "s.json") == ai_quant.calibrate(MODEL, DATA)
    averaging = calibrator.Calibrator(MODEL, qsv_update_func=qsv_utils.moving_average_update)
    averaging.calibrate(DATA["x"][:2])
    first, second = DATA["x"][:2].max((1, 2))
    assert averaging.get_model_qsvs()["x"]["max"] == pytest.approx(0.95 * first + 0.05 * second)


def test_calibration_interpreter_stands_in_for_the_real_one():
    interpreter = calibrator.CalibrationInterpreter(MODEL, calibrator.CalibrationMode.CALIBRATION_PRESERVE_ALL_TENSORS)
    runner = interpreter.get_signature_runner("serving_default")
    outputs = np.stack([runner(x=x)["y0"] for x in DATA["x"]])
    assert litert.snr_db(litert.run(MODEL, DATA)["y0"], outputs) > 99
    assert interpreter.get_calibration_results()["x"]["max"] == DATA["x"].max()
    assert list(runner.get_input_details()) == interpreter.get_signature_list()["serving_default"]["inputs"]


def test_utilities(tmp_path):
    data = tfl_interpreter_utils.create_random_normal_input_data(MODEL, num_samples=8)
    result = ai_quant.quantize(MODEL, "static_wi8_ai8", data)
    sample = data[tfl_interpreter_utils.DEFAULT_SIGNATURE_KEY][0]
    interpreter = tfl_interpreter_utils.create_tfl_interpreter(result.quantized_model, num_threads=1)
    tfl_interpreter_utils.invoke_interpreter_once(interpreter, [sample["x"]])
    output = tfl_interpreter_utils.get_tensor_data(interpreter, interpreter.get_output_details()[0])
    assert litert.snr_db(litert.run(MODEL, [sample])["y0"], output) > 28
    assert tfl_interpreter_utils.get_tensor_name_to_content_map(interpreter)["fc1"].dtype == np.int8
    assert tfl_interpreter_utils.invoke_interpreter_signature(interpreter, sample)["y0"].dtype == np.int8
    assert tfl_interpreter_utils.get_output_tensor_names(MODEL) == ["fc2"]
    tables = tfl_flatbuffer_utils.read_model(MODEL)
    main = tables.subgraphs[0]
    assert tfl_flatbuffer_utils.is_float_model(tables)
    assert tfl_flatbuffer_utils.get_op_scope(main.operators[0], main.tensors) == "fc1;"
    tfl_flatbuffer_utils.write_model(tables, tmp_path / "again.tflite")
    assert (tmp_path / "again.tflite").read_bytes() == MODEL
    assert test_utils.get_path_to_datafile("test_peer_api.py") == __file__


def test_no_call_writes_over_a_file_that_an_earlier_one_read(folder, monkeypatch):
    (folder / "mine_recipe.json").write_text(json.dumps(recipe.static_wi8_ai8()))
    qt, observer = quantizer.Quantizer("model.tflite", "mine_recipe.json"), calibrator.Calibrator("model.tflite")
    statistics = qt.calibrate("data.npz")
    observer.calibrate("data.npz")
    monkeypatch.chdir(folder.parent)
    result = qt.quantize(statistics)
    writers = (lambda path: qt.quantize(statistics, path), lambda path: result.export_model(path, overwrite=True))
    for name in ("model.tflite", "data.npz", "mine_recipe.json"):
        for write in (*writers, *[observer.save_calibration_result] * (name != "mine_recipe.json")):
            with pytest.raises(ValueError, match="is an input"):
                write(folder / name)
    with pytest.raises(ValueError, match="is an input"):
        result.save(folder, "mine", overwrite=True)


def test_a_keras_file_is_converted_once_and_protected(folder, monkeypatch):
    conversions = []
    monkeypatch.setattr(foreign, "convert", lambda model: conversions.append(model) or MODEL)
    (folder / "net.keras").write_bytes(b"weights")
    qt = quantizer.Quantizer("net.keras", recipe.static_wi8_ai8())
    result = qt.quantize(qt.calibrate(SAMPLES))
    qt.validate(save_folder="out")
    interpreter = calibrator.CalibrationInterpreter("net.keras", calibrator.CalibrationMode.CALIBRATION)
    interpreter.get_signature_runner()(x=DATA["x"][0])
    assert len(conversions) == 2 and (folder / "out/net_comparison_result.json").exists()
    for write in (interpreter.save_calibration_result, lambda path: result.export_model(path, overwrite=True)):
        with pytest.raises(ValueError, match="is an input"):
            write("net.keras")
