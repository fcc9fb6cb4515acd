"""Turn the setting `io` into the rules for a model's inputs and outputs."""

from dataclasses import replace

from ai_quant.algorithms.registry import AlgorithmName
from ai_quant.litert.model.graph import INPUT, OUTPUT, Graph
from ai_quant.pipeline.calibration.pixel_inputs import has_task_metadata, why_no_pixels
from ai_quant.recipes.config import TensorDataType, TensorQuantizationConfig, static_config
from ai_quant.recipes.rules import Recipe, Rule


def with_io_rules(recipe: Recipe, graph: Graph) -> Recipe:
    """Return the recipe with the rules that its `io` stands for. One that departs from it says why."""
    io = recipe.settings.io
    if not io:
        return recipe
    title = f"--io {','.join(io)}"
    types = {INPUT: io[0], OUTPUT: io[-1]}
    reasons = {}
    if io == ("uint8",) and has_task_metadata(graph) and not recipe.settings.target.integer_only:
        reasons = _kept_float_for_mediapipe(graph)
    rules = (_rule(end, "float" if end in reasons else types[end], title, reasons.get(end, "")) for end in types)
    return replace(recipe, final_rules=tuple(rules))


def _kept_float_for_mediapipe(graph: Graph) -> dict[str, str]:
    """Return why MediaPipe needs the outputs, and perhaps the inputs, to stay float."""
    reasons = {OUTPUT: "the outputs stay float, as the model has task metadata and most MediaPipe tasks read no others"}
    inputs = (graph.tensors[i] for i in graph.subgraphs[0].inputs)
    obstacles = (why_no_pixels(graph, tensor) for tensor in inputs if tensor.is_float)
    if obstacle := next(filter(None, obstacles), None):
        reasons[INPUT] = f"the inputs stay float, as {obstacle}"
    return {end: f"{why}; for another runtime, pass --io uint8,uint8" for end, why in reasons.items()}


def _rule(end: str, dtype: str, title: str, why: str) -> Rule:
    # A regex of its own keeps the rule last when the recipe is saved and loaded.
    if dtype == "float":
        return Rule("^", end, AlgorithmName.NO_QUANTIZE, title=title, why=why)
    config = static_config(16 if dtype == "int16" else 8)
    if dtype == "uint8":
        config = replace(config, activation_tensor_config=TensorQuantizationConfig(8, False, dtype=TensorDataType.UINT))
    return Rule("^", end, op_config=config, title=title)
