"""Take all samples through a model one segment at a time, so that only one segment's weights are in memory."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from ai_quant.base.progress import track
from ai_quant.base.scratch import scratch_folder
from ai_quant.litert.model.calls import Sample, StatePairs
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.runtime.activation_cache import ActivationCache
from ai_quant.litert.runtime.isolation import ending_in_time
from ai_quant.litert.runtime.segments import Segment, cut_into_segments

# A segment's weights get one part in so many of the memory budget. They are mapped and then packed by XNNPACK,
# beside the runtime and a sample's activations.
_WEIGHT_SHARE = 4
_CACHE_SHARE = 4  # the same for the activations of each form; any more go to disk

Reader = TypeVar("Reader", bound=Hashable)  # whatever waits for some tensors, such as a layer for its input


@dataclass(frozen=True)
class CachedInputs(Generic[Reader]):
    """The activations between two segments. They are valid until the run goes on."""

    ready: Mapping[Reader, list[int]]  # the readers whose tensors have just become complete, with those tensors
    floats: ActivationCache  # the values in the model itself
    quantized: ActivationCache | None  # the values in its quantized form, if that runs beside it


def run_by_segment(
    graph: Graph,
    samples: Iterable[Sample],
    state: StatePairs,
    readers: Mapping[Reader, Collection[int]],
    memory: int,
    title: str | None = None,
    quantize: Callable[[Graph], Graph] | None = None,
) -> Iterator[CachedInputs[Reader]]:
    """Yield the cached activations before the first segment and after each, until all readers have had theirs.

    `readers` gives the tensors that each waits for. Those of signatures without samples are left out, and a reader
    with no others is never ready. `title` names the progress bar. `quantize` gives the quantized form of a segment,
    and is called just before that runs, so it can use what the caller has learnt from earlier segments.
    """
    with scratch_folder() as folder:
        floats = ActivationCache(graph, ending_in_time(graph, samples), folder, memory // _CACHE_SHARE)
        quantized = floats.copy() if quantize else None
        waiting = _reachable_readers(graph, set(floats.keys), readers)
        wanted = {i for tensors in waiting.values() for i in tensors}
        segments = cut_into_segments(graph, set(floats.keys), state, wanted, memory // _WEIGHT_SHARE)
        # The first layers read the samples themselves, so a round without a segment comes first.
        rounds: list[Segment | None] = [None, *segments]
        spent: set[int] = set()
        for segment in track(rounds, title, "segment") if title else rounds:
            if segment:
                floats.run(segment)
                if quantize and quantized:
                    quantized.run(segment, quantize(segment.graph))
                spent |= segment.spent
            ready = {reader: tensors for reader, tensors in waiting.items() if all(i in floats for i in tensors)}
            yield CachedInputs(ready, floats, quantized)

            waiting = {reader: tensors for reader, tensors in waiting.items() if reader not in ready}
            unneeded = spent.difference(*waiting.values())
            spent -= unneeded
            floats.drop(unneeded)
            if quantized:
                quantized.drop(unneeded)


def _reachable_readers(
    graph: Graph, keys: Collection[str], readers: Mapping[Reader, Collection[int]]
) -> dict[Reader, list[int]]:
    """Return each reader's tensors that lie in the signatures `keys`, for the readers that have any."""
    subgraphs = (graph.subgraphs[signature.subgraph] for signature in graph.entry_points if signature.key in keys)
    reachable = {i for subgraph in subgraphs for i in subgraph.tensors}
    narrowed = {reader: sorted(reachable.intersection(tensors)) for reader, tensors in readers.items()}
    return {reader: tensors for reader, tensors in narrowed.items() if tensors}
