"""The samples on which a result is judged, and which of them may have flattered it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ai_quant.base import text
from ai_quant.data.samples import Samples
from ai_quant.data.subset import MOST_SAMPLES, evenly
from ai_quant.evaluation.accuracy import MetricFunction, labels_at, task_metric
from ai_quant.evaluation.evaluator import Metric
from ai_quant.litert.model.calls import Sample
from ai_quant.litert.model.graph import Graph


@dataclass(frozen=True)
class Evidence:
    """What a measurement rests on."""

    count: int
    description: str
    is_synthetic: bool = False
    is_seen: bool = False  # the result was fitted to these samples, or chosen by them
    doubt: str | None = None  # why they may not stand for the model's real inputs
    is_users: bool = True  # and not the package's own text
    given: int = 0  # how many the user gave, of which these are a part


@dataclass(frozen=True, eq=False)
class Exam:
    """Samples with their labels. `seen` holds the places of those that fitted or chose the result."""

    samples: Samples
    seen: Collection[int] = field(default_factory=frozenset)
    places: Sequence[int] | None = None  # of the samples that are run, unless all are
    labels: Any = None  # that the user gave apart, in the order of the samples
    labels_name: str = "the labels"
    function: MetricFunction | None = None

    def within(self, most: int) -> "Exam":
        """Return the exam on about so many samples, from all over the data. Those that are not seen come first."""
        keys = self.samples.keys
        most = max(most, MOST_SAMPLES)
        if len(keys) <= most:
            return replace(self, places=None)
        places: list[int] = []
        for key in dict.fromkeys(keys):
            own = [place for place, other in enumerate(keys) if other == key]
            if self.samples.has_state:  # it needs an unbroken run, which should go on past those that it was fitted to
                places += own[: most + sum(place in self.seen for place in own[:most])]
                continue
            unseen = evenly([place for place in own if place not in self.seen], most)
            places += unseen + evenly([place for place in own if place in self.seen], most - len(unseen))
        return replace(self, places=sorted(places))

    def stream(self) -> Iterable[Sample]:
        if self.places is None:
            return self.samples
        return _at(self.samples, self.places)

    def is_unseen(self, number: int) -> bool:
        """Tell that of the sample with this number in the stream."""
        return (number if self.places is None else self.places[number]) not in self.seen

    def scorer(self, graph: Graph, only_unseen: bool) -> Callable[[], Metric]:
        """Return what makes the metric of the labels or of the user's function."""
        places = None
        if self.places is not None or only_unseen:
            every = range(len(self.samples.keys)) if self.places is None else self.places
            places = [place for place in every if not (only_unseen and place in self.seen)]

        def picked(labels: Any, is_asked: bool) -> Any:
            return labels if places is None else labels_at(labels, places, len(self.samples.keys), is_asked)

        given = picked(self.labels, is_asked=True)
        return lambda: task_metric(
            graph, given, self.function, lambda: picked(self.samples.labels, False), self.labels_name
        )

    def evidence(self, count: int, is_seen: bool, doubt: str | None) -> Evidence:
        """Describe so many of the samples."""
        samples = self.samples
        # Where only a few chose the result, the others have set its ranges, and were not held out.
        is_held_out = not is_seen and bool(self.seen) and 2 * len(self.seen) >= len(samples.keys)
        noun = "synthetic sample" if samples.are_synthetic else "held-out sample" if is_held_out else "sample"
        description = text.counted(count, noun)
        if is_seen and not samples.are_synthetic:
            description += " that helped to make it"
        if samples.doubts:
            doubt = "the samples look wrong, as a warning tells"
        given = len(samples.keys) if self.seen or self.places else count
        return Evidence(count, description, samples.are_synthetic, is_seen, doubt, given=given)


def _at(samples: Iterable[Sample], places: Sequence[int]) -> Iterator[Sample]:
    wanted = set(places)
    for place, sample in enumerate(samples):
        if place in wanted:
            yield sample
        if place == places[-1]:
            return
