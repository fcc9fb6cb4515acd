"""Quantize without the check's child process, for tests that run the result themselves."""

from ai_quant.api.quantize import make_job
from ai_quant.model.writer import model_bytes
from ai_quant.pipeline import plan_job
from ai_quant.stages import lower_plan


def quantized(model, recipe, data=None, io=None, stats=None, **settings):
    planned = plan_job(make_job(model, recipe, data, stats, io, False, settings))
    return model_bytes(lower_plan(planned.plan, planned.recipe.settings))
