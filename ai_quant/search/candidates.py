"""The models that a search tries. Each is built once, and measured once."""

from dataclasses import replace
from functools import cached_property

from absl import logging

from ai_quant.evaluation.footprint import Footprint
from ai_quant.evaluation.metrics import Output
from ai_quant.evaluation.quality import Quality
from ai_quant.litert.model.writer import size_of
from ai_quant.pipeline.build import Build, Prepared, finish, plan, prepare
from ai_quant.pipeline.job import Job
from ai_quant.recipes.rules import Recipe
from ai_quant.recipes.settings import RECONSTRUCTION_STEPS, Settings
from ai_quant.search.effort import with_steps, without_reconstruction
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
            if _are_alike(known, recipe):
                return candidate
        candidate = Candidate(finish(self._job, plan(self._job, self._prepared(recipe))), self._evaluator)
        self._known.append((recipe, candidate))
        return candidate

    def _prepared(self, recipe: Recipe) -> Prepared:
        """Prepare the recipe, unless a candidate lacks only its slow steps, which come after planning."""
        quick = with_steps(recipe, without_reconstruction(recipe.settings.steps))
        for known, candidate in self._known if quick.settings.steps else ():
            if _are_alike(known, quick):
                prepared = candidate.built.prepared
                return replace(prepared, recipe=replace(prepared.recipe, settings=recipe.settings))
        return prepare(self._job, recipe)


def _are_alike(one: Recipe, other: Recipe) -> bool:
    """Equal recipes give equal bytes, but their explanations also quote the rules' reasons."""
    return one == other and [rule.why for rule in one.rules] == [rule.why for rule in other.rules]
