"""Keep the int4 value -8 from the one kernel that misreads it.

Without XNNPACK, LiteRT 2.3 and older repack the weights of a dynamic FULLY_CONNECTED as the unsigned `value + 7`. The
result is then wrong, with no error. Blockwise weights take another kernel, and keep -8.
"""

from dataclasses import replace

from ai_quant.algorithms.base import WeightFormat
from ai_quant.algorithms.registry import AlgorithmName
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.model.qparams import Decoded
from ai_quant.litert.targets.runtimes import Release
from ai_quant.pipeline.params.plan import OpPlan
from ai_quant.recipes.config import Mode

_LOWEST = -8
_FIXED_IN = Release.of((2, 4), is_litert=True)


def reads_lowest_int4(oldest_runtime: Release | None) -> bool:
    """Tell whether the user has ruled out every release with that kernel."""
    return oldest_runtime is not None and oldest_runtime.litert >= _FIXED_IN.litert


def without_lowest_int4(graph: Graph, plan: OpPlan) -> OpPlan:
    """Return the plan with its weights limited to -7 to 7, where its kernel needs that and the values are ours."""
    was_trained = plan.rule is not None and plan.rule.algorithm_key == AlgorithmName.DEQUANTIZED_WEIGHT_RECOVERY
    narrowed = {}
    for slot, weight_format in plan.formats.items():
        data = graph.tensors[plan.op.inputs[slot.position]].data
        came_as_int4 = isinstance(data, Decoded) and data.source.dtype == "int4"
        if _misreads_lowest(plan, weight_format) and not (came_as_int4 or was_trained):
            narrowed[slot] = replace(weight_format, narrow_int4=True)
    return replace(plan, formats={**plan.formats, **narrowed}) if narrowed else plan


def warn_of_lowest_int4(plan: OpPlan) -> OpPlan:
    """Return the plan, with a warning if the model or an override has put -8 before that kernel."""
    for slot, weight_format in plan.formats.items():
        is_ours = weight_format.narrow_int4 and slot not in plan.quant_specs
        if is_ours or slot not in plan.encodings or not _misreads_lowest(plan, weight_format):
            continue
        quantized = plan.encodings[slot].data
        if quantized and any(rows.min() == _LOWEST for _, rows in quantized.chunks()):
            why = "its given int4 weights hold -8, which LiteRT 2.3 and older compute wrongly without XNNPACK"
            return plan.because(why, warn=True)
    return plan


def _misreads_lowest(plan: OpPlan, weight_format: WeightFormat) -> bool:
    is_dynamic_layer = plan.mode is Mode.DYNAMIC and plan.op.kind == "FULLY_CONNECTED"
    return is_dynamic_layer and weight_format.dtype == "int4" and not weight_format.block
