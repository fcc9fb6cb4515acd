"""Which statistics a recipe's rules and steps read, so that calibration collects no others."""

from dataclasses import dataclass

from ai_quant.recipes.config import Mode
from ai_quant.recipes.rules import Recipe, RuleMatches
from ai_quant.recipes.settings import EQUALIZATION_STEPS


@dataclass(frozen=True, eq=False)
class Needs:
    """The kinds of statistics to collect for one recipe."""

    recipe: Recipe  # messages name it
    rules: RuleMatches  # they tell whose Hessians to collect, and which registered functions observe ops
    ranges: bool = False
    histograms: bool = False
    channels: bool = False  # the channel statistics of equalization
    hessians: bool = False


def needed_statistics(recipe: Recipe, rules: RuleMatches) -> Needs:
    """Return what `build` reads under this recipe. `rules` are its matches in the model."""
    is_static = any(match.mode is Mode.STATIC for match in rules.values())
    equalizes = any(step in EQUALIZATION_STEPS for step in recipe.settings.steps)
    return Needs(
        recipe,
        rules,
        ranges=is_static or equalizes or recipe.settings.split_outputs,
        histograms=recipe.has_range_methods,
        channels=equalizes,
        hessians=recipe.reads_hessians,
    )
