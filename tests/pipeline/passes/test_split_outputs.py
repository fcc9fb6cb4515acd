"""An output that packs unlike ranges becomes one output for each."""

import numpy as np
import pytest

import ai_quant
from ai_quant.errors import PlanError
from tests.support import litert
from tests.support.nets import Net, two_layers

STATIC = "static_wi8_ai8"


def detector(signature="serving_default"):
    net = Net(samples=32)
    x = net.feed("x", (1, 6, 16))
    corners = [net.dense(x, weights=net.normal(2, 16, scale=100)) for _ in range(2)]
    return net.model(net.concat(*corners, net.op("LOGISTIC", net.dense(x, 3))), signature=signature), net.data


@pytest.mark.parametrize("signature", ["serving_default", None])
@pytest.mark.parametrize(("recipe", "target"), [(STATIC, None), ("auto", "ethos-u"), ("auto", "tflite-micro")])
def test_each_part_keeps_its_values(recipe, target, signature):
    model, data = detector(signature)
    result = ai_quant.quantize(model, recipe, data, target=target, split_outputs=True)
    (whole,) = litert.run(model, data).values()
    boxes, scores = litert.run(result, data).values()
    assert min(litert.snr_db(whole[..., :4], boxes), litert.snr_db(whole[..., 4:], scores)) > 33
    assert not litert.float_ops(result) and [port.name[-6:] for port in result.report.ports[1:]] == [":part0", ":part1"]
    joined = litert.snr_db(whole, np.concatenate([boxes, scores], -1))
    (compared,) = ai_quant.compare(model, result.quantized_model, data).outputs.values()
    assert compared.snr_db == pytest.approx(joined, abs=0.5)


def test_the_split_is_offered_and_refused_where_nothing_is_packed():
    model, data = detector()
    result = ai_quant.quantize(model, STATIC, data, target="ethos-u", allow_inaccurate=True)
    assert any("--split-outputs" in warning for warning in result.warnings)
    model, data = two_layers()
    with pytest.raises(PlanError, match="leave --split-outputs out"):
        ai_quant.quantize(model, STATIC, data, split_outputs=True)
