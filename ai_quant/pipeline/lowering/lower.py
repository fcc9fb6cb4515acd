"""The two steps of lowering: make a Plan fit its target, and turn it into the graph that is written."""

from ai_quant.litert.model.graph import Graph
from ai_quant.litert.ops.kv_cache import CacheRanges
from ai_quant.pipeline.lowering import tidy
from ai_quant.pipeline.lowering.conv_sizes import adjust_convolutions
from ai_quant.pipeline.lowering.fused import lower_fused
from ai_quant.pipeline.lowering.int8_cache import with_int8_caches
from ai_quant.pipeline.lowering.qdq import lower_qdq
from ai_quant.pipeline.lowering.rewrites import mark_rewrites
from ai_quant.pipeline.lowering.workarounds import with_safe_forms, work_around
from ai_quant.pipeline.params.apply_transforms import apply_transforms
from ai_quant.pipeline.params.plan import Plan
from ai_quant.recipes.settings import Settings


def legalize(plan: Plan, settings: Settings) -> Plan:
    """Add the ops that undo changes of basis, adjust convolutions, and choose the ops to rewrite."""
    plan = apply_transforms(plan)
    adjusts = settings.adjust_convolutions
    if adjusts is None:
        adjusts = settings.target.adjust_convolutions
    if adjusts:
        plan = adjust_convolutions(plan)
    if settings.format == "fused":
        plan = mark_rewrites(plan, settings)
    return plan


def lower(plan: Plan, settings: Settings, caches: CacheRanges | None = None) -> Graph:
    """Return the quantized graph, with fused integer ops or in the QDQ form. KV caches with ranges get int8."""
    graph = lower_fused(plan) if settings.format == "fused" else lower_qdq(plan, settings.qdq)
    if caches:
        graph = with_int8_caches(graph, caches)
    graph = with_safe_forms(work_around(graph, settings.target), settings.hazards, settings.target)
    graph = tidy.with_min_runtime_version(graph, always=settings.runtime is not None)
    if settings.channels_last:
        from ai_quant.pipeline.lowering.channels_last import with_channels_last

        graph = with_channels_last(graph)
    graph = tidy.drop_stale_metadata(tidy.make_names_unique(graph))
    if settings.target.arena and settings.target.is_micro and not settings.takes_any_type:
        from ai_quant.pipeline.lowering.micro import for_micro

        graph = for_micro(graph, settings.target.arena, keeps_runtime_version=settings.runtime is not None)
    return graph
