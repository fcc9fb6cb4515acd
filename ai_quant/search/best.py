"""The search of `"recovery": "best"`: find out by measuring which recovery steps help a model."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ai_quant.base.progress import track
from ai_quant.errors import RefusedFormError
from ai_quant.evaluation.metrics import SNR_LIMIT_DB
from ai_quant.pipeline.build import Build, build
from ai_quant.pipeline.job import Job
from ai_quant.recipes.rules import Recipe
from ai_quant.recipes.settings import EQUALIZATION_STEPS, RECONSTRUCTION_STEPS, RECOVERY_STEPS, SMOOTH
from ai_quant.search.candidates import Candidate, Candidates
from ai_quant.search.effort import effort_of, timely_steps, with_steps
from ai_quant.search.measuring import CandidateEvaluator

Steps = tuple[str, ...]

_CHANCE_DB = 1.0  # until the layers are reconstructed, chance offsets move the SNR by about this much
_HOPELESS_DB = 6.0  # a step that loses a whole bit is not worth a slow fit


class RecoverySearch:
    """Tries sets of recovery steps on a recipe whose rules are explicit, and judges them on held-out samples.

    A build for which `is_allowed` is false loses to every other.
    """

    def __init__(self, job: Job, recipe: Recipe, is_allowed: Callable[[Build], bool] | None = None) -> None:
        self._is_allowed = is_allowed
        self._split = split = job.require_samples(recipe)
        self._judged = judged = split.validation
        self._job = job
        self._recipe = recipe
        self._evaluator = CandidateEvaluator(job, lambda: judged.samples, needs_all=True, task=recipe.settings.task)
        self._candidates = Candidates(job, self._evaluator)
        self._merits: dict[Steps, float] = {}  # of the sets that ran, in the order in which they were tried

    def run(self) -> Build:
        return replace(self._best(), chosen_by=self._judged.places)

    def _best(self) -> Build:
        """Return the build whose outputs are closest to the float model's, with a remark that tells of the choice."""
        plain = self._plain()
        try:
            baseline = self._merit(plain)
        except RefusedFormError as cause:
            return _remarked(plain, f"no recovery, as LiteRT cannot run the model to measure it ({cause.reason})")

        effort = effort_of(self._recipe.settings)
        usual: Steps = RECOVERY_STEPS
        # Where all steps together clearly gain, leaving one out seldom gains more, and that takes most of the time.
        is_clear = effort.best_reconstructions == 1 and self._try(usual) - baseline > _CHANCE_DB + _margin_db(plain)
        if not is_clear:
            usual = self._try_each_step(effort.best_reconstructions)
        chosen = self._winner(plain, usual)
        if chosen is plain:
            return _remarked(plain, "no step of recovery beats plain min-max")
        gain = _mean_quality(chosen) - _mean_quality(plain)
        found = f"gains {gain:.1f} dB" if gain > 0 else "is within chance of none"
        return _remarked(chosen, f"recovery by {', '.join(chosen.steps)} {found} on {self._judged.description}")

    def _try_each_step(self, fits: int) -> Steps:
        """Try the quick steps in turn, and so many sets with slow ones. Return the set of all that do no harm."""
        most = self._try(())
        kept: Steps = ()
        harmless: Steps = ()
        best_quick: Steps = ()
        for step in track(EQUALIZATION_STEPS, "recovering", "step"):
            steps = (*kept, step)
            merit = self._try(steps)
            if merit > most:
                most, best_quick = merit, steps
            if most - merit < _CHANCE_DB:
                kept = steps
            if most - merit < _HOPELESS_DB:
                harmless = (*harmless, step)
        slow_sets = [(*steps, *RECONSTRUCTION_STEPS) for steps in (harmless, kept, best_quick)]
        slow_sets += [(*kept, step) for step in RECONSTRUCTION_STEPS if step != SMOOTH]
        for steps in list(dict.fromkeys(slow_sets))[:fits]:
            self._try(steps)
        return slow_sets[0]

    def _winner(self, plain: Candidate, usual: Steps) -> Candidate:
        """Return the best of the sets that ran, which is `usual` in doubt, or `plain` if that set gains nothing."""
        best = max(self._merits, key=self._merits.__getitem__, default=())
        if usual in self._merits and not self._surely_leads(self._candidate(best), self._candidate(usual)):
            best = usual
        if not best or self._merits[best] <= -SNR_LIMIT_DB:
            return plain
        chosen = self._candidate(best)
        gain = _mean_quality(chosen) - _mean_quality(plain)
        if gain > _margin_db(plain):
            return chosen
        is_in_doubt = gain > 0 or (best == usual and not self._surely_leads(plain, chosen))
        return chosen if is_in_doubt and self._wins_on_fitted(chosen, plain) else plain

    def _surely_leads(self, candidate: Candidate, usual: Candidate) -> bool:
        """All steps together are most often the best, and a few samples rank candidates mostly by chance."""
        chance = _CHANCE_DB + 2 * max(_margin_db(candidate), _margin_db(usual))
        return self._merit(candidate) - self._merit(usual) > chance

    def _wins_on_fitted(self, chosen: Candidate, plain: Candidate) -> bool:
        """A small gain may be chance. It is, if the samples that favour the recovery do not show it."""
        fitted = self._split.fit_subset
        evaluator = CandidateEvaluator(self._job, lambda: fitted, task=self._recipe.settings.task)
        before, after = (_mean_quality(Candidate(own.built, evaluator)) for own in (plain, chosen))
        return after > before

    def _plain(self) -> Candidate:
        """Return what the user would get without recovery: min-max ranges from all the samples."""
        settings = replace(self._recipe.settings, recovery=(), hold_out=None)
        return Candidate(build(self._job, replace(self._recipe, settings=settings)), self._evaluator)

    def _try(self, steps: Steps) -> float:
        """Return the merit of these steps, or the lowest possible if LiteRT cannot run the result, or time is up."""
        if self._job.deadline.has_passed or timely_steps(self._job, self._split, steps) != steps:
            return -SNR_LIMIT_DB
        try:
            self._merits[steps] = self._merit(self._candidate(steps))
        except RefusedFormError:
            return -SNR_LIMIT_DB
        return self._merits[steps]

    def _merit(self, candidate: Candidate) -> float:
        """Return the decibels by which candidates are compared."""
        if self._is_allowed and not self._is_allowed(candidate.built):
            return -SNR_LIMIT_DB
        return _mean_quality(candidate)

    def _candidate(self, steps: Steps) -> Candidate:
        return self._candidates.get(with_steps(self._recipe, steps))


def _margin_db(candidate: Candidate) -> float:
    return max(candidate.quality.margins_db, default=0)


def _mean_quality(candidate: Candidate) -> float:
    """Return the mean quality of the outputs, each taken halfway to its SNR where that is higher.

    A task that counts a handful of boxes or answers cannot rank candidates alone: it hides gains of 10 dB in chance.
    """
    quality = candidate.quality
    if not quality.output_snr_db:
        return SNR_LIMIT_DB
    snrs = np.array(list(quality.output_snr_db.values()))
    return float(np.mean(quality.qualities + np.maximum(snrs - quality.qualities, 0) / 2))


def _remarked(candidate: Candidate, remark: str) -> Build:
    return replace(candidate.built, remarks=(remark,))
