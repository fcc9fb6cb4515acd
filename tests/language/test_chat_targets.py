"""Chat models for a target: a tied table stays one buffer, and `tune` chooses only what the target runs."""

import pytest

import ai_quant
from ai_quant.errors import TargetError
from tests.support import chat, litert
from tests.support.containers import contents

pytestmark = pytest.mark.usefixtures("little_text")


def table_of(result):
    """The type of the tied table, which must have one buffer."""
    model = result.quantized_model
    decoder = contents(model)[2] if model.startswith(b"LITERTLM") else model
    weights = (op.inputs[1] for op in litert.ops(decoder, "FULLY_CONNECTED", "EMBEDDING_LOOKUP"))
    ((_, dtype),) = {(own.buffer, own.dtype) for own in weights if own.shape[0] == chat.VOCABULARY}
    return dtype


def test_in_a_container_a_tied_table_keeps_its_blocks_on_the_gpu():
    plain, result = (ai_quant.quantize(chat.bundle(), "dynamic_wi4b32_afp32", target=own) for own in (None, "gpu"))
    assert table_of(result) == "int4" and len(result.quantized_model) <= len(plain.quantized_model)
    assert "crashes" not in plain.report.details() + " ".join(result.warnings)


@pytest.mark.parametrize(
    ("recipe", "dtype"),
    [("llm_wi4", "int8"), ("dynamic_wi4b32_afp32", "int8"), ("dynamic_wi4c_afp32", "int4"), ("fp16", "float32")],
)
def test_in_a_lone_decoder_it_takes_the_least_form_that_both_ops_read(recipe, dtype):
    assert table_of(ai_quant.quantize(chat.decoder(), recipe, target="gpu")) == dtype


@pytest.mark.parametrize(("target", "is_lone"), [("gpu", True), ("gpu", False), ("qualcomm", True)])
def test_tune_chooses_and_estimates_only_what_the_target_gets(target, is_lone):
    model = chat.decoder() if is_lone else chat.bundle()
    sizes = [len(ai_quant.quantize(model, f"dynamic_wi{w}_afp32", target=target).quantized_model) for w in ("4c", "8")]
    limit = sum(sizes) // 2
    result = ai_quant.tune(model, max_size=limit, target=target)
    assert 0.9 * limit < len(result.quantized_model) <= limit
    assert not [warning for warning in result.warnings if "block" in warning]
    table = max(result.tuning.layers, key=lambda layer: layer.bytes)
    assert any("blocks" in name for name in table.kl_divergence) == (not is_lone)
    if target == "gpu":
        assert table_of(result) in table.precision
    else:
        assert not any("blocks" in name for layer in result.tuning.layers for name in layer.kl_divergence)


def test_what_litert_lm_does_not_load_on_the_gpu_is_avoided_or_refused():
    result = ai_quant.tune(chat.bundle(), max_size="1MB", target="gpu")
    offered = {name for layer in result.tuning.layers for name in layer.kl_divergence}
    assert "int4 in blocks of 32" in offered and f"int4 in blocks of {chat.WIDTH}" not in offered
    with pytest.raises(TargetError, match="a table of floats"):
        ai_quant.quantize(chat.bundle(), "fp16", target="gpu")


def test_tune_says_so_if_the_target_takes_none_of_its_forms():
    target = {"version": 1, "name": "halves", "extends": "cpu", "weights": ["float16"]}
    with pytest.raises(TargetError, match=r"halves takes the weights of .* in none of tune's forms"):
        ai_quant.tune(chat.decoder(), max_size="1MB", target=target)
