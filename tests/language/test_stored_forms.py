"""Chat models whose weights are not float32: they get the same fit as the float model."""

import functools

import numpy as np
import pytest

import ai_quant
from ai_quant.errors import NothingToQuantizeError
from ai_quant.language.model import LanguageModel
from ai_quant.language.text import Text
from ai_quant.litert.model.source import ModelSource
from tests.support import chat, litert
from tests.support.containers import contents

INT8 = "dynamic_wi8_afp32"
MATRICES = 7 * chat.LAYERS + 1

pytestmark = pytest.mark.usefixtures("little_text")


@functools.cache
def stored_as(recipe, separate_embedder=False):
    return ai_quant.quantize(chat.bundle(separate_embedder), recipe).quantized_model


def buffers_by_type(model):
    found = {}
    for op in litert.ops(model, "FULLY_CONNECTED", "EMBEDDING_LOOKUP"):
        found.setdefault(op.inputs[1].dtype, set()).add(op.inputs[1].buffer)
    return {dtype: len(buffers) for dtype, buffers in found.items()}


@pytest.mark.parametrize(("recipe", "separate_embedder"), [(INT8, False), (INT8, True), ("fp16", False)])
def test_llm_wi4_is_as_good_from_stored_weights_as_from_float(recipe, separate_embedder):
    original, stored = chat.bundle(separate_embedder), stored_as(recipe, separate_embedder)
    result = ai_quant.quantize(stored, "llm_wi4")
    from_float = chat.divergence(original, stored_as("llm_wi4", separate_embedder))
    assert chat.divergence(original, result.quantized_model) < 1.25 * from_float
    decoder, *embedder = contents(result.quantized_model)[2:]
    assert buffers_by_type(decoder)["int4"] == MATRICES  # the tied table is one of them
    assert [buffers_by_type(own) for own in embedder] == [{"int4": 1}] * separate_embedder
    assert result.report.float_bytes == len(stored) and not any("gained" in w for w in result.warnings)
    assert ("the reference is that int8 model" in str(result.report)) == (recipe == INT8)


def test_tune_takes_an_int8_model_and_keeps_the_very_weights_that_it_leaves_int8():
    def int8_weights(container):
        layers = litert.ops(contents(container)[2], "FULLY_CONNECTED")
        return {op.inputs[1].data.tobytes() for op in layers if op.inputs[1].dtype == "int8"}

    stored = stored_as(INT8)
    limit = len(stored) - 2_000
    tuned = ai_quant.tune(stored, max_size=limit).quantized_model
    assert len(tuned) <= limit
    assert int8_weights(tuned) and int8_weights(tuned) < int8_weights(stored)
    from_float = ai_quant.tune(chat.bundle(), max_size=limit).quantized_model
    added = sum(chat.divergence(chat.bundle(), own) for own in (stored, from_float))  # no fit undoes the first
    assert chat.divergence(chat.bundle(), tuned) < added


@pytest.mark.parametrize("recipe", ["auto", "llm_wi8", INT8, "fp16"])
def test_a_recipe_that_cannot_shrink_an_int8_model_names_one_that_can(recipe):
    with pytest.raises(NothingToQuantizeError, match="with int8 weights; for a smaller file use -r llm_wi4"):
        ai_quant.quantize(stored_as(INT8), recipe)


@pytest.mark.parametrize("recipe", ["dynamic_wi4b32_afp32", "weight_only_wi8_asymmetric_afp32"])
def test_the_real_values_of_stored_weights_give_the_predictions_of_litert(recipe):
    stored = ai_quant.quantize(chat.bundle(), recipe, target="cpu", runtime="2.4").quantized_model
    batched = Text(LanguageModel.open(ModelSource.open_whole(stored)), 1 << 30).batched
    tokens = np.arange(5, 25, dtype=np.int32)
    logits = batched.program.run(batched.passage_inputs(tokens))[batched.program.output].reshape(len(tokens), -1)
    actual = logits[chat.PREFILL :] - np.logaddexp.reduce(logits[chat.PREFILL :], 1, keepdims=True)
    expected = chat.log_probabilities(stored, tokens)
    assert (np.exp(expected) * (expected - actual)).sum(1).mean() < 0.1 * chat.divergence(
        chat.bundle(), stored_as("dynamic_wi4b32_afp32")
    )
