"""The models that a search tries. Each is built once, and measured once."""

from functools import cached_property

from absl import logging

from ai_quant.evaluation.grade import Grade
from ai_quant.job import Job
from ai_quant.model.writer import size_of
from ai_quant.pipeline import Build, build
from ai_quant.recipes.rules import Recipe
from ai_quant.search.grading import Grader


class Candidate:
    """The build of one explicit recipe. Its size and its grade are measured when first asked for."""

    def __init__(self, built: Build, grader: Grader) -> None:
        self.built = built
        self._grader = grader

    @cached_property
    def bytes(self) -> int:
        """The size of its file."""
        return size_of(self.built.graph)

    @cached_property
    def grade(self) -> Grade:
        """Its grade on the samples of the search."""
        grade = self._grader.grade(self.built.graph)
        logging.debug("a candidate has %s dB after %s", grade.output_snr_db, self.built.recipe.settings.steps)
        return grade


class Candidates:
    """All that one search has built of a job's model."""

    def __init__(self, job: Job, grader: Grader) -> None:
        self._job = job
        self._grader = grader
        self._known: list[tuple[Recipe, Candidate]] = []  # a recipe has no hash, and a search builds a few dozen

    def get(self, recipe: Recipe) -> Candidate:
        """Return the candidate of an explicit recipe, building it unless it is known."""
        for known, candidate in self._known:
            # Equal recipes give equal bytes, but their explanations also quote the rules' reasons.
            if known == recipe and _reasons(known) == _reasons(recipe):
                return candidate
        candidate = Candidate(build(self._job, recipe), self._grader)
        self._known.append((recipe, candidate))
        return candidate


def _reasons(recipe: Recipe) -> list[str]:
    return [rule.why for rule in recipe.rules]
