"""What `auto` tries first on a transformer: smoothed dynamic int8 layers, with float norms and attention.

Static layers are no faster there, and lose far more. This form also needs no calibration and no probes.
Past it, each few decibels cost twice the time, so it stands unless the task is at risk.
"""

from ai_quant.litert.model.graph import Graph
from ai_quant.litert.ops.layer import Layer
from ai_quant.litert.targets import latency
from ai_quant.recipes.rules import Recipe
from ai_quant.recipes.settings import RECONSTRUCTION_STEPS, SMOOTH
from ai_quant.search.effort import steps_of, with_steps
from ai_quant.search.recipes import RecipeWriter

_NARROWEST = 128  # channels; with fewer, the ops between the layers take most of the time
_BACKBONE_SHARE = 0.1  # of the time; convolutions with less are not worth the two passes that fit them


def smoothed_recipe(graph: Graph, writer: RecipeWriter) -> Recipe | None:
    """Return that form's recipe, if `graph` is a transformer, and the settings leave the choice to `auto`."""
    settings = writer.settings
    is_open = settings.cost and settings.recovery is None and not settings.has_integer_io and not writer.pinned
    if not (is_open and SMOOTH in steps_of(settings) and _is_transformer(graph)):
        return None
    convolving = sum(latency.op_seconds(graph, op) for op in graph.ops("CONV_2D", "DEPTHWISE_CONV_2D"))
    has_backbone = convolving > _BACKBONE_SHARE * latency.model_seconds(graph)
    recipe = with_steps(writer.int8_weights(), RECONSTRUCTION_STEPS if has_backbone else (SMOOTH,))
    return recipe if SMOOTH in recipe.settings.steps else None


def _is_transformer(graph: Graph) -> bool:
    has_attention = any(not graph.constant(op.inputs[1]) for op in graph.ops("BATCH_MATMUL")) and any(
        graph.ops("SOFTMAX")
    )
    layers = filter(None, (Layer.of(graph, op) for op in graph.ops("FULLY_CONNECTED")))
    return has_attention and any(min(layer.channels, layer.outputs) >= _NARROWEST for layer in layers)
