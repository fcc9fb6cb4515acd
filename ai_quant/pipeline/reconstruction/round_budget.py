"""Bound a fit by the clock, in a way that can be repeated without one."""

from dataclasses import replace

from ai_quant.base.deadline import Deadline
from ai_quant.recipes.rules import Recipe


class RoundBudget:
    """Counts the rounds of a fit, which are its layers, until a deadline or a given number."""

    def __init__(self, deadline: Deadline, most_rounds: int | None = None) -> None:
        self._deadline = deadline
        self._most_rounds = most_rounds
        self.taken = 0
        self.is_cut_short = False

    def take(self) -> bool:
        """Count one more round, or return False if the fit must end."""
        has_ended = self.taken == self._most_rounds if self._most_rounds is not None else self._deadline.has_passed
        self.is_cut_short |= has_ended
        if not self.is_cut_short:
            self.taken += 1
        return not self.is_cut_short

    def recorded_in(self, recipe: Recipe) -> Recipe:
        """Return the recipe that repeats this fit without a clock."""
        if recipe.settings.time_budget is None:
            return recipe
        rounds = self.taken if self.is_cut_short else None
        return replace(recipe, settings=replace(recipe.settings, time_budget=None, fit_rounds=rounds))
