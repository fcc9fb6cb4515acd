"""Every way into the product goes through `build`, and so through `ParamsGenerator.plan`."""

import sys

import pytest

import ai_quant
from ai_quant.params_generator import ParamsGenerator
from ai_quant.pipeline import build as pipeline
from tests.support.nets import two_layers

MODEL, DATA = two_layers()


@pytest.fixture
def plans(monkeypatch):
    """The Plans that the pipeline got from `ParamsGenerator.plan`."""
    made, plan = [], ParamsGenerator.plan

    def spy(*arguments):
        result = plan(*arguments)
        if sys._getframe(1).f_code is pipeline.plan.__code__:
            made.append(result)
        return result

    monkeypatch.setattr(ParamsGenerator, "plan", spy)
    return made


@pytest.mark.parametrize("recipe", ["fp16", "static_wi8_ai8", "static_wi8_ai8_best", "auto"])
@pytest.mark.parametrize("function", ["quantize", "explain"])
def test_quantize_and_explain_plan_through_build(plans, function, recipe):
    getattr(ai_quant, function)(MODEL, recipe, DATA)
    assert plans


def test_tune_plans_through_build(plans):
    ai_quant.tune(MODEL, DATA, min_snr=20)
    assert len(plans) > 1
