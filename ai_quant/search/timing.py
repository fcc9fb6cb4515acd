"""Time candidates on this machine's CPU where that is the target, since its kernels may be unlike the cost model's."""

from dataclasses import replace

import numpy as np
from absl import logging

from ai_quant.data.split import Split
from ai_quant.evaluation.evaluator import Original
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.runtime.model_process import best_seconds, running
from ai_quant.litert.runtime.segments import is_large
from ai_quant.litert.targets import latency
from ai_quant.pipeline.build import build
from ai_quant.pipeline.job import Job
from ai_quant.recipes.precisions import DYNAMIC_8, STATIC_8, WEIGHTS_8
from ai_quant.recipes.settings import Settings
from ai_quant.search.measuring import refusing_form
from ai_quant.search.problem import SECONDS, Problem
from ai_quant.search.space import SearchSpace

MOST_TIMED_RATIO = 1.1  # to the float model's time; a smaller excess is within the noise of a clock
_LEAST_SECONDS = 10 * latency.CALL_SECONDS  # of a model; a quicker one is not timed, as the call would hide its ops
_MOST_TRIES = 3  # a busy machine can make one measurement wrong
_FACTOR_LIMITS = (0.1, 30.0)
_STEPS_AN_OCTAVE = 4  # factors are rounded, so that the noise of a clock seldom changes a choice


class LocalTimer:
    """Times quantized forms of a job's model beside the float one, on the job's first samples."""

    def __init__(self, job: Job, split: Split | None) -> None:
        self._split = split
        self._job = job
        self._original = Original(job.source, job.original, job.state)
        self._ratios: dict[Graph, float] = {}

    @classmethod
    def for_target(cls, job: Job, settings: Settings, split: Split | None) -> "LocalTimer | None":
        """Return a timer if the model is for this CPU, as it is unless another is named, and is slow enough to time."""
        cost = settings.cost
        if cost is None or settings.cpu is not None or cost.model_seconds(job.original) < _LEAST_SECONDS:
            return None
        return None if is_large(job.source.size) else cls(job, split)  # timing would hold both models whole

    def ratio(self, quantized: Graph) -> float:
        """Return the time of a quantized form over that of the float model. One that seems slow is timed again."""
        if quantized not in self._ratios:
            with refusing_form(self._job.source.name):
                ratios = [self._measure(quantized)]
            while min(ratios) > MOST_TIMED_RATIO and len(ratios) < _MOST_TRIES:
                ratios.append(self._measure(quantized))
            self._ratios[quantized] = min(ratios)
        return self._ratios[quantized]

    def is_slow(self, quantized: Graph) -> bool:
        """Return whether a form is slower than float. One whose ops all compute on floats is not timed."""
        has_integer_kernels = any(latency.kernel_of(quantized, op) != latency.FLOAT for op in quantized.ops())
        return has_integer_kernels and self.ratio(quantized) > MOST_TIMED_RATIO

    def remarks(self, quantized: Graph) -> tuple[str, ...]:
        if quantized not in self._ratios:
            return ()
        return (f"timed on this CPU, it takes {self._ratios[quantized]:.2f} of the float model's time",)

    def retimed(self, space: SearchSpace, problem: Problem) -> Problem:
        """Return the problem with the times of static and of dynamic ops scaled, to match a model full of each."""
        costs = problem.costs.copy()
        times = problem.columns(SECONDS)
        floats = np.array(problem.uniform(space.precisions.index(WEIGHTS_8)))
        float_seconds = problem.total(tuple(floats), SECONDS).sum() + latency.CALL_SECONDS
        for index in np.flatnonzero(space.marks(STATIC_8, DYNAMIC_8)).tolist():
            takers = problem.is_allowed[:, index]
            own_seconds = problem.costs[takers, index][:, times].sum()
            if own_seconds > 0:
                assignment = tuple(np.where(takers, index, floats).tolist())
                estimated = problem.total(assignment, SECONDS).sum() + latency.CALL_SECONDS
                measured = float_seconds * self.ratio(build(self._job, space.recipe(assignment, ())).graph)
                factor = _rounded(1 + (measured - estimated) / own_seconds)
                logging.debug("%s takes %.2f times its estimate", space.precisions[index].name, factor)
                costs[:, index, times] *= factor
        return replace(problem, costs=costs)

    def _measure(self, quantized: Graph) -> float:
        assert self._split
        firsts = {sample[0]: sample for sample in reversed(self._split.samples.head())}
        with (
            self._original.written_form(quantized) as request,
            running(self._original.request()) as before,
            running(request, self._job.source.size) as after,
        ):
            for process in (before, after):
                for number, sample in enumerate(firsts.values()):
                    process.submit(number, sample)()
            float_seconds, quantized_seconds = best_seconds([before, after])
        return quantized_seconds / float_seconds


def _rounded(factor: float) -> float:
    steps = np.rint(_STEPS_AN_OCTAVE * np.log2(np.clip(factor, *_FACTOR_LIMITS)))
    return float(2 ** (steps / _STEPS_AN_OCTAVE))
