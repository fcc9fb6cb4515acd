"""From any recipe to its Build: directly, or through the search that the recipe asks for."""

from ai_quant.job import Job
from ai_quant.pipeline import Build, build
from ai_quant.recipes.rules import Recipe
from ai_quant.recipes.settings import BEST


def resolve(job: Job, recipe: Recipe, plan_only: bool = False) -> Build:
    """Build `recipe`. Under `auto` and `"recovery": "best"`, a search writes the explicit recipe first.

    A search that measures builds its candidates whole, even with `plan_only`.
    """
    if recipe.is_auto:
        from ai_quant.search.auto import choose_rules

        chosen = choose_rules(job, recipe)
        if isinstance(chosen, Build):
            return chosen
        recipe = chosen
    if recipe.settings.recovery == BEST:
        from ai_quant.search.best_recovery import RecoverySearch

        return RecoverySearch(job, recipe).run()
    return build(job, recipe, plan_only)
