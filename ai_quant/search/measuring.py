"""Measure a search's candidates against the float model, whose outputs are computed once."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np

from ai_quant.base import text
from ai_quant.data.given_labels import paired_labels
from ai_quant.data.split import ONE_IN
from ai_quant.errors import CheckError, CrashError, DataError, InterpreterError, RefusedFormError
from ai_quant.evaluation.accuracy import MetricFunction, Score, labels_at, task_metric
from ai_quant.evaluation.evaluator import Evaluator, Metric, Model, Original
from ai_quant.evaluation.footprint import Footprint
from ai_quant.evaluation.metrics import Output, OutputSnrs, decibels, output_title
from ai_quant.evaluation.quality import Quality
from ai_quant.evaluation.tasks.loss import VARIATION
from ai_quant.evaluation.tasks.meter import OutputFigures, TaskMeter
from ai_quant.evaluation.tasks.task import AMPLE_DB, TaskFigures
from ai_quant.evaluation.verdict import LIMITS
from ai_quant.litert.model.calls import Sample
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.ops.output_kinds import DETECTIONS, RECONSTRUCTION, SCORES, OutputKind, stated_kinds
from ai_quant.litert.runtime.model_process import RunRequest
from ai_quant.litert.runtime.recording import Recording, record
from ai_quant.pipeline.build import Build
from ai_quant.pipeline.job import Job
from ai_quant.recipes.settings import Settings
from ai_quant.search.footprint_meter import FootprintMeter

MAX_OUTPUT_BYTES = 512 << 20  # of the float model's recording, which takes this much temporary disk space
_SPARE_DB = 6.0
_SPARE_DB_BY_KIND = {DETECTIONS: 15.0, SCORES: 15.0, "function": math.inf}  # most of a detector's values are never read


@contextmanager
def refusing_form(name: str) -> Iterator[None]:
    """Blame a quantized form of the model `name` for what LiteRT raises in this block."""
    try:
        yield
    except CrashError as cause:
        fix = "check the free memory, or try a named recipe"
        raise CheckError(
            f"{name}: LiteRT died on a quantized form ({cause.reason}), so nothing was written; {fix}"
        ) from None
    except InterpreterError as cause:
        message = (
            f"{name}: LiteRT refuses a quantized form ({cause.reason}), so nothing was written; try another recipe"
        )
        raise RefusedFormError(message, cause.reason) from None


class CandidateEvaluator:
    """Measures quantized forms of a job's model on one set of samples.

    Samples past `MAX_OUTPUT_BYTES` of outputs go unused. With `needs_all`, the float model runs again instead.
    Without `by_task` the quality of an output is its SNR, unless its values are names or come in any order.
    """

    def __init__(
        self,
        job: Job,
        samples: Callable[[], Iterable[Sample]],
        needs_all: bool = False,
        task: Mapping[str, OutputKind] | None = None,
        by_task: bool = True,
    ) -> None:
        self._by_task = by_task
        self._kinds = stated_kinds(job.original, task or {})
        self._original = Original(job.source, job.original, job.state)
        self._samples = samples
        self._needs_all = needs_all
        self._task: Callable[[], Metric] | None = None
        self._meter: FootprintMeter | None = None
        self.warnings: list[str] = []  # about the labels

    @cached_property
    def expected(self) -> Recording:
        """The float model's outputs."""
        return record(self._original.request(), self._samples(), MAX_OUTPUT_BYTES).or_raise()

    @cached_property
    def outputs(self) -> list[Output]:
        """The outputs that hold real numbers, which are those that are measured."""
        found: dict[Output, None] = {}
        for key, values in self.expected.outputs():
            found |= {(key, name): None for name, value in values.items() if value.dtype.kind != "c"}
        return list(found)

    def score_task(self, task: Callable[[], Metric]) -> None:
        """Add a score on the task to every quality. Labels that do not fit are refused now, before the search."""
        self._task = task
        self.quality_of_original()

    def quality_of_original(self) -> Quality:
        return self._measure(None)

    def measure(self, quantized: Graph) -> Quality:
        """Run a quantized form on the samples. Raises `RefusedFormError` if LiteRT runs only the float model."""
        with refusing_form(self.expected.request.name), self._original.written_form(quantized) as request:
            return self._measure(request)

    def meter(self, settings: Settings) -> FootprintMeter:
        """Return the meter of time and RAM. All candidates of a search have one target, so the first settings count."""
        self._meter = self._meter or FootprintMeter(self._original, settings, self._samples)
        return self._meter

    def footprint(self, built: Build) -> Footprint:
        with refusing_form(self._original.source.name):
            return self.meter(built.recipe.settings).of(built.graph)

    def _measure(self, request: RunRequest | None) -> Quality:
        graph = self._original.graph
        metrics: list[Callable[[], Metric]] = [
            partial(OutputSnrs, graph),
            partial(TaskMeter, graph, self._original.state, self._kinds),
        ]
        if self._task:
            metrics.append(self._task)
        is_cut_short = self._needs_all and self.expected.output_bytes > MAX_OUTPUT_BYTES
        sample_count = 0

        def samples() -> Iterator[Sample]:
            nonlocal sample_count
            limited = itertools.islice(self._samples(), None if is_cut_short else self.expected.sample_count)
            for number, sample in enumerate(limited):
                sample_count = number + 1
                yield sample

        with ExitStack() as stack:
            reference: Model = self.expected
            if is_cut_short:
                reference = stack.enter_context(self._original.answering(self._original.request(), samples))
            model = stack.enter_context(self._original.answering(request, samples)) if request else self.expected
            results = Evaluator(reference, samples, metrics).measure(model)
        outputs: dict[str, OutputFigures] = results[1].figures()
        score = _least_agreement({title: own.task for title, own in outputs.items() if own.task and own.leads_task})
        if self._task:
            score, self.warnings = results[2]
        # A signature may have samples only past the recording, so the outputs come from the results.
        measured = {output: figures for output, figures in results[0].items() if self._is_measured(output)}
        snrs = {output_title(self._original.graph, *output): own.snr_db for output, own in measured.items()}
        margins = tuple(own.margin_db for own in measured.values())
        task_db = {title: _task_db(own, snrs[title]) for title, own in outputs.items() if self._goes_by_task(own)}
        is_harmed = any(_is_harmed(own, snrs[title]) for title, own in outputs.items())
        return Quality(sample_count, snrs, margins, score, task_db, is_harmed)

    def _goes_by_task(self, output: OutputFigures) -> bool:
        return self._by_task or output.variation is None or not output.is_judged

    def _is_measured(self, output: Output) -> bool:
        key, name = output
        graph = self._original.graph
        signature = next(signature for signature in graph.entry_points if signature.key == key)
        return not graph.tensors[signature.outputs[name]].dtype.startswith("complex")


def _task_db(output: OutputFigures, snr_db: float) -> float:
    """Return the quality of an output: that of its task, or for plain values their SNR, unless that hides an error."""
    task, variation = output.task, output.variation
    if not output.is_judged:
        return max(snr_db, AMPLE_DB + _SPARE_DB)
    if variation is None:
        return AMPLE_DB if task is None or task.quality_db is None else task.quality_db
    if task is None or task.quality_db is None:
        points = max(
            loss.points for loss in (variation.whole, *(own.loss for own in variation.slices if own.is_joined))
        )
        return min(decibels(100, points) + _SPARE_DB, snr_db)
    # Applications read the values too, such as a probability, so a safe task excuses only so much noise in them.
    return min(task.quality_db, variation.centred_db + _SPARE_DB_BY_KIND.get(task.kind, _SPARE_DB))


def _is_harmed(output: OutputFigures, snr_db: float) -> bool:
    """Tell whether a task surely loses half of what would degrade it, or has the noise that degrades plain values."""
    task = output.task
    if any(loss.low > LIMITS[loss.measure].degraded / 2 for loss in (task.losses if task else ())):
        return output.is_judged
    # Of a reconstruction only the error is read, and its values barely differ between normal samples.
    by_error = task.quality_db if task and task.kind == RECONSTRUCTION else None
    return (by_error or _task_db(output, snr_db)) < decibels(100, LIMITS[VARIATION].degraded) + _SPARE_DB


def _least_agreement(tasks: Mapping[str, TaskFigures]) -> Score | None:
    """Return the agreement with the float model of the output that has least, which stands in for labels."""
    scores = [Score(found[0], 1.0, found[1], title) for title, task in tasks.items() if (found := task.agreement)]
    return min(scores, key=lambda score: score.after, default=None)


def evaluators(
    job: Job,
    labels: Any,
    metric: MetricFunction | None,
    is_score_needed: bool,
    task: Mapping[str, OutputKind],
    by_task: bool,
) -> tuple[CandidateEvaluator, CandidateEvaluator]:
    """Return the evaluator for the samples of the search, and the one for those that the job holds out."""
    split = job.split(hold_out=True)
    assert split
    samples = split.samples
    marks = np.array([is_held_out for _, is_held_out in split.marked()])
    if not marks.any():
        raise DataError(
            f"{samples.name}: it has {text.counted(len(marks), 'sample')}, and tune holds one in {ONE_IN} out "
            f"to check its result; give at least {ONE_IN}, and better some dozens"
        )
    is_asked = is_score_needed or labels is not None
    labels = paired_labels(samples, labels, are_classes=metric is None)
    if labels is None:
        labels = samples.labels

    def make_evaluator(held_out: bool) -> CandidateEvaluator:
        def stream() -> Iterator[Sample]:
            return (sample for sample, is_held_out in split.marked() if is_held_out == held_out)

        evaluator = CandidateEvaluator(job, stream, task=task, by_task=by_task)
        if not evaluator.outputs:
            raise DataError(f"{job.source.name}: it has no output of numbers to measure; use `ai-quant quantize`")
        places = np.flatnonzero(marks == held_out)[: evaluator.expected.sample_count]
        own_labels = labels_at(labels, places.tolist(), len(marks), is_asked)
        if own_labels is not None or metric is not None:
            # Labels that came with the data unasked may well not fit the model, which is then no error.
            given = own_labels if is_asked else None
            evaluator.score_task(partial(task_metric, job.original, given, metric, lambda: own_labels))
        elif is_score_needed and evaluator.quality_of_original().score is None:
            fix = 'pass --labels, or data with an array "labels", or state a --task, or use --min-snr'
            raise DataError(f"{samples.name}: a drop in accuracy needs labels; {fix}")
        return evaluator

    return make_evaluator(held_out=False), make_evaluator(held_out=True)
