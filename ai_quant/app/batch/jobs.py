"""Turn a folder, a glob or a job file into a list of jobs."""

import dataclasses
import glob
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ai_quant.app.batch.job_file import Entry, Options, read_entries, with_paths
from ai_quant.app.batch.manifest import is_recorded
from ai_quant.base.files import PathLike
from ai_quant.errors import ModelError, OutputError, RecipeError
from ai_quant.litert.model import checkpoint, foreign
from ai_quant.litert.model.file_names import CONTAINER_SUFFIXES, MODEL_SUFFIX, result_suffix
from ai_quant.recipes.library import AUTO

JobsLike = PathLike | Sequence[PathLike] | Mapping[str, Any]

MAX_JOBS = 100_000
DEFAULT_OUTPUT = "quantized"
MODEL_FIELD = "{model}"
_MODEL_SUFFIXES = (MODEL_SUFFIX, *CONTAINER_SUFFIXES, *foreign.KERAS_SUFFIXES)


@dataclass(frozen=True)
class BatchJob:
    """One model under one recipe."""

    output: str  # the name of a file in the output folder
    model: Path
    recipe: Any  # a built-in name, a path or JSON values
    recipe_name: str
    data: Mapping[str, Any] | None  # as in `Options`
    stats: Mapping[str, Any] | None
    keywords: Mapping[str, Any]  # of `ai_quant.quantize`
    where: str = field(compare=False)  # in its job file

    @property
    def is_container(self) -> bool:
        return self.output.endswith(CONTAINER_SUFFIXES)

    @property
    def file(self) -> Path:
        return _split(self.model)[0]

    @property
    def selector(self) -> str:
        """The name of one model in a container, or empty text for a whole file."""
        return _split(self.model)[1]


def list_jobs(jobs: JobsLike, given: Options, output: PathLike | None) -> tuple[list[BatchJob], Path]:
    """Return the jobs and their output folder. What is `given` stands in for the top of a job file."""
    if isinstance(jobs, Mapping) or _is_job_file(jobs):
        entries, named_output = read_entries(jobs, given)  # type: ignore[arg-type]
    else:
        patterns = [jobs] if isinstance(jobs, str | os.PathLike) else jobs
        entries = [Entry("", Path(), tuple(os.fspath(pattern) for pattern in patterns), None, given)]
        named_output = None
    folder = Path(output or named_output or DEFAULT_OUTPUT)
    pairs = [
        (entry, model) for entry in entries for pattern in entry.models for model in _models(pattern, entry, folder)
    ]
    if sum(len(entry.options.recipes or [AUTO]) for entry, _ in pairs) > MAX_JOBS:
        raise RecipeError(f"the batch is over the limit of {MAX_JOBS:,} jobs; split it")
    names = _model_names([model for _, model in pairs])
    listed: dict[str, BatchJob] = {}
    for entry, model in pairs:
        for job in _jobs_of(entry, model, names[model]):
            other = listed.setdefault(job.output.casefold(), job)  # some file systems ignore letter case
            is_repeat = dataclasses.replace(other, model=job.model) == job and _is_same(other.model, job.model)
            if not is_repeat:
                fix = 'give them different "name"s in a job file, or rename a recipe'
                raise OutputError(f"{folder / job.output}: two different jobs would write it; {fix}")
    if not listed:
        raise RecipeError("the batch has no job; name at least one model")
    return list(listed.values()), folder


def _is_job_file(jobs: Any) -> bool:
    if not isinstance(jobs, str | os.PathLike):
        return False
    path = Path(jobs)
    if path.suffix.lower() in _MODEL_SUFFIXES or _converted(path):
        return False
    return path.suffix.lower() == ".json" or (os.path.exists(path) and not os.path.isdir(path))


def _models(pattern: str, entry: Entry, output: Path) -> list[Path]:
    """Return the models that a file, a folder or a glob names.

    A missing file is a job that will fail. A folder or glob that gives nothing is a mistake in the batch.
    """
    path = entry.folder / pattern
    if checkpoint.hub_name(pattern) is not None:
        return [Path(pattern)]
    if origin := _converted(path):
        return [origin]
    if os.path.isdir(path):
        found = [child for child in path.iterdir() if not child.name.startswith(".")]
    elif glob.has_magic(pattern) and not os.path.exists(path):
        found = [entry.folder / match for match in glob.glob(pattern, root_dir=entry.folder, recursive=True)]
    elif path.suffix or os.path.exists(path):
        return [path]
    else:
        found = []
    models = set()
    for candidate in found:
        is_model = candidate.suffix.lower() in _MODEL_SUFFIXES and candidate.is_file()
        if not is_model and not _converted(candidate):
            continue
        is_earlier_output = is_recorded(candidate) and _is_same(candidate.parent, output)
        if not is_earlier_output:
            models.add(_converted(candidate) or candidate)
    if not models:
        where = f"{entry.where}: {path}" if entry.where else path
        raise ModelError(f"{where}: no model is there; check the path")
    return sorted(models)


def _converted(path: Path) -> Path | None:
    """Return the file or folder of a model that is to be converted or exported first, or None for any other."""
    return foreign.origin_of(path) if foreign.is_foreign(path) else checkpoint.folder_of(path)


def _model_names(models: Sequence[Path]) -> dict[Path, str]:
    """Name each model by its stem. Namesakes take on the folders, and then the suffixes, that tell them apart."""
    namesakes: dict[str, set[Path]] = {}
    for model in models:
        namesakes.setdefault(_stem(model).casefold(), set()).add(Path(os.path.abspath(model)))
    names: dict[Path, str] = {}
    for group in namesakes.values():
        common = os.path.commonpath([path.parent for path in group])
        own = {path: "_".join((*path.parent.relative_to(common).parts, _stem(path))) for path in group}
        is_unique = len(set(own.values())) == len(own)
        names |= {path: name if is_unique else name + path.suffix.replace(".", "_") for path, name in own.items()}
    return {model: names[Path(os.path.abspath(model))] for model in models}


def _jobs_of(entry: Entry, model: Path, name: str) -> list[BatchJob]:
    """Return a job for each recipe of an entry, on the model called `name`."""

    def for_model(path: str) -> str:
        return path.replace(MODEL_FIELD, name)

    options = entry.options
    recipes = options.recipes or [AUTO]
    data = with_paths(options.data, for_model)
    stats = with_paths(options.stats, for_model)
    suffix = result_suffix(model)
    jobs = []
    for number, recipe in enumerate(recipes, 1):
        label = Path(recipe).stem if isinstance(recipe, str) else f"recipe{number}"
        if entry.name:
            label = f"{entry.name}_{label}" if len(recipes) > 1 else entry.name
        output = re.sub(r'[\x00-\x1f/\\:*?"<>|]', "_", f"{name}_{label}") + suffix
        jobs.append(BatchJob(output, model, recipe, label, data, stats, options.keywords, entry.where))
    return jobs


def _split(model: Path) -> tuple[Path, str]:
    """Return the file, and what follows the "#" of CONTAINER#MODEL_TYPE."""
    whole, _, selector = str(model).rpartition("#")
    if os.path.isfile(whole) and not os.path.exists(model):
        return Path(whole), selector
    return model, ""


def _stem(model: Path) -> str:
    if place := checkpoint.place_of(model):
        return place.name
    file, selector = _split(model)
    stem = Path(os.path.abspath(file)).name if os.path.isdir(file) else file.stem
    return f"{stem}_{selector}" if selector else stem


def _is_same(first: Path, second: Path) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)
