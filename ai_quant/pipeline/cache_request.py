"""Tell whether a model can have the int8 KV cache that its settings ask for, and get the ranges for it."""

from typing import Protocol, runtime_checkable

from ai_quant.errors import RecipeError
from ai_quant.litert.ops.composites import composite_name
from ai_quant.litert.ops.kv_cache import CacheRanges, kv_caches
from ai_quant.pipeline.job import Job
from ai_quant.recipes.settings import Settings

_FUSED_UPDATE = "odml.cache_update"


@runtime_checkable
class CacheMeter(Protocol):
    """A `Driver` that can measure its model's KV caches."""

    why_not_batched: str  # why there are no ranges

    @property
    def cache_ranges(self) -> CacheRanges | None:
        """The ranges, or None if the model has no form in which they can be measured."""


def ranges_for(job: Job, settings: Settings) -> CacheRanges | None:
    """Return the ranges of the caches if they are to be int8. Raise `RecipeError` if they cannot be."""
    if settings.kv_cache != "int8":
        return None
    fix = "leave --kv-cache out"
    others = [device.name for device in settings.target.devices if not device.runs_on_xnnpack]
    if not kv_caches(job.original, job.state):
        why = "it has no float KV cache, or a split one, which only the runtime updates"
        if any(composite_name(op) == _FUSED_UPDATE for op in job.original.ops()):
            why = f"the runtime's own kernel for {_FUSED_UPDATE} writes it"
            fix = f"export it without GPU composites, or {fix}"
    elif others:
        why = f"only the CPU is known to hold it as int8, and the target is {others[0]}"
    elif not isinstance(job.driver, CacheMeter):
        why = "its ranges are measured on the text of a language model"
        fix = f"pass text or no data with a decoder and its embedder, or {fix}"
    elif job.driver.cache_ranges is None:
        why = f"its ranges cannot be measured, as {job.driver.why_not_batched}"
    else:
        return job.driver.cache_ranges
    raise RecipeError(f"{job.source.name}: it cannot have an int8 KV cache: {why}; {fix}")
