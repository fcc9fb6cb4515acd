"""The setting `effort` decides how much the searches build and run, and they do nothing twice."""

import numpy as np
import pytest

import ai_quant
from ai_quant.base.children import SPAWN_VARIABLE
from ai_quant.evaluation import evaluator
from ai_quant.recipes.settings import EFFORTS, RECONSTRUCTION_STEPS
from ai_quant.search import candidates, measuring
from tests.support import litert
from tests.support.nets import two_layers


@pytest.fixture
def built(monkeypatch):
    """Collects the recipe of each candidate that a search builds."""
    recipes, finish = [], candidates.finish
    monkeypatch.setattr(
        candidates, "finish", lambda job, planned: recipes.append(planned.recipe) or finish(job, planned)
    )
    return recipes


def reconstructs(recipe):
    return not set(recipe.settings.steps).isdisjoint(RECONSTRUCTION_STEPS)


def best(**settings):
    model, data = two_layers()
    return ai_quant.quantize(model, "static_wi8_ai8", data, recovery="best", **settings)


def test_more_effort_tries_more_recovery_and_is_never_worse(built):
    counts, snrs = [], []
    for effort in EFFORTS:
        built.clear()
        snrs.append(best(effort=effort).report.snr_db)
        assert len({recipe.settings.steps for recipe in built}) == len(built)
        counts.append(sum(map(reconstructs, built)))
    assert 0 == counts[0] < counts[1] < counts[2]
    assert min(np.diff(snrs)) > -0.3  # on other samples than those that chose


@pytest.mark.parametrize("effort", EFFORTS)
def test_tune_meets_its_budget_at_every_effort_and_its_recipe_repeats(built, effort):
    model, data = two_layers()
    result = ai_quant.tune(model, data, min_snr=35, effort=effort)
    assert any(map(reconstructs, built)) == (effort != "quick")
    assert litert.worst_snr(model, result, data, modes=[True]) >= 35
    assert ai_quant.quantize(model, result.recipe, data).quantized_model == result.quantized_model


@pytest.mark.parametrize("effort", ["quick", "normal"])
def test_a_quick_auto_reconstructs_nothing(built, effort):
    model, data = two_layers()
    ai_quant.quantize(model, "auto", data, effort=effort, cpu="dot-product")
    assert any(map(reconstructs, built)) == (effort != "quick")


def test_best_runs_the_float_model_once_unless_its_outputs_are_too_large_to_keep(monkeypatch):
    reruns, running = [], evaluator.running

    def spy(request, extra_bytes):
        reruns.extend([request] * ("once quantized" not in request.name))
        return running(request, extra_bytes)

    monkeypatch.setattr(evaluator, "running", spy)
    kept = best(effort="quick")
    for_verdict = len(reruns)
    assert for_verdict <= 2
    monkeypatch.setattr(measuring, "MAX_OUTPUT_BYTES", 1)
    assert best(effort="quick").report.to_json() == kept.report.to_json()
    assert len(reruns) > 2 * for_verdict + 2


def test_a_search_gives_the_same_bytes_in_spawned_children(monkeypatch):
    forked = best(effort="quick").quantized_model
    monkeypatch.setenv(SPAWN_VARIABLE, "1")
    assert best(effort="quick").quantized_model == forked
