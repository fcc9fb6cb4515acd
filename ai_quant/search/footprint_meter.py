"""Measure the time and the RAM of a quantized model on this machine, or estimate them for another."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property

from ai_quant.evaluation.evaluator import Original
from ai_quant.evaluation.footprint import Footprint
from ai_quant.litert.model.calls import Sample
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.runtime.model_process import best_seconds, running
from ai_quant.litert.runtime.segments import is_large
from ai_quant.litert.targets import latency
from ai_quant.litert.targets.micro.arena import ArenaRam
from ai_quant.litert.targets.ram import PrivateRam, RamModel
from ai_quant.recipes.settings import Settings

MOST_TIMED_RATIO = 1.1  # to the original's time; a smaller excess is within the noise of a clock
# Under these, the call would hide a model's ops, and the heap's free pages its tensors.
_LEAST_SECONDS = 10 * latency.CALL_SECONDS
_LEAST_RAM_BYTES = 2 << 20
_MOST_TRIES = 3  # a busy machine can make one measurement wrong


def ram_model(settings: Settings) -> RamModel | None:
    """Return what counts as RAM on the target, or None if nothing is known of that."""
    if settings.target.arena and settings.format == "fused":
        return ArenaRam(settings.target.arena)
    return PrivateRam() if settings.cost else None


class FootprintMeter:
    """Gives the footprint of each form of a model. It runs them on the first of `samples` if the target is this CPU.

    It is, unless the settings name another. A large model is not run, as that would hold it whole.
    """

    def __init__(self, original: Original, settings: Settings, samples: Callable[[], Iterable[Sample]]) -> None:
        self._original = original
        self._cost = settings.cost
        self._ram = ram_model(settings)
        self._is_for_this_cpu = settings.cpu is None and not is_large(original.source.size)
        self._samples = samples
        self._known: dict[Graph, Footprint] = {}

    @cached_property
    def is_timed(self) -> bool:
        seconds = self._of_original[0]
        if not (self._is_for_this_cpu and seconds and self._firsts):
            return False
        # The estimate counts a free axis as 1, and the samples have its real size.
        graph = self._original.graph
        stated = sum(graph.tensors[i].size for own in graph.entry_points for i in own.inputs.values())
        real = sum(value.size for _, feed in self._firsts for value in feed.values())
        return latency.CALL_SECONDS + (seconds - latency.CALL_SECONDS) * max(real / max(stated, 1), 1) > _LEAST_SECONDS

    def of(self, quantized: Graph) -> Footprint:
        """Return a form's footprint. One that seems slower than the original is timed again."""
        if quantized not in self._known:
            found = [self._measure(quantized) if self.is_timed else self.estimate(quantized)]
            while self.is_timed and len(found) < _MOST_TRIES and (found[-1].time_ratio or 0) > MOST_TIMED_RATIO:
                found.append(self._measure(quantized))
            self._known[quantized] = min(found, key=lambda own: own.time_ratio or 0)
        return self._known[quantized]

    def estimate(self, quantized: Graph) -> Footprint:
        (seconds, ram), (original_seconds, original_ram) = self._estimated(quantized), self._of_original
        return Footprint(seconds, original_seconds, ram, original_ram, self._ram.title if self._ram else "RAM")

    @cached_property
    def _of_original(self) -> tuple[float | None, int | None]:
        return self._estimated(self._original.graph)

    def _estimated(self, graph: Graph) -> tuple[float | None, int | None]:
        seconds = latency.CALL_SECONDS + self._cost.model_seconds(graph) if self._cost else None
        return seconds, self._ram.model_bytes(graph) if self._ram else None

    @cached_property
    def _firsts(self) -> list[Sample]:
        """The first sample of each signature."""
        firsts: dict[str, Sample] = {}
        for sample in self._samples():
            firsts.setdefault(sample[0], sample)
            if len(firsts) == len(self._original.graph.entry_points):
                break
        return list(firsts.values())

    def _measure(self, quantized: Graph) -> Footprint:
        original = self._original
        with (
            original.written_form(quantized) as request,
            running(original.request()) as before,
            running(request, original.source.size) as after,
        ):
            loading = [process.start("private_bytes", self._firsts) for process in (before, after)]
            original_ram, ram = (wait() for wait in loading)
            original_seconds, seconds = best_seconds([before, after])
        found = replace(self.estimate(quantized), seconds=seconds, original_seconds=original_seconds, is_timed=True)
        if isinstance(self._ram, PrivateRam) and min(ram, original_ram) > _LEAST_RAM_BYTES:
            return replace(found, ram_bytes=ram, original_ram_bytes=original_ram)
        return found
