"""The estimates of time and RAM, beside what LiteRT takes."""

import pytest

import ai_quant
from ai_quant.evaluation.evaluator import Original
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.source import ModelSource
from ai_quant.pipeline.job import Job
from ai_quant.search.footprint_meter import FootprintMeter
from tests.support.nets import Net


def heavy_weights():
    net = Net(samples=2)
    x = net.feed("x", (4, 1024))
    for _ in range(4):
        x = net.dense(x, 1024)
    return net.model(x), net.data


def heavy_activations():
    net = Net(samples=2)
    x = net.feed("x", (1, 192, 192, 16))
    for _ in range(3):
        x = net.depthwise(net.conv(x, 16))
    return net.model(x), net.data


@pytest.mark.parametrize("make", [heavy_weights, heavy_activations])
@pytest.mark.parametrize("recipe", ["weight_only_wi8_afp32", "static_wi8_ai8"])
def test_the_estimate_of_private_ram_is_near_what_litert_takes(make, recipe):
    model, data = make()
    job = Job(ModelSource.open(model), data=data)
    meter = FootprintMeter(Original(job.source, job.original, job.state), job.settings, job.samples.head)
    quantized = read_model(ai_quant.quantize(model, recipe, data, allow_inaccurate=True).quantized_model)
    measured, estimated = meter.of(quantized), meter.estimate(quantized)
    assert measured.is_timed and measured.time_ratio > 0 and measured.ram_bytes != estimated.ram_bytes
    assert estimated.ram_bytes == pytest.approx(measured.ram_bytes, rel=0.3)
    assert estimated.original_ram_bytes == pytest.approx(measured.original_ram_bytes, rel=0.3)
