"""The models that a search tries. Each is built once, and measured once."""

from functools import cached_property

from absl import logging

from ai_quant.evaluation.footprint import Footprint
from ai_quant.evaluation.metrics import Output
from ai_quant.evaluation.quality import Quality
from ai_quant.litert.model.writer import size_of
from ai_quant.pipeline.build import Build, build
from ai_quant.pipeline.job import Job
from ai_quant.recipes.rules import Recipe
from ai_quant.recipes.settings import RECONSTRUCTION_STEPS, Settings
from ai_quant.search.measuring import CandidateEvaluator


class Candidate:
    """The build of one explicit recipe. Its size, footprint and quality are measured when first asked for."""

    def __init__(self, built: Build, evaluator: CandidateEvaluator) -> None:
        self.built = built
        self._evaluator = evaluator

    @property
    def steps(self) -> tuple[str, ...]:
        return self.built.recipe.settings.steps

    @property
    def is_fitted(self) -> bool:
        """Whether its layers are reconstructed."""
        return any(step in RECONSTRUCTION_STEPS for step in self.steps)

    @cached_property
    def bytes(self) -> int:
        """The size of its file."""
        return size_of(self.built.graph)

    @cached_property
    def footprint(self) -> Footprint:
        return self._evaluator.footprint(self.built)

    @cached_property
    def quality(self) -> Quality:
        """Its quality on the samples of the search."""
        quality = self._evaluator.measure(self.built.graph)
        logging.debug("a candidate has %s dB after %s", quality.output_snr_db, self.steps)
        return quality


class Candidates:
    """All that one search has built of a job's model."""

    def __init__(self, job: Job, evaluator: CandidateEvaluator) -> None:
        self._job = job
        self._evaluator = evaluator
        self._known: list[tuple[Recipe, Candidate]] = []  # a recipe has no hash, and a search builds a few dozen

    @property
    def outputs(self) -> list[Output]:
        """The outputs that are measured, in the order of their figures."""
        return self._evaluator.outputs

    def is_timed(self, settings: Settings) -> bool:
        """Tell whether footprints are measured on this machine."""
        return self._evaluator.meter(settings).is_timed

    def get(self, recipe: Recipe) -> Candidate:
        """Return the candidate of an explicit recipe, building it unless it is known."""
        for known, candidate in self._known:
            # Equal recipes give equal bytes, but their explanations also quote the rules' reasons.
            if known == recipe and _reasons(known) == _reasons(recipe):
                return candidate
        candidate = Candidate(build(self._job, recipe), self._evaluator)
        self._known.append((recipe, candidate))
        return candidate


def _reasons(recipe: Recipe) -> list[str]:
    return [rule.why for rule in recipe.rules]
