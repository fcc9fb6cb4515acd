"""Find a recipe, given as a built-in name, a path or JSON values."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ai_quant.algorithms.registry import AlgorithmName
from ai_quant.base.fields import Fields, resembles
from ai_quant.base.files import PathLike
from ai_quant.base.jsonc import read_json, read_packaged_json
from ai_quant.errors import RecipeError, suggest
from ai_quant.recipes.config import BLOCK_SIZES, dynamic_config
from ai_quant.recipes.parsing import RULE_KEYS, parse_rules
from ai_quant.recipes.rules import ALL_OPS, Policy, Recipe, Rule
from ai_quant.recipes.settings import FORMAT_VERSION, Settings

RecipeLike = Recipe | PathLike | Sequence[Mapping[str, Any]] | Mapping[str, Any]
Found = tuple[Any, str, Path | None]  # the JSON values of a recipe, its name in messages, and the folder of its file

AUTO = "auto"
DEFAULT_SECTION = "default"
MAX_NESTING = 8
AUTO_DESCRIPTION = "Float inputs and outputs. Static int8 with data; otherwise dynamic or weight-only, per op."

# A wheel has the JSON files beside this module, and a checkout has them at its top.
_PACKAGED = Path(__file__).parent / "builtin"
_FOLDER = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2] / "recipes"
_UNNAMED = "the recipe"
_SUFFIX = re.compile(r"(_recipe)?(\.json)?$")
_ALIASES = {
    "default_a8w8": "static_wi8_ai8",
    "default_a16w8": "static_wi8_ai16",
    "default_af32w8float": "weight_only_wi8_asymmetric_afp32",
    "default_af32w4float": "weight_only_wi4_asymmetric_afp32",
    "dynamic_wi4_afp32_hadamard": "dynamic_wi4c_hr_afp32",
    "dynamic_wi8_afp32_hadamard": "dynamic_wi8c_hr_afp32",
    "dynamic_wi8_afp32_litertlm": "dynamic_wi8_afp32",
}
_GRANULARITIES = {"c": "CHANNELWISE", "c_hr": "CHANNELWISE", **{f"b{n}": f"BLOCKWISE_{n}" for n in BLOCK_SIZES}}
DYNAMIC_FAMILY = {f"dynamic_wi{bits}{code}_afp32": (bits, code) for bits in (8, 4, 2) for code in _GRANULARITIES}
_GEMMA_FAMILY = {
    "gemma4_mixed48": "c",
    "gemma4_mixed48_hr": "c_hr",
    "gemma4_mixed48_b32": "b32",
    "gemma4_mixed48_b64": "b64",
}


def builtin_names() -> list[str]:
    return [AUTO, *sorted(path.stem for path in _FOLDER.glob("*.json")), *DYNAMIC_FAMILY, *_GEMMA_FAMILY, *_ALIASES]


def builtin_json(name: str) -> Any:
    """Return a built-in recipe as JSON values."""
    if name == AUTO:
        return {"version": FORMAT_VERSION, "description": AUTO_DESCRIPTION, "rules": AUTO}
    if name in DYNAMIC_FAMILY:
        return [_dynamic_rule(*DYNAMIC_FAMILY[name])]
    if name in _GEMMA_FAMILY:
        code = _GEMMA_FAMILY[name]
        lookups = [_dynamic_rule(4, code, "EMBEDDING_LOOKUP")]
        layers = [_dynamic_rule(4, code, "FULLY_CONNECTED"), _dynamic_rule(8, "c", "FULLY_CONNECTED", "per_layer")]
        return {"tf_lite_embedder": lookups, "tf_lite_per_layer_embedder": lookups, "tf_lite_prefill_decode": layers}
    return builtin_json(_ALIASES[name]) if name in _ALIASES else read_packaged_json(_FOLDER / f"{name}.json")


def _dynamic_rule(bits: int, code: str, operation: str = ALL_OPS, regex: str = ".*") -> dict[str, Any]:
    granularity = _GRANULARITIES[code]
    if code.endswith("_hr"):
        algorithm = AlgorithmName.DECOMPOSED_HADAMARD_ROTATION
        why = f"Dynamic int{bits} weights, {granularity}, after a Hadamard rotation."
    else:
        algorithm = AlgorithmName.MIN_MAX_UNIFORM_QUANT
        why = f"Dynamic int{bits} weights, {granularity}."
    return Rule(regex, operation, algorithm, dynamic_config(bits, granularity), why=why).to_dict()


def describe_builtin(name: str) -> str:
    """Return one line that says what a built-in recipe does."""
    if name in _ALIASES:
        return f"The same as {_ALIASES[name]}."
    if name in _GEMMA_FAMILY:
        code = _GEMMA_FAMILY[name]
        return f"For Gemma 4's .litertlm sections: dynamic_wi4{code}_afp32, with int8 for the per-layer projections."
    content = builtin_json(name)
    return str((content[0] if isinstance(content, list) else content)["description"])


def load_recipe(recipe: RecipeLike, policy: Policy | None = None, options: Mapping[str, Any] | None = None) -> Recipe:
    """Load a recipe, with `options` in place of its settings. Of a map of sections, load the `default` entry."""
    name, entries = _sections(recipe)
    if entries.get(DEFAULT_SECTION) is None:
        raise RecipeError(
            f'{name}: it maps the sections of a .litertlm file to recipes, and has no "default" entry; '
            "add one, or use another recipe"
        )
    return _load(entries[DEFAULT_SECTION], policy, options or {})


def load_sections(
    recipe: RecipeLike, policy: Policy | None = None, options: Mapping[str, Any] | None = None
) -> dict[str, Recipe | None]:
    """Load the recipe for each model type of a container. None keeps a section. A plain recipe is the `default`."""
    return {key: entry and _load(entry, policy, options or {}) for key, entry in _sections(recipe)[1].items()}


def _sections(recipe: RecipeLike) -> tuple[str, dict[str, Any]]:
    """Return a recipe's name in messages, and what it gives each section."""
    found = _resolve(recipe, _UNNAMED, None)
    content, name, folder = found
    if not _is_section_map(content):
        return name, {DEFAULT_SECTION: found}
    return name, {
        str(key): None if entry is None else _resolve(entry, f"{name}, {key}", folder) for key, entry in content.items()
    }


def _load(found: Found, policy: Policy | None, options: Mapping[str, Any]) -> Recipe:
    """Parse one recipe, following `rules` through the recipes that it builds on."""
    content, name, folder = found
    if isinstance(content, Recipe):
        return replace(content, settings=content.settings.updated(options)) if options else content
    layers: list[tuple[Fields, Path | None]] = []  # object forms, each of which takes its rules from the next
    while isinstance(content, Mapping) and not {"version", "rules"}.isdisjoint(content):
        if len(layers) == MAX_NESTING:
            raise RecipeError(f'{found[1]}: "rules" leads through over {MAX_NESTING} recipes, or in a circle; mend it')
        fields = Fields(content, name)
        layers.append((fields, folder))
        fields.check_version(FORMAT_VERSION)
        content, name, folder = _resolve(fields.get("rules"), name, folder)
    settings = Settings()
    for fields, folder in reversed(layers):
        settings = settings.with_recipe(fields, folder)
    settings = settings.updated(options)
    if isinstance(content, str) and content == AUTO:
        return Recipe(name=AUTO, settings=settings, is_auto=True)
    recipe = parse_rules([content] if isinstance(content, Mapping) else content, name, policy, settings)
    # A file that takes its rules from a built-in recipe keeps its own name.
    if name in builtin_names() and found[1] != _UNNAMED:
        return replace(recipe, name=found[1])
    return recipe


def _is_section_map(content: Any) -> bool:
    return isinstance(content, Mapping) and not any(resembles(key, (*RULE_KEYS, "rules", "version")) for key in content)


def _resolve(recipe: Any, name: str, beside: Path | None) -> Found:
    """Return the JSON values that a path or a built-in name stands for. Other values pass as they are."""
    if not isinstance(recipe, str | os.PathLike):
        return recipe, name, beside
    text = os.fspath(recipe)
    places = [Path(text), beside / text] if beside else [Path(text)]
    for path in places:
        if os.path.exists(path) and not path.is_dir():
            return read_json(path), str(path), path.parent
    stem = _SUFFIX.sub("", text, count=1).lower()
    names = builtin_names()
    if stem == AUTO:
        return AUTO, AUTO, None
    # A missing "fp16.json" is a file that the user meant, but litert-quantizer's "NAME_recipe.json" is a built-in.
    if stem in names and text.lower() != f"{stem}.json":
        return builtin_json(stem), stem, None
    if text.endswith(".json") or os.sep in text:
        raise RecipeError(f"{text}: no such recipe file; check the path, or see `ai-quant recipes`")
    raise RecipeError(f'"{text}" is neither a file nor a built-in recipe; {suggest(text, names)}')
