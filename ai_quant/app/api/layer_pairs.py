"""Pair the layers of two models, of which the quantized one may have lost its dead channels."""

from ai_quant.evaluation.pairing import Pairing
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.writer import model_bytes
from ai_quant.pipeline.calibration.statistics import Statistics
from ai_quant.pipeline.recovery import drop_dead_channels
from ai_quant.recipes.library import load_recipe


def paired_layers(original: Graph, quantized: Graph) -> tuple[Pairing, bytes | None]:
    """Return the pairing, and the float model without its dead channels if more layers match in that form."""
    pairing = Pairing(original, quantized)
    sizes = {tensor.name: tensor.size for tensor in quantized.tensors.values() if not tensor.is_constant}
    if any(sizes.get(tensor.name, tensor.size) < tensor.size for tensor in original.tensors.values()):
        recipe = load_recipe("weight_only_wi8_afp32")
        graph, _ = drop_dead_channels(pairing.graph, recipe.match(original), Statistics({}, 0), recipe.settings)
        if graph is not pairing.graph:
            content = bytes(model_bytes(graph))
            pruned = Pairing(read_model(content), quantized)
            if len(pruned.layers) > len(pairing.layers):
                return pruned, content
    return pairing, None
