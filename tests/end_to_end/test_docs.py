"""The manual: its examples run, its links lead somewhere, and its references leave nothing out."""

import dataclasses
import inspect
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import tomli
from jsonschema import Draft202012Validator

import ai_quant
from ai_quant.algorithms.registry import AlgorithmName
from ai_quant.app.cli.main import main
from ai_quant.base.jsonc import read_json
from ai_quant.litert.targets import files
from ai_quant.litert.targets.facts import FACTS
from ai_quant.litert.targets.workarounds import WORKAROUNDS
from ai_quant.recipes import config, library, qdq, quant_spec
from ai_quant.recipes.settings import RECOVERY_STEPS, Settings
from tests.support.custom_kernel import build_library, custom_net
from tests.support.outside import PROJECT

DOCS = PROJECT / "docs"
PAGES = [*sorted(PROJECT.glob("*.md")), PROJECT / "third_party/README.md", *sorted(DOCS.glob("*.md"))]
# The examples of the other pages need large models, or the reader's own data.
RUNNABLE = (
    *("api", "choosing-a-recipe", "custom-ops", "diagnosis", "migrating"),
    *("overrides", "qdq", "recipes", "methods", "targets"),
)
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def page(name):
    return (DOCS / f"{name}.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    assert main(["demo", "-o", str(folder)]) == 0
    return folder


@pytest.mark.parametrize("name", RUNNABLE)
def test_the_examples_run(name, demo, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(shutil.copytree(demo, tmp_path / "demo"))
    if name == "custom-ops":
        build_library("ops.so")
        Path("custom.tflite").write_bytes((net := custom_net()).content)
        np.savez("custom.npz", **net.data)
    blocks = BLOCK.findall(page(name))
    assert blocks
    for language, code in blocks:
        if language == "python":
            exec(compile(code, f"{name}.md", "exec"), {})
        elif language == "jsonc":
            (path := Path(code.splitlines()[0].removeprefix("// "))).write_text(code)
            if path.name not in ("overrides.json", "my_npu.json"):
                library.load_sections(path)
                Draft202012Validator(json.loads(cli("recipes --schema")[0])).validate(read_json(path))
        else:
            assert language == "sh"
            for line in code.splitlines():
                program, *words = shlex.split(line.partition(" > ")[0], comments=True)
                assert program == "ai-quant"
                cli(words, status=int(line.endswith("# exits with 1")))


@pytest.mark.parametrize("path", PAGES, ids=lambda path: str(path.relative_to(PROJECT)))
def test_each_link_leads_somewhere(path):
    def prose(file):
        return BLOCK.sub("", file.read_text(encoding="utf-8"))

    def exists(link):
        file, _, anchor = link.partition("#")
        if not (target := path.parent / (file or path.name)).exists() or not anchor:
            return target.exists()
        headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
        return anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

    assert not [link for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(path)) if not exists(link)]


def field_names(*classes):
    return [field.name for parsed in classes for field in dataclasses.fields(parsed)]


def expanded(word):
    """As a shell expands braces."""
    if not (braces := re.search(r"\{([\w,]+)\}", word)):
        return [word]
    return [name for part in braces[1].split(",") for name in expanded(word.replace(braces[0], part, 1))]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("recipes", library.builtin_names()),
        ("methods", [*set(AlgorithmName) - {"no_quantize"}, *RECOVERY_STEPS]),
        ("recipes", field_names(Settings, config.OpQuantizationConfig, config.TensorQuantizationConfig)),
        ("qdq", field_names(qdq.QdqOptions)),
        ("overrides", quant_spec.SPEC_KEYS),
        ("targets", [*files.builtin_targets(), *set(files.KEYS) - {"$schema"}, *FACTS, *WORKAROUNDS]),
        ("api", ai_quant.__all__),
        ("architecture", [f"{path.parent.name}/" for path in PROJECT.glob("ai_quant/*/__init__.py")]),
    ],
)
def test_the_reference_is_complete(name, words):
    quoted = re.findall(r"`([^`(]+)[^`]*`", BLOCK.sub("", page(name)))
    assert not set(words) - {word for text in quoted for word in expanded(text)}


def test_the_signatures_are_those_of_the_functions():
    shown = re.findall(r"^\| `(\w+)\((\w*model.*?)\)` \|", page("api"), re.MULTILINE)
    assert len(shown) >= 5
    for name, arguments in shown:
        parameters = list(inspect.signature(getattr(ai_quant, name)).parameters)
        assert re.findall(r"(?:^|, )\**(\w+)", arguments) == parameters


def test_each_dependency_has_its_notice():
    required = tomli.loads((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"]
    notices = (PROJECT / "third_party/README.md").read_text()
    assert not [line for line in required if f"| {re.split('[<>=;]', line)[0]} |" not in notices]
