"""The steps that jobs need: convert a model once, calibrate it once, and quantize it for each recipe."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ai_quant.app.batch.job_file import CALL_KEYS, with_paths
from ai_quant.app.batch.jobs import BatchJob
from ai_quant.app.batch.manifest import Manifest, key_of
from ai_quant.base.code_version import code_version
from ai_quant.base.files import PathLike, files_under
from ai_quant.base.input_files import record_inputs
from ai_quant.errors import RecipeError
from ai_quant.litert.model import checkpoint, foreign
from ai_quant.litert.model.file_names import result_suffix
from ai_quant.litert.runtime.kernels import DELEGATES, REGISTERERS
from ai_quant.pipeline.calibration import hessians
from ai_quant.recipes.library import load_sections
from ai_quant.recipes.rules import Recipe
from ai_quant.recipes.settings import BEST

Sections = Mapping[str, Recipe | None]

# First guesses at a step's memory. A local worker's real use is watched too.
WORKER_BYTES = 150 << 20
TENSORFLOW_BYTES = 800 << 20
_BYTES_PER_MODEL_BYTE = {"convert": 8, "calibrate": 3, "quantize": 2}


@dataclass(eq=False)
class Step:
    """One piece of work for a worker: to convert, to calibrate or to quantize."""

    kind: str
    key: str  # changes with anything that could change the output
    output: Path
    arguments: dict[str, Any]
    memory: int
    needs: list["Step"] = field(default_factory=list)
    warnings: Sequence[str] = ()  # once it is done; the jobs that need it pass them on


class TaskGraph:
    """The steps of a batch. Jobs that need the same conversion or calibration share one step for it."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._shared: dict[str, Step] = {}
        self._kernels: list[str] = []  # the digests of libraries, and the names of their symbols
        for value in kernel_variables().values():
            for word in re.split(f"[{os.pathsep}=]", value):
                self._kernels.append(self._digest(word) if os.path.isabs(word) else word)

    def step_of(self, job: BatchJob, sections: Sections) -> Step:
        """Return the step that quantizes a job's model, with the steps that it needs."""
        size = _size(job.file)
        model = checkpoint.hub_name(job.model) or self._digest(job.file), job.selector
        data = with_paths(job.data, self._digest)
        stats = with_paths(job.stats, lambda path: (self._digest(path), self._digest(path + hessians.SUFFIX)))
        arguments = {
            "model": str(job.model),
            "title": str(job.model),
            "recipe": job.recipe,
            "data": job.data,
            "stats": job.stats,
            "keywords": dict(job.keywords),
        }
        needs = []
        if foreign.is_foreign(job.model) or checkpoint.is_checkpoint(job.model):
            conversion = self._shared_step("convert", [str(job.model)], [model], dict(arguments), size)
            needs.append(conversion)
            arguments["model"] = str(conversion.output)
        recipe = sections.get("default")
        if recipe and _takes_shared_ranges(job, recipe):
            names = [str(job.model), job.data, _calibration_settings(recipe)]
            contents = [model, data, self._kernels]
            calibration = self._shared_step("calibrate", names, contents, dict(arguments), size, *needs)
            needs.append(calibration)
            arguments["stats"] = {"path": str(calibration.output)}
        recipes = {name: recipe and recipe.to_json() for name, recipe in sections.items()}
        companions = [self._digest(path) for own in sections.values() if own and (path := own.settings.companion)]
        key = key_of(code_version(), model, recipes, self._kernels, data, stats, job.keywords, *companions)
        return Step("quantize", key, self._manifest.folder / job.output, arguments, _memory("quantize", size), needs)

    def _digest(self, path: PathLike) -> str:
        """Return the digest of a file or folder that a worker will read, and record it as an input."""
        record_inputs(path)
        return self._manifest.digest(path)

    def _shared_step(
        self, kind: str, names: list[Any], contents: list[Any], arguments: dict[str, Any], size: int, *needs: Step
    ) -> Step:
        """Return the one step with these `names` and `contents`.

        Its file is named after `names` alone, so that new `contents` replace it and the cache does not grow.
        """
        key = key_of(code_version(), kind, names, contents)
        suffix = result_suffix(arguments["model"]) if kind == "convert" else ".json"
        output = self._manifest.cache / (key_of(kind, names) + suffix)
        return self._shared.setdefault(key, Step(kind, key, output, arguments, _memory(kind, size), list(needs)))


def kernel_variables() -> dict[str, str]:
    """Return the variables that name the libraries of custom ops, which workers must load too."""
    return {name: os.environ.get(name, "") for name in (DELEGATES, REGISTERERS)}


def sections_of(jobs: Sequence[BatchJob]) -> list[Sections]:
    """Load each job's recipe under its settings, or raise for the first that is not valid."""
    keys = [key_of(job.recipe, job.keywords) for job in jobs]
    loaded = {}
    for key, job in dict(zip(keys, jobs, strict=True)).items():
        settings = {name: value for name, value in job.keywords.items() if name not in CALL_KEYS}
        try:
            loaded[key] = load_sections(job.recipe, options=settings)
        except RecipeError as error:
            raise RecipeError(f"{job.where}: {error}" if job.where else str(error)) from None
    return [loaded[key] for key in keys]


def _takes_shared_ranges(job: BatchJob, recipe: Recipe) -> bool:
    """Return whether a job uses the calibration that all recipes of its model share."""
    if not job.data or job.stats or job.is_container or recipe.settings.decodes:
        return False
    if isinstance(job.data, Mapping) and job.data.get("tokenizer"):  # the job checks its result on the text
        return False
    if recipe.reads_hessians:  # they depend on the recipe, so the job measures its own
        return False
    if recipe.is_auto or recipe.settings.recovery == BEST:  # these searches decide which samples they calibrate on
        return False
    is_integer = recipe.settings.target.integer_only or recipe.settings.has_integer_io
    return recipe.needs_calibration or is_integer


def _calibration_settings(recipe: Recipe) -> dict[str, Any]:
    """Return what a recipe's ranges depend on. All range methods but min-max read the same histograms."""
    return recipe.settings.for_observed_ranges().to_json() | {"distributions": recipe.has_range_methods}


def _memory(kind: str, model_bytes: int) -> int:
    return (TENSORFLOW_BYTES if kind == "convert" else WORKER_BYTES) + _BYTES_PER_MODEL_BYTE[kind] * model_bytes


def _size(model: Path) -> int:
    files = files_under(model) if os.path.isdir(model) else [model]
    return sum(os.path.getsize(file) for file in files if os.path.isfile(file))
