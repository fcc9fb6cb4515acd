"""Synthetic samples: the kind of each input, its range, and their use by any recipe."""

import numpy as np
import pytest

import ai_quant
from ai_quant import SyntheticData
from ai_quant.data.samples import Samples
from ai_quant.errors import DataError
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.ops.inputs import Kind, input_roles
from tests.support import litert
from tests.support.nets import RELU, Net, ints, options, two_layers


def columns(model, data="synthetic"):
    samples = Samples(read_model(model), data)
    feeds = [feed for _, feed in samples]
    return {name: np.stack([feed[name] for feed in feeds]) for name in feeds[0]}, samples


def picture_model(shape=(1, 24, 24, 3), gain=1.0):
    net = Net()
    x = net.feed("x", shape, 0, 1)
    if shape[1] == 3:
        x = net.op("TRANSPOSE", x, ints(0, 2, 3, 1))
    hidden = net.conv(x, weights=net.normal(8, 3, 3, net.shape(x)[-1], scale=0.2 * gain), activation=RELU)
    return net.model(net.conv(hidden, 4))


@pytest.mark.parametrize(
    ("name", "shape", "kind"),
    [
        ("x", (1, 32, 48, 3), Kind.PICTURE),
        ("x", (1, 28, 28, 1), Kind.PICTURE),
        ("x", (1, 49, 10, 1), Kind.SPECTROGRAM),
        ("log_mel", (1, 32, 32, 1), Kind.SPECTROGRAM),
        ("x", (1, 1, 2048, 1), Kind.WAVEFORM),
        ("x", (1, 1, 4, 257), Kind.MAGNITUDES),
        ("x", (1, 6, 6, 8), Kind.FEATURES),
    ],
)
def test_each_kind_of_input_is_recognized_and_gets_varied_values(name, shape, kind):
    net = Net()
    model = net.model(net.conv(net.feed(name, shape)))
    graph = read_model(model)
    assert input_roles(graph)[graph.by_name[name].id].kind is kind
    values = columns(model)[0][name]
    assert values.shape == (32, *shape) and values.dtype == np.float32
    assert np.isfinite(values).all() and len({value.tobytes() for value in values}) == 32
    assert np.array_equal(values, columns(model)[0][name])


@pytest.mark.parametrize("shape", [(1, 24, 32, 3), (1, 3, 24, 32)])
def test_pictures_are_smooth_along_their_sides_in_either_layout(shape):
    values = columns(picture_model(shape), SyntheticData(scale=1 / 255))[0]["x"]
    assert values.min() == 0 and values.max() == 1
    width_axis = 1 + shape.index(32)
    assert np.abs(np.diff(values, axis=width_axis)).mean() < 0.3 * values.std()


@pytest.mark.parametrize(
    ("source", "gain", "bounds", "is_guessed"),
    [
        (SyntheticData(mean=127.5, std=127.5), 1, (-1, 1), False),
        (SyntheticData(normalize="imagenet"), 1, (-2.118, 2.64), False),
        (SyntheticData(range=(2, 5)), 1, (2, 5), False),
        (SyntheticData(), 1, (-1, 1), True),
        (SyntheticData(), 1 / 128, (0, 255), True),
    ],
)
def test_the_range_comes_from_the_options_or_is_a_guess_with_a_warning(source, gain, bounds, is_guessed):
    values, samples = columns(picture_model(gain=gain), source)
    assert (values["x"].min(), values["x"].max()) == pytest.approx(bounds, abs=0.01)
    assert any("does not state the range" in warning for warning in samples.warnings) == is_guessed


def test_features_undo_the_model_s_own_standardization():
    net = Net()
    means, spreads = np.float32([1e5, 50, 3]), np.float32([500, 10, 0.1])
    standard = net.binary("MUL", net.binary("SUB", net.feed("x", (1, 3)), means), 1 / spreads)
    values = columns(net.model(net.dense(standard)), SyntheticData(count=400))[0]["x"][:, 0]
    assert np.allclose((values.mean(0) - means) / spreads, 0, atol=0.3)
    assert np.allclose(values.std(0) / spreads, 1, atol=0.25)


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_token_ids_stay_within_their_table_and_match_their_mask(dtype):
    net = Net()
    ids = net.feed("ids", values=np.zeros((1, 1, 20), dtype))
    mask = net.feed("attention_mask", values=np.ones((1, 1, 20), np.int32))
    indices = ids if dtype == "int32" else net.op("CAST", ids, out="int32")
    rows = net.op("GATHER", net.normal(300, 8), indices, options=options("Gather"))
    values = columns(net.model(net.dense(rows), net.op("CAST", mask)))[0]
    assert values["ids"].dtype == dtype and 200 < values["ids"].max() < 300
    assert 0.5 < values["attention_mask"].mean() < 1
    assert not values["ids"][values["attention_mask"] == 0].any()


def test_a_static_recipe_calibrates_on_them_and_holds_on_other_pictures():
    model = picture_model()
    result = ai_quant.quantize(model, "static_wi8_ai8", SyntheticData(range=(0, 1)))
    ramps = np.linspace(0.2, 0.8, 24 * 24 * 3, dtype=np.float32).reshape(1, 1, 24, 24, 3)
    assert litert.worst_snr(model, result, {"x": np.concatenate([ramps, 1 - ramps])}) > 25
    again = ai_quant.quantize(model, result.recipe, SyntheticData(range=(0, 1)))
    assert again.quantized_model == result.quantized_model


def test_a_file_of_that_name_is_read_instead(tmp_path, monkeypatch):
    model, data = two_layers()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "synthetic").mkdir()
    np.save(tmp_path / "synthetic" / "x.npy", data["x"])
    values, samples = columns(model)
    assert np.array_equal(values["x"], data["x"]) and not samples.are_synthetic


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"range": (1, 0)}, "lowest value, then the highest"),
        ({"count": 0}, "from 1 to"),
        ({"normalize": "imagenett"}, "imagenet"),
        ({"normalize": "imagenet", "mean": 3}, "give it, or give those"),
        ({"mean": 3}, "no input takes pictures"),
    ],
)
def test_bad_options_are_refused(given, message):
    with pytest.raises(DataError, match=message):
        columns(two_layers()[0], SyntheticData(**given))
