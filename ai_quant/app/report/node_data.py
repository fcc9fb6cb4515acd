"""The files that Model Explorer lays over a graph as node data."""

from collections.abc import Sequence
from typing import Any

from ai_quant.evaluation.layers import Layer

_COLOURS = {15: "#e8706a", 25: "#f3b562", 35: "#fbeaa0", 100: "#d5efd8"}  # by the SNR up to which each applies


def node_data(layers: Sequence[Layer]) -> dict[str, Any]:
    """Return each layer's own SNR, in fixed bands of colour."""
    # A key is an output tensor's name, or a node's id. That is the op's index, which only one subgraph can claim.
    has_ids = len({layer.subgraph for layer in layers}) == 1
    snrs: dict[str, float | None] = {}
    for layer in layers:
        if layer.is_named:
            snrs[layer.name] = layer.own_snr_db
        elif has_ids and layer.index is not None:
            snrs[str(layer.index)] = layer.own_snr_db
    return {
        "results": {key: {"value": snr} for key, snr in snrs.items() if snr is not None},
        "thresholds": [{"value": up_to, "bgColor": colour, "textColor": "black"} for up_to, colour in _COLOURS.items()],
    }
