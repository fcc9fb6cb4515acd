"""Build as `quantize` does, but without the check's child process, for tests that run the result themselves."""

from ai_quant.app.api.inputs import read_recipe
from ai_quant.litert.model.source import ModelSource
from ai_quant.litert.model.writer import model_bytes
from ai_quant.pipeline.job import Job
from ai_quant.search.resolve import resolve


def open_job(model, recipe, data=None, stats=None, **settings):
    loaded = read_recipe(recipe, settings)
    return Job.for_recipe(ModelSource.open(model), loaded, data, stats), loaded


def built(*arguments, **options):
    return resolve(*open_job(*arguments, **options))


def quantized(*arguments, **options):
    return model_bytes(built(*arguments, **options).graph)
