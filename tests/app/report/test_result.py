"""A result keeps its model when it is copied, pickled or sent between processes."""

import copy
import gc
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

import ai_quant
from ai_quant.errors import ModelError
from tests.support import containers
from tests.support.nets import two_layers

pytestmark = pytest.mark.usefixtures("folder")
MAKERS = {
    "quantize": lambda: ai_quant.quantize("model.tflite", "static_wi8_ai8", "data.npz"),
    "named": lambda: ai_quant.quantize("model.tflite", "fp16", output="named.tflite"),
    "tune": lambda: ai_quant.tune("model.tflite", "data.npz", min_snr=20),
    "container": lambda: ai_quant.quantize(containers.container((containers.MODEL, "one", two_layers()[0])), "fp16"),
    "Quantizer": lambda: ai_quant.Quantizer("model.tflite", "dynamic_wi8_afp32").quantize(),
}


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickled])
@pytest.mark.parametrize("maker", MAKERS)
def test_a_copy_outlives_its_original(maker, duplicate):
    result = MAKERS[maker]()
    content, text, first_path = result.quantized_model, repr(result), result.path
    other = duplicate(result)
    del result
    gc.collect()
    other.export_model("exported")
    assert Path("exported").read_bytes() == other.path.read_bytes() == content and repr(other) == text
    second_path = other.path
    del other
    gc.collect()
    assert first_path.exists() == second_path.exists() == (maker == "named")


def test_what_the_other_functions_return_can_be_pickled():
    result = MAKERS["quantize"]()
    values = [
        ai_quant.compare("model.tflite", result, "data.npz", layers=True),
        ai_quant.calibrate("model.tflite", "data.npz", "llm_wi4"),
        ai_quant.explain("model.tflite", "fp16"),
        ai_quant.inspect("model.tflite"),
    ]
    for value in values:
        assert repr(pickled(value)) == repr(value)


@pytest.mark.parametrize("method", [m for m in ("fork", "spawn") if m in multiprocessing.get_all_start_methods()])
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_process_pool_returns_results_and_errors(method):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        result = pool.submit(ai_quant.quantize, "model.tflite", "fp16").result()
        assert isinstance(pool.submit(ai_quant.quantize, "absent.tflite").exception(), ModelError)
    assert result.quantized_model == ai_quant.quantize("model.tflite", "fp16").quantized_model


def test_a_file_that_was_removed_is_named_and_the_destination_is_not():
    result = MAKERS["named"]()
    result.path.unlink()
    for use in (lambda: result.export_model("new"), lambda: result.save(".", "new"), lambda: result.quantized_model):
        with pytest.raises(ModelError, match=r"named\.tflite: the file of this result has gone"):
            use()
    assert not list(Path().glob("*new*"))
