"""The steps that jobs need: convert a model once, calibrate it once, and quantize it for each recipe."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ai_quant
from ai_quant.base.files import files_under
from ai_quant.batch.job_file import with_paths
from ai_quant.batch.jobs import BatchJob
from ai_quant.batch.manifest import Manifest, key_of
from ai_quant.calibration import hessians
from ai_quant.errors import RecipeError
from ai_quant.model import foreign
from ai_quant.recipes.config import Mode, RangeMethod
from ai_quant.recipes.library import load_sections
from ai_quant.recipes.rules import Recipe
from ai_quant.runtime.kernels import DELEGATES, REGISTERERS

Sections = Mapping[str, Recipe | None]

# First guesses at a step's memory. A local worker's real use is watched too.
WORKER_BYTES, TENSORFLOW_BYTES = 150 << 20, 800 << 20
_BYTES_PER_MODEL_BYTE = {"convert": 8, "calibrate": 3, "quantize": 2}
_SETTINGS_AFTER_CALIBRATION = (
    *("rewrites", "target", "adjust_convolutions", "format", "qdq"),
    *("overrides", "custom_ops", "export_only", "bias_scale_factor", "recovery", "memory", "cpu", "effort"),
)


@dataclass(eq=False)
class Step:
    kind: str
    key: str  # changes with anything that could change the output
    output: Path
    arguments: dict[str, Any]
    memory: int
    needs: list["Step"] = field(default_factory=list)


class TaskGraph:
    """Gives jobs that need the same conversion or calibration one step for it."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._shared: dict[str, Step] = {}
        words = (word for value in kernel_variables().values() for word in re.split(f"[{os.pathsep}=]", value))
        self._kernels = [manifest.digest(word) if os.path.isabs(word) else word for word in words]

    def step_of(self, job: BatchJob, sections: Sections) -> Step:
        digest, size, needs = self._manifest.digest, _size(job.file), []
        model, data = (digest(job.file), job.selector), with_paths(job.data, digest)
        stats = with_paths(job.stats, lambda path: (digest(path), digest(path + hessians.SUFFIX)))
        arguments = {"model": str(job.model), "recipe": job.recipe, "data": job.data, "stats": job.stats}
        arguments |= {"title": str(job.model), "keywords": dict(job.keywords)}
        if foreign.is_foreign(job.model):
            needs.append(self._shared_step("convert", [str(job.model)], [model], dict(arguments), size))
            arguments["model"] = str(needs[0].output)
        recipe = sections.get("default")
        if recipe and job.data and not job.stats and not job.is_container and _calibrates(recipe, job):
            names, contents = [str(job.model), job.data, _calibration_settings(recipe)], [model, data, self._kernels]
            needs.append(self._shared_step("calibrate", names, contents, dict(arguments), size, *needs))
            arguments["stats"] = {"path": str(needs[-1].output)}
        recipes = {name: recipe and recipe.to_json() for name, recipe in sections.items()}
        key = key_of(ai_quant.__version__, model, recipes, self._kernels, data, stats, job.keywords)
        return Step("quantize", key, self._manifest.folder / job.output, arguments, _memory("quantize", size), needs)

    def _shared_step(
        self, kind: str, names: list[Any], contents: list[Any], arguments: dict[str, Any], size: int, *needs: Step
    ) -> Step:
        """Its file is named after `names` alone, so that new `contents` replace it and the cache does not grow."""
        key = key_of(ai_quant.__version__, kind, names, contents)
        output = self._manifest.cache / (key_of(kind, names) + (".tflite" if kind == "convert" else ".json"))
        return self._shared.setdefault(key, Step(kind, key, output, arguments, _memory(kind, size), list(needs)))


def kernel_variables() -> dict[str, str]:
    """The libraries of custom ops that are in force, which workers must load too."""
    return {name: os.environ.get(name, "") for name in (DELEGATES, REGISTERERS)}


def sections_of(jobs: Sequence[BatchJob]) -> list[Sections]:
    """Each job's recipe under its settings. One that is not valid raises."""
    keys = [key_of(job.recipe, job.keywords) for job in jobs]
    loaded = {}
    for key, job in dict(zip(keys, jobs, strict=True)).items():
        settings = {name: value for name, value in job.keywords.items() if name not in ("io", "strict")}
        try:
            loaded[key] = load_sections(job.recipe, options=settings)
        except RecipeError as error:
            raise RecipeError(f"{job.where}: {error}" if job.where else str(error)) from None
    return [loaded[key] for key in keys]


def _calibrates(recipe: Recipe, job: BatchJob) -> bool:
    """Whether the job takes the model's shared ranges. Moments depend on the recipe, so such a job measures its own."""
    is_integer = recipe.settings.target.integer_only or job.keywords.get("io") not in (None, "float")
    return (recipe.is_auto or recipe.needs_calibration or is_integer) and not recipe.reads_hessians


def _calibration_settings(recipe: Recipe) -> dict[str, Any]:
    """What a recipe's statistics depend on. All range methods but min-max read the same distributions."""
    settings = {key: v for key, v in recipe.settings.to_json().items() if key not in _SETTINGS_AFTER_CALIBRATION}
    methods = {rule.op_config.activations.range_method for rule in recipe.ordered if rule.mode is Mode.STATIC}
    return settings | {"distributions": bool(methods - {RangeMethod.MIN_MAX})}


def _memory(kind: str, model_bytes: int) -> int:
    return (TENSORFLOW_BYTES if kind == "convert" else WORKER_BYTES) + _BYTES_PER_MODEL_BYTE[kind] * model_bytes


def _size(model: Path) -> int:
    files = files_under(model) if os.path.isdir(model) else [model]
    return sum(os.path.getsize(file) for file in files if os.path.isfile(file))
