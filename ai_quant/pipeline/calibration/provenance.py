"""Record in statistics what they were made from, and refuse those that cannot serve a model."""

from collections.abc import Iterator

import numpy as np

from ai_quant.data.doubts import IF_RIGHT
from ai_quant.data.misscaling import scale_doubts
from ai_quant.data.samples import Samples
from ai_quant.errors import DataError
from ai_quant.litert.model.calls import StatePairs
from ai_quant.litert.model.constants import Stored
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.model.source import ModelSource
from ai_quant.litert.ops.inputs import Kind, input_roles
from ai_quant.pipeline.calibration.statistics import Provenance, Statistics

_PIECES = 3  # of each constant; training changes all of it
_PIECE_BYTES = 1 << 10
_STAND_INS = 8  # synthetic pictures, for samples of which only the range is known


def weights_id(graph: Graph) -> str:
    """Return a short hash of pieces of every weight. Names, metadata, shapes of inputs and the order do not count."""
    import hashlib

    digests = set()
    for tensor in graph.tensors.values():
        if isinstance(tensor.data, Stored) and (tensor.dtype not in ("int32", "int64") or tensor.is_quantized):
            raw = tensor.data.raw
            starts = {max(len(raw) - _PIECE_BYTES, 0) * piece // (_PIECES - 1) for piece in range(_PIECES)}
            pieces = (raw[start : start + _PIECE_BYTES].tobytes() for start in sorted(starts))
            digests.add(hashlib.sha256(b"".join(pieces)).digest())
            tensor.data.release(0, tensor.data.row_count)
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]


def provenance_of(graph: Graph, samples: Samples) -> Provenance:
    """Return the record of statistics from these samples, after a pass over them."""
    return Provenance(weights_id(graph), bool(samples.notes.synthesized), tuple(samples.doubts))


def refuse_unfit(
    statistics: Statistics, where: str, source: ModelSource, graph: Graph, state: StatePairs, samples: Samples | None
) -> None:
    """Raise if saved statistics are of other weights, or of samples that were synthetic or looked wrong.

    A flaw passes if the user's own `samples` have it too, as the verdict then allows for it.
    """
    record = statistics.provenance
    doubts = record.doubts
    if record.weights_id is None:
        if statistics.model_id not in (None, source.fingerprint):
            raise DataError(f"{where}: made from another file than {source.name}; calibrate again, {IF_RIGHT}")
        if statistics.metadata:  # which plain dictionaries lack, as they come from a script's own samples
            doubts += tuple(_doubts_of_ranges(graph, state, statistics))
    elif record.weights_id != weights_id(graph):
        raise DataError(f"{where}: made from other weights than those of {source.name}; calibrate again, {IF_RIGHT}")
    if samples and (doubts or record.is_synthetic):
        samples.head()  # which opens them
    if record.is_synthetic and not (samples and samples.notes.synthesized):
        problem = "made from synthetic samples, whose ranges real inputs may pass"
        raise DataError(f"{where}: {problem}; calibrate on real samples, or pass --trust-data (trust_data=True)")
    if doubts and not (samples and samples.doubts):
        problem = doubts[0].partition("; ")[0]
        raise DataError(f"{where}: made from doubtful samples ({problem}); calibrate on right ones, {IF_RIGHT}")


def _doubts_of_ranges(graph: Graph, state: StatePairs, statistics: Statistics) -> Iterator[str]:
    """Yield what is surely wrong with the pictures behind statistics that have no record, going by their range."""
    from ai_quant.data.sources.synthetic.source import SyntheticData

    for signature in graph.entry_points:
        if len(signature.inputs) != 1:
            continue
        (index,) = signature.inputs.values()
        tensor = graph.tensors[index]
        low, high = statistics.ranges.get(tensor.label, (0, 0))
        if low < high and np.abs([low, high]).max() < 1e8 and input_roles(graph)[index].kind is Kind.PICTURE:
            pictures = Samples(graph, {signature.key: SyntheticData(range=(low, high), count=_STAND_INS)}, state)
            yield from (doubt.message for doubt in scale_doubts(graph, state, list(pictures)) if doubt.is_sure)
