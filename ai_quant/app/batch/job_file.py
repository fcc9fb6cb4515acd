"""The job file: options at its top for all jobs, and a list of jobs with their own."""

import dataclasses
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ai_quant.base.fields import Fields, listed, resembles, shown
from ai_quant.base.files import PathLike
from ai_quant.base.jsonc import read_json
from ai_quant.data.sources.base import SYNTHETIC
from ai_quant.errors import RecipeError
from ai_quant.recipes.library import builtin_names
from ai_quant.recipes.migration import RETIRED_KEYS
from ai_quant.recipes.settings import DECLARATIONS, Settings
from ai_quant.recipes.settings import FORMAT_VERSION as RECIPE_VERSION

FORMAT_VERSION = 1
# The keywords of `quantize` that are no settings of a recipe.
CALL_KEYS = {"strict": bool, "allow_inaccurate": bool, "max_drop": float, "min_snr": float}
_OPTION_KEYS = ("recipe", "recipes", "data", "stats", *CALL_KEYS, *DECLARATIONS, *RETIRED_KEYS)
_JOB_KEYS = ("model", "models", "name", "description", *_OPTION_KEYS)
_TOP_KEYS = ("version", "jobs", "output", "$schema", *_JOB_KEYS)
_PATH_KEYS = ("path", "classes", "tokenizer")
_MAX_DEPTH = 2  # model types, and in each its signatures


@dataclass(frozen=True)
class Options:
    """What is wanted of some models. None is not given, and an empty value undoes what was.

    `data` and `stats` hold "path" and the options of its source, or else "each": more of the same, by signature
    or by the model type of a container.
    """

    recipes: list[Any] | None = None
    data: Mapping[str, Any] | None = None
    stats: Mapping[str, Any] | None = None
    keywords: Mapping[str, Any] = field(default_factory=dict)

    def over(self, base: "Options") -> "Options":
        """Return `base`, with what these options give in its place."""
        given = {key: value for key, value in vars(self).items() if value is not None}
        given["keywords"] = {**base.keywords, **self.keywords}
        return dataclasses.replace(base, **given)


@dataclass(frozen=True)
class Entry:
    """One item of a job file, which stands for a job for each of its models and recipes."""

    where: str  # in messages
    folder: Path  # that its models are relative to
    models: tuple[str, ...]  # files, folders and globs
    name: str | None
    options: Options


def read_entries(source: PathLike | Mapping[str, Any], given: Options) -> tuple[list[Entry], Path | None]:
    """Return the entries, and the output folder if the file names one. Paths are relative to the file."""
    if isinstance(source, Mapping):
        place = "the jobs"
        content = _plain(source, place)
        folder = Path()
    else:
        place = os.fspath(source)
        content = read_json(source)
        folder = Path(source).parent
    if isinstance(content, list):
        raise RecipeError(f'{place}: a bare list is no job file; write {{"version": 1, "jobs": [...]}}')
    top = Fields(content, place)
    top.allow_only(_TOP_KEYS)
    top.check_version(FORMAT_VERSION)
    shared = given.over(parse_options(top, folder))
    entries = []
    for number, job in enumerate(listed(top.get("jobs", default=[{}])), 1):
        where = f"{place}, job {number}" if "jobs" in top.values else place
        fields = Fields({"model": job} if isinstance(job, str) else job, where)
        fields.allow_only(_JOB_KEYS)
        models = _either(fields, "model") or _either(top, "model")
        if not models:
            raise RecipeError(f'{where}: "model" is missing; name a file, a folder or a glob')
        patterns = tuple(_path(model, fields.where("model"), folder) for model in models)
        name = fields.get("name", str, top.get("name", str, None))
        entries.append(Entry(where, folder, patterns, name, parse_options(fields, folder).over(shared)))
    output = top.get("output", default=None)
    return entries, None if output is None else folder / _path(output, top.where("output"), folder)


def given_options(recipes: Any, data: Any, keywords: Mapping[str, Any]) -> Options:
    """Return the options of a call, in the form that a job file's take."""
    given = {**keywords, "recipes": recipes, "data": _described(data)}
    values = {key: value for key, value in given.items() if value is not None}
    fields = Fields(_plain(values, "the options"), "the options")
    fields.allow_only(_OPTION_KEYS)
    return parse_options(fields, Path())


def parse_options(fields: Fields, folder: Path) -> Options:
    """Return the options at the top of a job file, or in one of its jobs."""
    values = fields.values
    keywords = {key: fields.get(key, kind, None) for key, kind in CALL_KEYS.items()} | _settings(fields, folder)
    recipes = _either(fields, "recipe")
    return Options(
        recipes and [_recipe(recipe, fields.where("recipes"), folder) for recipe in recipes],
        _files(fields, "data", folder) if "data" in values else None,
        _files(fields, "stats", folder) if "stats" in values else None,
        {key: value for key, value in keywords.items() if value is not None},
    )


def with_paths(files: Mapping[str, Any] | None, change: Callable[[str], Any]) -> dict[str, Any] | None:
    """Return the `data` or `stats` of some options, with each path changed."""
    if not files:
        return None
    if "each" in files:
        return {"each": {name: with_paths(part, change) for name, part in files["each"].items()}}
    return {key: change(v) if key in _PATH_KEYS and isinstance(v, str) else v for key, v in files.items()}


def _described(data: Any) -> Any:
    """Return Python's forms of data on disk as a job file writes them."""
    if dataclasses.is_dataclass(data) and isinstance(data, os.PathLike):
        return {key: value for key, value in vars(data).items() if value is not None}
    if data is None or isinstance(data, str | os.PathLike) or (isinstance(data, Mapping) and "path" in data):
        return data
    if isinstance(data, Mapping):
        return {name: _described(part) for name, part in data.items()}
    raise RecipeError("the data: workers read their samples from files; save them, and pass the path")


def _files(parent: Fields, key: str, folder: Path, depth: int = 0) -> dict[str, Any]:
    """Return the `data` or `stats` under `key`, in the form that `Options` describes."""
    value = parent.values[key]
    if not isinstance(value, Mapping):
        return {} if value is None else {"path": _located(value, parent.where(key), folder)}
    from ai_quant.data.sources.choice import OPTIONS

    fields, known = parent.child(key), ("path", *OPTIONS)
    is_one_source = any(name in known or resembles(name, ["path"]) for name in value)
    if value and not is_one_source and depth < _MAX_DEPTH:
        return {"each": {name: _files(fields, name, folder, depth + 1) for name in value}}
    fields.allow_only(known)
    given = {name: value[name] for name in known if value.get(name) is not None}
    given["path"] = _path(fields.get("path"), fields.where("path"), folder)
    return with_paths(given, lambda path: _located(path, fields.where(), folder)) or {}


def _settings(fields: Fields, folder: Path) -> dict[str, Any]:
    """Check the settings among the fields, and return them with the content of the files that they name."""
    given = {key: value for key, value in fields.values.items() if key in DECLARATIONS and value is not None}
    checked = Settings().with_recipe(Fields({"version": RECIPE_VERSION, **given}, fields.place), folder).to_json()
    return {key: checked.get(key, value) for key, value in given.items()}


def _recipe(recipe: Any, where: str, folder: Path) -> Any:
    """Return a recipe whose paths start at the working folder, and no longer at the job file."""
    if isinstance(recipe, Mapping):
        changed = dict(recipe)
        for key, value in recipe.items():
            names_a_file = key != "regex" and isinstance(value, str) and value.endswith(".json")
            if names_a_file and os.path.isfile(folder / value):
                changed[key] = _located(value, where, folder)
        if "rules" in recipe:
            changed |= _settings(Fields(recipe, where), folder)
        return changed
    if not isinstance(recipe, str):
        return recipe
    located = _located(recipe, where, folder)
    is_file = os.path.isfile(located) and recipe not in builtin_names()
    return located if is_file or (os.sep in recipe) else recipe.strip()


def _either(fields: Fields, key: str) -> list[Any] | None:
    """Return the values under a key or its plural."""
    one = fields.values.get(key)
    many = fields.values.get(f"{key}s")
    if one is not None and many is not None:
        raise RecipeError(f'{fields.where()}: it has both "{key}" and "{key}s"; keep one')
    if [] in (one, many):
        raise RecipeError(f"{fields.where()}: its list of {key}s is empty; name at least one")
    value = many if one is None else one
    if value is None:
        return None
    is_one_recipe = isinstance(value, list) and all(isinstance(rule, Mapping) and "regex" in rule for rule in value)
    return [value] if is_one_recipe else list(listed(value))


def _located(value: Any, where: str, folder: Path) -> str:
    if value == SYNTHETIC and not (folder / value).exists():
        return SYNTHETIC
    return str(folder / _path(value, where, folder))


def _path(value: Any, where: str, folder: Path) -> str:
    """Return a path that was typed on any system in the form of this one."""
    if not isinstance(value, str) or not value.strip():
        raise RecipeError(f"{where}: {shown(value)} is not valid; give a path")
    if os.path.exists(folder / value):
        return value
    path = value.strip()
    if not path.isprintable():
        raise RecipeError(f"{where}: {shown(value)} holds a control character; write paths with / or \\\\, not \\")
    return os.path.expanduser(path.replace("\\", "/"))


def _plain(values: Mapping[str, Any], where: str) -> Any:
    """Return Python's values as JSON's, which is how they reach a worker."""

    def convert(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, range):
            return list(value)
        if hasattr(value, "to_json"):
            return value.to_json()
        if hasattr(value, "tolist"):
            return value.tolist()
        raise RecipeError(f"{where}: a {type(value).__name__} cannot be sent to a worker; give a path or JSON values")

    return json.loads(json.dumps(values, default=convert))
