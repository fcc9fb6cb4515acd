"""The peer's helper modules give the same answers here, and ai_quant can stand in for its imports."""

import importlib
import json
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

import ai_quant
from ai_quant import algorithm_manager, calibrator, default_policy, model_validator, qtyping, quantizer
from ai_quant.algorithm_manager_api import AlgorithmManagerApi
from ai_quant.algorithms.utils import common_utils
from ai_quant.recipes.config import dynamic_config, static_config
from ai_quant.utils import litertlm_utils
from tests.support import containers, litert, outside, processes
from tests.support.nets import two_layers

MODEL, DATA = two_layers()
MIN_MAX = quantizer.AlgorithmName.MIN_MAX_UNIFORM_QUANT


def flat(value):
    return [x for part in value for x in flat(part)] if isinstance(value, list) else [value]


def test_one_script_gives_the_same_answers_under_both(folder):
    sections = (containers.MODEL, "decoder", MODEL), (containers.TOKENIZER, None, b"tokens")
    Path("both.litertlm").write_bytes(containers.container(*sections))
    script = [outside.PROJECT / "tests/support/peer_helpers_script.py", folder]
    answers = []
    for command in ([sys.executable, *script, "--stand-in"], [outside.python_with("peer"), *script]):
        done = subprocess.run(command, env=processes.environment(), capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        answers.append(json.loads(done.stdout.splitlines()[-1]))
    ours, peers = answers
    assert ours.pop("words") == peers.pop("words") and len(peers) > 10
    for name, values in peers.items():
        assert flat(ours[name]) == pytest.approx(flat(values), rel=1e-4), name


def test_standing_in_is_refused_once_the_peer_is_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_quantizer", ModuleType("ai_edge_quantizer"))
    with pytest.raises(ai_quant.AiQuantError, match="imported already"):
        ai_quant.stand_in()
    assert "litert_quantizer" not in sys.modules


@pytest.mark.parametrize("rest", [(False, 1, True), (None, False, 1, True)])
def test_compare_model_takes_its_arguments_with_and_without_compare_fns(rest):
    result = model_validator.compare_model(MODEL, MODEL, DATA, ["mse"], *rest)
    assert result.get_all_tensor_results() == {"fc2": {"mse": 0}}
    assert (
        len(model_validator.compare_model(MODEL, MODEL, DATA, "mse", False, num_threads=1).get_all_tensor_results()) > 1
    )


@pytest.mark.parametrize(("op", "types"), [("INPUT", ["uint8", "float32"]), ("OUTPUT", ["float32", "uint8"])])
def test_a_rule_for_an_op_without_weights_needs_no_weight_config(op, types):
    activations = qtyping.TensorQuantizationConfig(8, False, dtype="UINT")
    qt = quantizer.Quantizer(MODEL)
    qt.update_quantization_recipe(".*", op, qtyping.OpQuantizationConfig(activations, compute_precision="INTEGER"))
    result = qt.quantize(qt.calibrate(DATA))
    assert litert.port_types(result) == types and litert.worst_snr(MODEL, result, DATA) > 35


def test_a_registered_policy_holds_until_the_default_is_back():
    qt = quantizer.Quantizer(MODEL)
    AlgorithmManagerApi().register_config_check_policy(MIN_MAX, {"FULLY_CONNECTED": [dynamic_config(4)]})
    qt.add_dynamic_config(".*", "FULLY_CONNECTED", 4)
    with pytest.raises(ValueError, match="policy does not list"):
        qt.add_dynamic_config(".*", "FULLY_CONNECTED", 8)
    algorithm_manager.register_config_check_policy_func(MIN_MAX, default_policy.DEFAULT_CONFIG_CHECK_POLICY)
    qt.add_dynamic_config(".*", "FULLY_CONNECTED", 8)


def test_a_calibrator_keeps_the_metadata_that_it_loads(folder):
    ai_quant.calibrate(MODEL, DATA).save("first.json", {"camera": "left"})
    observer = calibrator.Calibrator(MODEL)
    observer.load_model_qsvs("first.json")
    observer.calibrate(DATA)
    observer.save_calibration_result("second.json")
    metadata = json.loads(Path("second.json").read_text())["metadata"]
    assert (metadata["camera"], metadata["num_samples_calibrated"]) == ("left", 2 * len(DATA["x"]))


@pytest.mark.parametrize("granularity", ["TENSORWISE", "CHANNELWISE", "BLOCKWISE_32"])
@pytest.mark.parametrize("name", ["naive_min_max_quantize", "octav", "mse"])
def test_each_algorithms_function_gives_what_its_recipe_does(name, granularity):
    module = importlib.import_module(f"ai_quant.algorithms.uniform_quantize.{name}")

    def materialize(op_info, graph_info, tensor_name_to_qsv):
        arguments = op_info, graph_info, tensor_name_to_qsv, module.get_tensor_quant_params
        return common_utils.materialize_standard_op(*arguments, inputs_to_ignore=[2])

    algorithm_manager.register_quantized_op("own", "FULLY_CONNECTED", materialize_func=materialize)
    outputs = []
    for key in ("own", module.ALGORITHM_KEY):
        qt = quantizer.Quantizer(MODEL)
        qt.add_dynamic_config(".*", "FULLY_CONNECTED", 4, granularity, key)
        outputs.append(litert.run(qt.quantize(), DATA)["y0"])
    np.testing.assert_array_equal(*outputs)


@pytest.mark.parametrize("constraint", list(common_utils.OpQuantConstraint)[1:])
def test_constraints_on_scales(constraint):
    fixed = qtyping.UniformQuantParams(8, None, np.float32([0.5]), np.int8([3]))
    seen = []

    def materialize(op_info, graph_info, tensor_name_to_qsv):
        choose = importlib.import_module("ai_quant.algorithms.uniform_quantize.mse").get_tensor_quant_params
        arguments = op_info, graph_info, {"x": {"min": 0, "max": 255}, "fc1": {"min": 0, "max": 510}}
        if constraint.name == "FIXED_OUTPUT_SCALE":
            entries = common_utils.materialize_op_with_output_activation_constraint(*arguments, {8: fixed}, choose)
        else:
            entries = common_utils.materialize_standard_op(*arguments, choose, None, constraint)
        seen.extend([entries[0].consumers[0].parameters.scale.item(), entries[-1].producer.parameters.scale.item()])
        return []

    algorithm_manager.register_quantized_op("own", "FULLY_CONNECTED", materialize_func=materialize)
    qt = quantizer.Quantizer(MODEL)
    qt.update_quantization_recipe("fc1", "FULLY_CONNECTED", static_config(), "own")
    ai_quant.explain(MODEL, qt.get_quantization_recipe(), DATA)
    assert seen[:2] == {1: [1, 1], 2: [2, 2], 3: [1, 0.5]}[constraint.value]


def test_a_container_is_not_written_over_itself(folder):
    Path("one.litertlm").write_bytes(containers.container((containers.MODEL, "decoder", MODEL)))
    with pytest.raises(ValueError, match="is an input"):
        litertlm_utils.LiteRTLMFile("one.litertlm").serialize("one.litertlm", {0: b"x"})
