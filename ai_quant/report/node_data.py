"""The files that Model Explorer lays over a graph as node data."""

from collections.abc import Sequence
from typing import Any

from ai_quant.evaluation.layers import Layer


def node_data(layers: Sequence[Layer]) -> dict[str, Any]:
    """Each layer's own SNR, in fixed bands of colour."""
    bands = {15: "#e8706a", 25: "#f3b562", 35: "#fbeaa0", 100: "#d5efd8"}
    # A key is an output tensor's name, or a node's id. That is the op's index, which only one subgraph can claim.
    has_ids = len({layer.subgraph for layer in layers}) == 1
    keyed = {
        layer.name if layer.is_named else str(layer.index): layer.own_snr_db
        for layer in layers
        if layer.is_named or (has_ids and layer.index is not None)
    }
    return {
        "results": {key: {"value": snr} for key, snr in keyed.items() if snr is not None},
        "thresholds": [{"value": up_to, "bgColor": colour, "textColor": "black"} for up_to, colour in bands.items()],
    }
