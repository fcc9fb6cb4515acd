"""Hugging Face checkpoints as models. Stand-ins play the exporter's libraries, which take a minute to start."""

import gc
import json
import os
import sys
import tempfile
import types
from pathlib import Path

import jinja2
import pytest

import ai_quant
from ai_quant.app.cli import outcome
from ai_quant.errors import DataError, ModelError, OutputError, RecipeError
from ai_quant.language import chat as runtime_chat
from ai_quant.litert.model import checkpoint
from ai_quant.litert.model.exporter import PARTS_TO_TEXT
from tests.support import chat
from tests.support.containers import UUID, contents

INT8 = "dynamic_wi8_afp32"
TRANSFORMERS = """
import json, pathlib, types
class AutoConfig:
    def from_pretrained(path, trust_remote_code):
        config = json.loads(pathlib.Path(path, "config.json").read_text())
        if "auto_map" in config and not trust_remote_code:
            raise ValueError("It has custom code.\\nPlease pass the argument `trust_remote_code=True`.")
        return types.SimpleNamespace(get_text_config=lambda: types.SimpleNamespace(**config))
class AutoTokenizer:
    def from_pretrained(path, trust_remote_code):
        return types.SimpleNamespace(chat_template=None)
"""
EXPORT = f"""
import json, os, pathlib, uuid
def export(path, folder, **options):
    with open("exports.jsonl", "a") as log:
        print(json.dumps(dict(options, offline=os.environ["HF_HUB_OFFLINE"])), file=log)
    content = pathlib.Path(path, "model.safetensors").read_bytes()
    if not content:
        raise RuntimeError("header too small")
    pathlib.Path(folder, "model.litertlm").write_bytes(content.replace(b"{UUID}", str(uuid.uuid4()).encode()))
"""


@pytest.fixture
def saved(folder, monkeypatch):
    """The folder of a checkpoint, whose weights the stand-in takes for the container."""
    exporter = folder / "libraries/litert_torch/generative/export_hf/export.py"
    exporter.parent.mkdir(parents=True)
    exporter.write_text(EXPORT)
    (folder / "libraries/litert_torch/__init__.py").touch()
    (folder / "libraries/transformers.py").write_text(TRANSFORMERS)
    (folder / "libraries/tensorflow.py").touch()
    monkeypatch.syspath_prepend(folder / "libraries")
    monkeypatch.setattr(runtime_chat, "is_installed", lambda: False)  # it may report its use over the network
    path = Path("models/Tiny-0.1B")
    path.mkdir(parents=True)
    (path / "config.json").write_text('{"max_position_embeddings": 2048}')
    (path / "model.safetensors").write_bytes(chat.bundle())
    return path


def exports():
    log = Path("exports.jsonl")
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def test_a_folder_and_a_name_give_the_same_bytes_under_their_own_names(saved, folder, monkeypatch):
    asked = []

    def snapshot_download(name, **options):
        asked.append((name, options["revision"]))
        return str(saved)

    monkeypatch.setitem(sys.modules, "huggingface_hub", types.SimpleNamespace(snapshot_download=snapshot_download))
    for model in (f"{saved}{os.sep}", "hf:maker/Tiny-0.1B@v2"):
        assert outcome.run(["quantize", model, "-r", INT8], False).status == 0
    written = Path(f"models/Tiny-0.1B_{INT8}.litertlm").read_bytes()
    assert written == Path(f"Tiny-0.1B_{INT8}.litertlm").read_bytes() and asked == [("maker/Tiny-0.1B", "v2")]
    assert contents(written) == contents(ai_quant.quantize(chat.bundle(), INT8).quantized_model)
    wanted = {"trust_remote_code": False, "quantization_recipe": "none", "cache_length": 2048, "offline": "1"}
    assert exports()[0].items() >= wanted.items()


def test_the_export_is_gone_afterwards_and_a_lost_encoder_is_named(saved, folder, monkeypatch):
    (saved / "config.json").write_text('{"vision_config": {"layers": 1}}')
    (folder / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder / "temporary"))
    report = ai_quant.quantize(saved / "model.safetensors", INT8, output="small.litertlm").report
    assert "its vision encoder is left out" in report.warnings[0] and report.model == str(saved / "model.safetensors")
    gc.collect()
    assert not list((folder / "temporary").rglob("*.litertlm"))


def test_a_batch_exports_once_for_all_recipes_and_runs(saved):
    for _ in range(2):
        assert outcome.run(["batch", "models", "-r", INT8, "-r", "fp16", "-o", "out"], False).status == 0
    assert sorted(path.name for path in Path("out").glob("Tiny*.litertlm")) == [
        f"Tiny-0.1B_{INT8}.litertlm",
        "Tiny-0.1B_fp16.litertlm",
    ]
    assert len(exports()) == 1


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"recipe": "llm_wi5"}, RecipeError),
        ({"data": "absent.txt"}, DataError),
        ({"output": "small.tflite"}, OutputError),
        ({"output": "models/Tiny-0.1B/model.safetensors", "overwrite": True}, OutputError),
    ],
)
def test_mistakes_in_the_call_show_before_the_export(saved, options, error):
    with pytest.raises(error):
        ai_quant.quantize(saved, **options)
    assert not exports()


def index_of(shard):
    return json.dumps({"weight_map": {"a": shard}})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model.safetensors": None, "pytorch_model.bin": ""}, "can run code"),
        ({"model.safetensors": None, "model.safetensors.index.json": index_of("a.bin"), "a.bin": ""}, "can run code"),
        ({"model.safetensors": None, "model.safetensors.index.json": index_of("a.safetensors")}, "a.safetensors"),
        ({"config.json": '{"transformers_weights": "a.bin"}', "a.bin": ""}, "can run code"),
        ({"config.json": '{"auto_map": {}}'}, "needs code of its own, which ai_quant never runs"),
        ({"config.json": '{"quantization_config": {"bits": 4}}'}, "another tool has quantized it"),
        ({"config.json": "[]"}, "no JSON object"),
        ({"config.json": None, "adapter_config.json": "{}"}, "merge it into its model"),
        ({"model.safetensors": ""}, r"litert-torch cannot export it \(header too small\)"),
    ],
)
def test_a_checkpoint_that_is_unsafe_or_not_whole_is_refused(saved, files, message):
    for name, content in files.items():
        (saved / name).unlink() if content is None else (saved / name).write_text(content)
    with pytest.raises(ModelError, match=message):
        ai_quant.inspect(saved)


@pytest.mark.parametrize("model", ["models/Tiny-0.1B", "hf:maker/name"])
def test_without_the_extra_the_error_names_it(saved, monkeypatch, model):
    monkeypatch.setattr(checkpoint, "_LIBRARIES", ("absent_library",))
    with pytest.raises(ModelError, match=r'pip install "ai-quant\[hf\]"'):
        ai_quant.quantize(model)


def test_the_mended_template_joins_parts_of_text_and_leaves_all_else():
    template = jinja2.Template(PARTS_TO_TEXT + "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}")
    given = ["a", [{"type": "text", "text": "b"}, {"type": "text", "text": "c"}], None, [{"type": "image"}]]
    rendered = template.render(messages=[{"role": "u", "content": content} for content in given])
    assert rendered == "u:a;u:bc;u:None;u:[{'type': 'image'}];"
