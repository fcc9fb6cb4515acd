"""Where in a quantized model the error arises."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ai_quant.base.progress import track
from ai_quant.errors import InterpreterError
from ai_quant.evaluation.fixes import Fix, Fixer
from ai_quant.evaluation.layer_meter import ScalarQParams
from ai_quant.evaluation.layer_probe import LayerProbe
from ai_quant.evaluation.outputs import LostChannels
from ai_quant.evaluation.pairing import Pairing
from ai_quant.litert.model.calls import Sample, StatePairs
from ai_quant.litert.model.graph import INPUT, Graph, Op
from ai_quant.litert.ops.table import OPS
from ai_quant.litert.runtime.limits import run_seconds
from ai_quant.litert.runtime.worker import worker

GOOD_SNR_DB = 30.0
BAD_OWN_SNR_DB = 20.0
_TENTH_DB = 10.0  # a layer this far above the outputs' SNR causes a tenth of their error
_EXACT_DB = 70.0


@dataclass(frozen=True)
class Layer:
    """A tensor of the float model, beside its match. Every SNR is in dB."""

    name: str
    op: str  # such as "CONV_2D+RELU", where the quantized model has one op for several
    subgraph: int
    index: int | None  # of its last op in the float model; None for an input
    form: str  # how it is stored, such as "int8, int4 weights per channel"
    snr_db: float
    mse: float | None
    cosine: float | None
    histogram_kl: float | None
    own_snr_db: float | None  # against the float layer, given the same inputs
    inherited_snr_db: float | None  # what a float layer would reach with those inputs
    output_snr_db: float | None  # of the worst output, if this layer's own error were the only one
    weight_snr_db: float | None
    clipped: float | None  # the share of the float values outside `chosen_range`
    clipping_share: float | None  # of the own error
    rounding_share: float | None  # of the own error, from the steps of the result's integers
    value_range: Sequence[float]
    chosen_range: Sequence[float] | None
    histogram: Sequence[int] = field(repr=False)  # of the float values, in even bins over `value_range`
    is_named: bool = True  # its name is neither missing nor repeated in the file
    is_rescaled: bool = False  # its channels were equalized, and the figures are in the new scale
    is_fitted: bool = False  # its weights are not rounded to the nearest
    loses_channels: bool = False  # whole channels of an output are smaller than its step
    is_bad: bool = False
    fix: Fix | None = None

    @property
    def adds_error(self) -> bool:
        return self.loses_channels or (self.own_snr_db is not None and self.own_snr_db < _EXACT_DB)

    def to_json(self) -> dict[str, Any]:
        fix = self.fix.to_json() if self.fix and self.is_bad else None
        return {key: value for key, value in vars(self).items() if key != "histogram"} | {"fix": fix}


def worst_first(layers: Sequence[Layer]) -> list[Layer]:
    """Sort the layers that add error: by what it does to the outputs, and where that is unknown by its own size."""

    def rank(layer: Layer) -> tuple[float, ...]:
        reach = layer.output_snr_db
        return not layer.loses_channels, not layer.is_bad, reach is None, reach or 0, layer.own_snr_db or 0

    return sorted((layer for layer in layers if layer.adds_error), key=rank)


def measure_layers(
    pairing: Pairing,
    models: Sequence[Path | bytes],
    samples: Sequence[Sample],
    state: StatePairs,
    xnnpack: bool,
    worst_snr_db: float | None,
    lost: Mapping[int, LostChannels],
    has_fast_floats: bool = True,
) -> tuple[tuple[Layer, ...], list[str]]:
    """Return the layers in running order, and warnings. `worst_snr_db` is that of the outputs, if they fall short."""
    if not samples:
        return (), []
    try:
        measures, warnings = _probe(pairing, models, samples, state, xnnpack)
    except InterpreterError as cause:
        return (), [f"the layers are not compared, as LiteRT fails when it keeps every tensor ({cause})"]
    too_coarse: set[int | None] = set()
    if worst_snr_db is not None:
        too_coarse = {_channel_loser(pairing, output, channels) for output, channels in lost.items()} - {None}
        if too_coarse and worst_snr_db >= GOOD_SNR_DB:
            worst_snr_db = None  # nothing else is wrong
    places = _places(pairing.original)
    name_counts = Counter(tensor.name for tensor in pairing.original.tensors.values())
    fixer = Fixer(pairing, has_fast_floats)
    layers = []
    for tensor_id, fields in measures:
        tensor = pairing.graph.tensors[tensor_id]
        layer = Layer(
            tensor.label,
            _op_title(pairing.layers[tensor_id]),
            *places[pairing.graph.producers[tensor_id].id],
            pairing.storage(tensor_id),
            is_named=bool(tensor.name) and name_counts[tensor.name] == 1,
            is_rescaled=pairing.is_equalized(tensor_id),
            is_fitted=pairing.is_fitted(tensor_id),
            loses_channels=tensor_id in too_coarse,
            **fields,
        )
        layers.append(_with_fix(layer, tensor_id, fixer, worst_snr_db))
    return tuple(layers), warnings


def _places(graph: Graph) -> dict[int, tuple[int, int | None]]:
    """Return each op's subgraph and its index there, by id. A virtual op has no index."""
    places: dict[int, tuple[int, int | None]] = {}
    for subgraph in graph.subgraphs:
        for index, op in enumerate(subgraph.all_ops, -1):
            places[op.id] = subgraph.index, None if op.is_boundary else index
    return places


def _op_title(ops: Sequence[Op]) -> str:
    kinds = [op.title for op in ops if op.kind != "DEQUANTIZE"] or [INPUT]
    if len(kinds) > 3:
        kinds = [kinds[0], "...", kinds[-1]]
    return "+".join(kinds)


def _with_fix(layer: Layer, tensor: int, fixer: Fixer, worst_snr_db: float | None) -> Layer:
    if layer.loses_channels:
        fix = fixer.fix_lost_channels(tensor)
        return replace(layer, fix=fix, is_bad=fix is not None)
    if not layer.adds_error:
        return layer
    if (layer.clipping_share or 0) >= 0.5 and (layer.output_snr_db or 0) >= GOOD_SNR_DB and fixer.saturates(tensor):
        return replace(layer, fix=Fix("its range is cut where the next op no longer tells values apart", "none", ()))
    allowed = 1.0 if layer.output_snr_db is None else 10 ** ((layer.output_snr_db - GOOD_SNR_DB) / 10)
    fix = fixer.fix(tensor, layer.clipping_share or 0, layer.rounding_share or 0, allowed)
    return replace(layer, fix=fix, is_bad=fix is not None and _is_bad(layer, worst_snr_db))


def _channel_loser(pairing: Pairing, tensor: int, lost: LostChannels) -> int | None:
    """Return the layer whose one scale rounds those channels of an output away, before any ops that only move them."""
    graph = pairing.graph
    found = None
    while True:
        qparams = ScalarQParams.of(pairing.matches[tensor]) if tensor in pairing.layers else None
        if qparams and lost.size < qparams.scale:
            found = tensor
        op = graph.producers.get(tensor)
        if not (op and op.kind in OPS and OPS[op.kind].keeps_values):
            return found
        sources = [i for i in op.inputs if i in graph.producers and i in pairing.layers]
        if len(sources) != 1:
            return found
        (tensor,) = sources


def _is_bad(layer: Layer, worst_snr_db: float | None) -> bool:
    if worst_snr_db is None:
        return False
    if layer.output_snr_db is None:
        return (layer.own_snr_db or 0) < BAD_OWN_SNR_DB
    return layer.output_snr_db < max(GOOD_SNR_DB, worst_snr_db + _TENTH_DB)


def _probe(
    pairing: Pairing, models: Sequence[Path | bytes], samples: Sequence[Sample], state: StatePairs, xnnpack: bool
) -> Any:
    with worker(LayerProbe, run_seconds(), *models) as probe:
        probe.call("load", state, xnnpack)
        if any(map(pairing.is_equalized, pairing.layers)):
            for sample in samples:
                probe.call("fit", *sample)
            probe.call("finish_fit")
        steps: list[tuple[str, str, Any]] = [(step, *sample) for step in ("survey", "measure") for sample in samples]
        for key in dict.fromkeys(key for key, _ in samples):
            steps.append(("trace", key, [feed for other, feed in samples if other == key]))
        for step in track(steps, "comparing layers", "step", len(steps)):
            probe.call(*step)
        return probe.call("results")
