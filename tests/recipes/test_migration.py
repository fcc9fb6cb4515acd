"""What earlier releases stored still opens."""

import json
from pathlib import Path

import pytest

import ai_quant
from ai_quant.errors import RecipeError
from tests.support import rules


@pytest.mark.parametrize(
    ("stored", "current"),
    [("gradient", ["rounding", "bias"]), (["equalize", "bias", "gradient"], ["equalize", "rounding", "bias"])],
)
def test_the_step_gradient_becomes_rounding_and_bias(folder, stored, current):
    retired = {"recovery": stored, "gradient_steps": 50}
    wanted = ai_quant.quantize("model.tflite", [rules.static()], "data.npz", recovery=current)
    Path("old.json").write_text(json.dumps({"version": 1, "rules": [rules.static()], **retired}))
    result = ai_quant.quantize("model.tflite", "old.json", "data.npz")
    assert (result.recipe, result.quantized_model) == (wanted.recipe, wanted.quantized_model)

    job = {"model": "model.tflite", "data": "data.npz", "recipe": "static_wi8_ai8", **retired}
    Path("jobs.json").write_text(json.dumps({"version": 1, "jobs": [job]}))
    ai_quant.run_batch("jobs.json", output="out")
    (written,) = Path("out").glob("*.tflite")
    named = ai_quant.quantize("model.tflite", "static_wi8_ai8", "data.npz", recovery=current)
    assert written.read_bytes() == named.quantized_model


def test_the_option_is_refused_with_the_steps_that_exist(folder):
    with pytest.raises(RecipeError, match="rounding, bias"):
        ai_quant.quantize("model.tflite", "static_wi8_ai8", "data.npz", recovery="gradient")
