"""Run a quantized model beside its original, and keep all that the verdict reads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ai_quant.base.progress import track
from ai_quant.evaluation.accuracy import Score
from ai_quant.evaluation.answers import OneAnswer
from ai_quant.evaluation.evaluator import Evaluator, Metric, Model, Original
from ai_quant.evaluation.exam import Evidence, Exam
from ai_quant.evaluation.metrics import OutputErrors, output_title
from ai_quant.evaluation.tasks.meter import OutputFigures, TaskMeter
from ai_quant.evaluation.tasks.task import TaskFigures
from ai_quant.litert.model.calls import Feed, Sample
from ai_quant.litert.ops.output_kinds import OutputKind, stated_kinds

ONE_ANSWER = "the float model gives all samples one answer"


@dataclass(frozen=True)
class Measurement:
    """The figures of a quantized model on one set of samples. Outputs go by their titles."""

    evidence: Evidence
    snr_db: Mapping[str, float]
    outputs: Mapping[str, OutputFigures]
    faults: Mapping[str, str] = field(default_factory=dict)  # differences that rounding cannot explain
    score: Score | None = None
    warnings: tuple[str, ...] = ()
    flattering: "Measurement | None" = None  # on all samples, where these are only the ones that the result never saw

    @property
    def tasks(self) -> dict[str, TaskFigures]:
        """The figures of each task that has any, by its first output."""
        tasks = {title: output.task for title, output in self.outputs.items() if output.leads_task}
        return {title: task for title, task in tasks.items() if task and task.figures}


def measure(
    original: Original,
    models: tuple[Model, Model],
    exam: Exam,
    task: Mapping[str, OutputKind],
    more: Sequence[Callable[[], Metric]] = (),
) -> tuple[Measurement, list[Any]]:
    """Measure the second model against the first. Also return the results of `more` metrics, on all the samples."""
    graph = original.graph
    unseen: list[int] = []
    metrics: list[Callable[[], Metric]] = [
        partial(TaskMeter, graph, original.state, stated_kinds(graph, task)),
        partial(OneAnswer, graph),
        partial(OutputErrors, graph),
        exam.scorer(graph, only_unseen=False),
    ]
    if exam.seen:
        metrics += [partial(_Unseen, exam, make, unseen) for make in (metrics[2], exam.scorer(graph, only_unseen=True))]
    evaluator = Evaluator(models[0], lambda: track(exam.stream(), "measuring", "sample"), [*metrics, *more])
    results = evaluator.measure(models[1])
    meter, has_one_answer = results[:2]
    warnings = []
    if has_one_answer and not exam.samples.are_synthetic and not exam.samples.doubts:
        fix = "check their range, and give samples of all kinds"
        warnings.append(f"{exam.samples.name}: {ONE_ANSWER}, so they tell little of it; {fix}")

    faults = {output_title(graph, *output): stats.fault for output, stats in results[2].items() if stats.fault}
    warnings += results[3][1]

    def measurement(numbers: Sequence[int], first: int, flattering: Measurement | None) -> Measurement:
        errors, (score, _) = results[first : first + 2]
        is_seen = bool(exam.seen) and flattering is None
        evidence = exam.evidence(len(numbers), is_seen, ONE_ANSWER if has_one_answer else None)
        snrs = {output_title(graph, *output): stats.snr_db for output, stats in errors.items()}
        return Measurement(evidence, snrs, meter.figures(numbers), faults, score, tuple(warnings), flattering)

    whole = measurement(range(meter.count), 2, None)
    numbers = sorted(set(unseen))
    return measurement(numbers, 4, whole) if numbers else whole, results[len(metrics) :]


class _Unseen:
    """A metric on only those samples that the result has not seen. It notes their numbers."""

    def __init__(self, exam: Exam, make: Callable[[], Metric], numbers: list[int]) -> None:
        self._exam = exam
        self._metric = make()
        self._numbers = numbers
        self._count = 0

    def add(self, expected: Feed, actual: Feed, sample: Sample) -> None:
        if self._exam.is_unseen(self._count):
            self._metric.add(expected, actual, sample)
            self._numbers.append(self._count)
        self._count += 1

    def result(self) -> Any:
        return self._metric.result() if self._numbers else None
