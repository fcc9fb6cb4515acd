"""What the exported functions do first: open a record of their input files, and load their recipe."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ai_quant.base.files import PathLike, check_destinations
from ai_quant.base.input_files import InputFiles, record_inputs
from ai_quant.data.driven import Driven
from ai_quant.data.sources.base import DataSource, names_synthetic
from ai_quant.errors import OutputError, RecipeError
from ai_quant.litert.model.checkpoint import folder_of, is_checkpoint
from ai_quant.litert.model.file_names import check_model_name, firmware_files, result_suffix
from ai_quant.litert.runtime.kernels import DELEGATES, REGISTERERS
from ai_quant.litert.targets.micro.op_memory import ETHOS_U
from ai_quant.recipes.library import AUTO, RecipeLike, builtin_names, load_recipe, load_sections
from ai_quant.recipes.rules import Recipe
from ai_quant.recipes.settings import BEST


@contextmanager
def guarding_inputs(*named: object) -> Iterator[None]:
    """Keep the outputs of this block off every file that it opens. It also works as a decorator.

    The paths in `named` are recorded at once, since they may be read late or not at all. So are the libraries of
    custom kernels, which child processes load.
    """
    with InputFiles().recording():
        record_inputs(*named, kernel_libraries())
        yield


def refuse_before_export(
    model: Any, recipe: Any, data: Any, settings: Mapping[str, Any], output: PathLike | None, overwrite: bool
) -> None:
    """Find the mistakes in a call on a checkpoint now, and not after the minutes that its export takes."""
    if not is_checkpoint(model):
        return
    from ai_quant.language.documents import is_text, read_documents

    record_inputs(folder_of(model))
    load_sections(AUTO if recipe is None else recipe, options=settings)
    check_destinations([output], overwrite)
    check_model_name(output, result_suffix(model))
    if isinstance(data, str | os.PathLike) and not names_synthetic(data) and is_text(data):
        read_documents(data)


def kernel_libraries() -> list[str]:
    """Return the paths of the delegates and registerers that are in force."""
    delegates = os.environ.get(DELEGATES, "").split(os.pathsep)
    registerers = os.environ.get(REGISTERERS, "").split(os.pathsep)
    paths = [*delegates, *(entry.rpartition("=")[0] for entry in registerers)]
    return [path for path in paths if path]


def recipe_and_data(recipe: Any, data: Any) -> tuple[Any, Any]:
    """Return the two in their order, also where the samples were passed first, as in `quantize(model, samples)`."""
    if not _is_data(recipe):
        return recipe, data
    if _is_data(data):
        raise RecipeError("the recipe: it is samples or a folder; name a recipe, and pass labels as in data=(X, y)")
    return data, recipe


def _is_data(value: Any) -> bool:
    """Return whether a value can only be samples: no name, path or JSON value of a recipe looks like it."""
    if isinstance(value, DataSource | Driven) or hasattr(value, "shape") or callable(value):
        return True
    if isinstance(value, str | os.PathLike):
        is_folder = os.path.isdir(value) and os.fspath(value) not in builtin_names()
        return is_folder or os.fspath(value).lower().endswith((".npz", ".npy", ".csv", ".tsv"))
    if isinstance(value, Mapping):
        first = next(iter(value.values()), None)
        return "rules" not in value and not isinstance(first, str) and _is_data(first)  # a regex may be "."
    if isinstance(value, list | tuple):
        return bool(value) and _is_data(value[0])
    return hasattr(value, "__iter__") or hasattr(value, "__getitem__")


def read_recipe(recipe: RecipeLike | None, settings: Mapping[str, Any]) -> Recipe:
    """Load a recipe, or `auto` if there is none, with the caller's options in place of its own."""
    return with_defaults(load_recipe(AUTO if recipe is None else recipe, options=settings))


def for_output(output: PathLike | None, recipe: RecipeLike | None, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings for an output. Firmware source is for TFLite Micro, unless they name a kind of that."""
    if not firmware_files(output):
        return dict(settings)
    target = read_recipe(recipe, settings).settings.target
    if target.given is None:
        return {**settings, "target": "tflite-micro"}
    if not any(device.arena not in (None, ETHOS_U) for device in target.devices):
        fix = "and compile that with Vela for your chip" if target.arena else "or pass --target tflite-micro"
        raise OutputError(f"{output}: firmware source is not for the target {target.name}; write a .tflite, {fix}")
    return dict(settings)


def with_defaults(recipe: Recipe) -> Recipe:
    """Return the recipe with the settings that follow from its others."""
    if recipe.settings.recovery == BEST and recipe.settings.hold_out is None:
        return replace(recipe, settings=replace(recipe.settings, hold_out=True))
    return recipe
