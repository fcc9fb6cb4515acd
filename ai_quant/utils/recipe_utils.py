"""Turn the name or the path of a recipe into its rules, as litert-quantizer's module of this name does."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ai_quant.base.files import PathLike
from ai_quant.base.jsonc import read_json
from ai_quant.qtyping import ModelQuantizationRecipe
from ai_quant.recipes.library import DEFAULT_SECTION, load_sections

QuantRecipeMapping = dict[str, ModelQuantizationRecipe]
UnresolvedQuantRecipeMapping = dict[str, ModelQuantizationRecipe | str]
QuantRecipeFileContents = ModelQuantizationRecipe | UnresolvedQuantRecipeMapping


def resolve_recipe(recipe_name_or_path: PathLike, extra_dirs: Collection[PathLike] | None = None) -> Any:
    """Return the JSON values of a file, which may lie in one of `extra_dirs`, or those of a built-in recipe."""
    for folder in ("", *(extra_dirs or ())):
        if os.path.isfile(Path(folder, recipe_name_or_path)):
            return read_json(Path(folder, recipe_name_or_path))
    sections = resolve_litertlm_recipe_or_mapping(recipe_name_or_path)
    return sections.get(DEFAULT_SECTION, sections)


def resolve_litertlm_recipe_or_mapping(recipe_name_or_path: PathLike) -> QuantRecipeMapping:
    """Return the rules for each model type of a container. A plain recipe is under "default"."""
    return {key: recipe.to_json() for key, recipe in load_sections(recipe_name_or_path).items() if recipe}
