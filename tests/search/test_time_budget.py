"""A time budget ends searches and fits with their best so far, in a way that the result's recipe repeats."""

import itertools

import pytest

import ai_quant
from ai_quant.base.deadline import Deadline
from ai_quant.errors import OutputError
from ai_quant.pipeline.calibration.channel_statistics import ChannelObserver
from ai_quant.search import auto_search, sensitivity
from ai_quant.search.candidates import Candidates
from tests.support import litert, rules
from tests.support.nets import RELU, Net

INT4 = [rules.static(bits=4)]


def chain():
    net = Net(samples=32)
    hidden = net.feed("x", (4, 16))
    for _ in range(4):
        hidden = net.dense(hidden, 16, activation=RELU)
    return net.model(hidden), net.data


def test_a_fit_that_is_cut_short_records_its_rounds(monkeypatch):
    model, data = chain()
    asked = itertools.count()
    with monkeypatch.context() as patch:
        patch.setattr(Deadline, "has_passed", property(lambda _: next(asked) >= 2))
        result = ai_quant.quantize(model, INT4, data, recovery="rounding", time_budget=60)
    fitted = [any("fitted" in reason for reason in row.reasons) for row in result.report.explanation.real_ops]
    assert fitted == [True, True, False, False] and any("time budget" in warning for warning in result.warnings)
    assert result.recipe["fit_rounds"] == 2 and "time_budget" not in result.recipe
    assert ai_quant.quantize(model, result.recipe, data).quantized_model == result.quantized_model


def test_a_budget_that_is_not_reached_changes_nothing():
    model, data = chain()
    free, bounded = (ai_quant.quantize(model, INT4, data, recovery="best", time_budget=own) for own in (None, 1e6))
    assert (bounded.quantized_model, bounded.recipe) == (free.quantized_model, free.recipe)


@pytest.mark.parametrize("recipe", ["auto", "static_wi8_ai8_best", None])
def test_a_search_without_time_still_gives_a_sound_model(recipe):
    model, data = chain()
    if recipe:
        result = ai_quant.quantize(model, recipe, data, time_budget=1e-6)
    else:
        result = ai_quant.tune(model, data, min_snr=20, time_budget=1e-6)
    assert litert.worst_snr(model, result, data) > 20
    assert not any("fitted" in reason for row in result.report.explanation.ops for reason in row.reasons)
    assert ai_quant.quantize(model, result.recipe, data).quantized_model == result.quantized_model


def test_probes_end_with_the_budget(monkeypatch):
    model, data = chain()
    monkeypatch.setattr(sensitivity, "_rounded", lambda *_: pytest.fail("it probed after its time was up"))
    result = ai_quant.quantize(model, "static_mixed_best", data, time_budget=1e-6)
    assert litert.worst_snr(model, result, data) > 20


def test_a_fit_of_weights_by_error_feedback_is_cut_short_too():
    model, data = chain()
    rule = rules.dynamic(bits=4) | {"algorithm_key": "layerwise_feedback"}
    whole, cut = (ai_quant.quantize(model, [rule], data, time_budget=own) for own in (None, 1e-6))
    assert cut.recipe["fit_rounds"] == 0 and any("time budget" in warning for warning in cut.warnings)
    assert cut.quantized_model != whole.quantized_model and litert.worst_snr(model, cut, data) > 8
    assert ai_quant.quantize(model, cut.recipe, data).quantized_model == cut.quantized_model


def test_auto_times_no_further_mix_once_the_time_is_up(monkeypatch):
    model, data = chain()
    retimings = []
    monkeypatch.setattr(auto_search, "is_slow", lambda *_: True)
    monkeypatch.setattr(auto_search, "retimed", lambda _, problem, __: retimings.append(problem) or problem)
    ai_quant.quantize(model, "auto", data, time_budget=1e-6)
    assert not retimings
    ai_quant.quantize(model, "auto", data)
    assert retimings


def test_explain_says_how_to_search_only_once():
    model, data = chain()
    searched = ai_quant.explain(model, "static_wi8_ai8_best", data)
    assert "whole search" in str(searched) and "whole search" not in str(ai_quant.explain(model, INT4, data))
    assert ai_quant.quantize(model, "static_wi8_ai8_best", data).report.explanation.ops == searched.ops


@pytest.mark.parametrize("recipe", ["auto", "static_wi8_ai8_best"])
def test_the_recipe_that_explain_saves_gives_the_model_without_a_search(recipe, tmp_path, monkeypatch):
    model, data = chain()
    searched = ai_quant.quantize(model, recipe, data)
    ai_quant.explain(model, recipe, data, save_recipe=tmp_path / "found.json")
    monkeypatch.setattr(Candidates, "get", None)
    assert ai_quant.quantize(model, tmp_path / "found.json", data).quantized_model == searched.quantized_model
    with pytest.raises(OutputError, match="already exists"):
        ai_quant.explain(model, recipe, data, save_recipe=tmp_path / "found.json")


@pytest.mark.parametrize("recipe", ["auto", "static_wi8_ai8_best"])
def test_a_search_without_time_collects_no_statistics_for_recovery(recipe, monkeypatch):
    model, data = chain()
    monkeypatch.setattr(ChannelObserver, "add", lambda *_: pytest.fail("it observed after its time was up"))
    assert not ai_quant.quantize(model, recipe, data, time_budget=1e-6).recipe.get("recovery")
