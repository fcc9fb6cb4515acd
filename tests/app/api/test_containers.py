""".litertlm containers, in and out."""

import json
import struct
import subprocess
from pathlib import Path

import pytest

import ai_quant
from ai_quant.errors import DataError, ModelError, NothingToQuantizeError
from ai_quant.litert.model import source
from tests.support import litert, outside, rules
from tests.support.containers import BLOCK, MODEL, TOKENIZER, UUID, container, contents, places
from tests.support.nets import two_layers

FLOAT, DATA = two_layers()
TOKENS = bytes(range(256)) * 70
DECODER, EMBEDDER = "tf_lite_prefill_decode", "tf_lite_embedder"
BUNDLE = container((MODEL, DECODER, FLOAT), (TOKENIZER, None, TOKENS), (MODEL, EMBEDDER, FLOAT))


def alone(recipe, data=None):
    return ai_quant.quantize(FLOAT, recipe, data).quantized_model


def test_each_model_gets_its_recipe_and_all_else_is_kept():
    result = ai_quant.quantize(BUNDLE, {DECODER: "dynamic_wi4b32_afp32", "default": "fp16"})
    written = result.quantized_model
    assert contents(written) == [alone("dynamic_wi4b32_afp32"), TOKENS, alone("fp16")]
    assert litert.worst_snr(FLOAT, contents(written)[2], DATA) > 50
    assert all(begin % BLOCK == 0 for begin, _ in places(written))
    assert written.count(b"!NEW") == 3 and UUID.encode() not in written
    assert (result.report.verdict.status, result.report.quantized_bytes) == ("verified", len(written))
    assert ai_quant.quantize(BUNDLE, json.loads(json.dumps(result.recipe))).quantized_model == written


def test_models_without_a_recipe_or_already_quantized_are_kept_and_a_stray_key_is_named():
    done = alone("dynamic_wi8_afp32")
    bundle = container((MODEL, "a", FLOAT), (MODEL, "b", done), (MODEL, "tf_lite_aux", FLOAT), block=8)
    result = ai_quant.quantize(bundle, dict.fromkeys(["a", "b", "tf_lite_auks"], "dynamic_wi8_afp32"))
    assert contents(result.quantized_model) == [done, done, FLOAT]
    assert 'did you mean "tf_lite_aux"' in result.warnings[0] and "#b: nothing to quantize" in result.warnings[1]
    with pytest.raises(NothingToQuantizeError, match="#b: nothing"):
        ai_quant.quantize(bundle, {"b": "dynamic_wi8_afp32"})
    with pytest.raises(NothingToQuantizeError, match="give one to a, b"):
        ai_quant.quantize(bundle, {"c": "dynamic_wi8_afp32"})


def test_samples_go_to_the_model_that_needs_them(monkeypatch):
    monkeypatch.setattr(source, "_COPY_TO_MEMORY_BYTES", 0)  # as for a large section
    static = alone("static_wi8_ai8", DATA)
    result = ai_quant.quantize(BUNDLE, {EMBEDDER: "static_wi8_ai8", "default": "fp16"}, DATA)
    assert contents(result.quantized_model) == [alone("fp16"), TOKENS, static]
    result = ai_quant.quantize(BUNDLE, "static_wi8_ai8", {DECODER: DATA, EMBEDDER: DATA})
    assert contents(result.quantized_model) == [static, TOKENS, static]
    with pytest.raises(DataError, match="could be for any of"):
        ai_quant.quantize(BUNDLE, "static_wi8_ai8", DATA)


def test_the_commands(cli, folder):
    Path("m.litertlm").write_bytes(BUNDLE)
    Path("map.json").write_text(json.dumps({EMBEDDER: "dynamic_wi8_afp32"}))
    out, _ = cli("--model_file m.litertlm --recipe map.json --output_dir out")
    assert contents(Path("out/m_map.litertlm").read_bytes()) == [FLOAT, TOKENS, alone("dynamic_wi8_afp32")]
    assert "kept as it is: " in out and [p.name for p in Path("out").iterdir()] == ["m_map.litertlm"]
    values, _ = cli("inspect m.litertlm --json")
    assert [section["model_type"] for section in values["sections"]] == [DECODER, None, EMBEDDER]
    assert values["ops"] == {"FULLY_CONNECTED": 4} and sum(values["bytes_by_kind"].values()) == len(BUNDLE)
    values, _ = cli("explain m.litertlm -r map.json --json")
    assert [s["result"] and s["result"]["counts"] for s in values["sections"]] == [None, None, {"dynamic": 2}]
    cli(f"compare m.litertlm#{EMBEDDER} out/m_map.litertlm#2 -d data.npz --min-snr 30")
    assert f"#{DECODER}, #{EMBEDDER}" in cli("compare m.litertlm out/m_map.litertlm", status=2)[1]
    assert "is an input" in cli("quantize m.litertlm#0 -r fp16 -o m.litertlm --force", status=2)[1]


def test_the_quantizer_class(tmp_path):
    quantizer = ai_quant.Quantizer(container((TOKENIZER, None, TOKENS), (MODEL, DECODER, FLOAT)))
    quantizer.load_quantization_recipe({DECODER: "static_wi8_ai8"})
    assert quantizer.need_calibration
    quantizer.quantize(quantizer.calibrate(DATA)).save(tmp_path, "small")
    assert contents((tmp_path / "small.litertlm").read_bytes()) == [TOKENS, alone("static_wi8_ai8", DATA)]
    assert quantizer.validate().available_signature_keys() == ["serving_default"]


def test_damage_is_named_and_leaves_no_file(tmp_path):
    begin, end = places(BUNDLE)[1]
    overlapping = BUNDLE.replace(struct.pack("<Q", begin), struct.pack("<Q", BLOCK + 8), 1)
    second = places(BUNDLE)[2][0]
    for content, message in [
        *((BUNDLE[:size], "truncated") for size in (8, 31, 40, 200, end, len(BUNDLE) - 1)),
        (overlapping, "overlap"),
        (BUNDLE[:8] + b"\2" + BUNDLE[9:], "version 2"),
        (BUNDLE[:second] + bytes(len(BUNDLE) - second), f"#{EMBEDDER}: not a TFLite model"),
    ]:
        with pytest.raises(ModelError, match=message):
            ai_quant.quantize(content, "fp16", output=tmp_path / "out.litertlm")
    assert not list(tmp_path.iterdir())


_MAKERS_BUILD = """
from litert_lm_builder import litertlm_builder as b
builder = b.LitertLmFileBuilder()
builder.add_system_metadata(b.Metadata("count", 7, b.DType.INT32))
builder.add_tflite_model("model.tflite", b.TfLiteModelType.EMBEDDER, backend_constraint="cpu")
builder.add_generic_binary_data("data.npz")
with open("m.litertlm", "wb") as file:
    builder.build(file)
"""
_MAKERS_READ = """
import json, uuid
from litert_quantizer.utils.litertlm_utils import LiteRTLMFile
file = LiteRTLMFile("m_fp16.litertlm")
uuid.UUID(file.get_system_metadata()["uuid"])
for index in range(len(file.sections)):
    open(f"{index}.bin", "wb").write(file.get_section_buffer(index))
print(json.dumps([file.get_system_metadata()["count"], file.get_section_metadata(0)]))
"""


def test_the_makers_tools_write_what_we_read_and_read_what_we_write(cli, folder):
    python = outside.python_with("peer")
    subprocess.run([python, "-c", _MAKERS_BUILD], check=True)
    cli("quantize m.litertlm -r fp16")
    metadata = json.loads(subprocess.run([python, "-c", _MAKERS_READ], check=True, capture_output=True).stdout)
    assert metadata == [7, {"model_type": EMBEDDER, "backend_constraint": "cpu"}]
    assert [Path(f"{index}.bin").read_bytes() for index in (0, 1)] == [alone("fp16"), Path("data.npz").read_bytes()]


_MAKERS_BUILD_THREE = """
from litert_lm_builder import litertlm_builder as b
builder = b.LitertLmFileBuilder()
for kind in (b.TfLiteModelType.PREFILL_DECODE, b.TfLiteModelType.EMBEDDER, b.TfLiteModelType.AUX):
    builder.add_tflite_model("model.tflite", kind)
with open("m.litertlm", "wb") as file:
    builder.build(file)
"""


def test_each_section_gets_the_weights_that_the_peer_gives_it(cli, folder):
    python, flags = outside.python_with("peer"), "--model_file m.litertlm --recipe recipes/map.json --output_dir"
    subprocess.run([python, "-c", _MAKERS_BUILD_THREE], check=True)
    Path("recipes").mkdir()
    Path("recipes/own.json").write_text(json.dumps([rules.dynamic(4)]))
    mapping = {DECODER: "own.json", EMBEDDER: [rules.dynamic(8, regex="fc2")], "default": "dynamic_wi8_afp32"}
    Path("recipes/map.json").write_text(json.dumps(mapping))
    subprocess.run([python, "-m", "litert_quantizer.litert_quantizer", *flags.split(), "peer"], check=True)
    cli(f"{flags} ours")
    ours, peers = (contents(Path(side, "m_map.litertlm").read_bytes()) for side in ("ours", "peer"))
    for own, other in zip(ours, peers, strict=True):
        weights = [[op.inputs[1] for op in litert.ops(model, "FULLY_CONNECTED")] for model in (own, other)]
        assert [(w.dtype, w.data.tobytes()) for w in weights[0]] == [(w.dtype, w.data.tobytes()) for w in weights[1]]
    assert len(set(ours)) == 3
