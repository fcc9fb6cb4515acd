"""Every signature gets its own samples, and only those."""

import numpy as np
import pytest

import ai_quant
from ai_quant import CsvFile, SyntheticData
from ai_quant.data.samples import HEAD_SAMPLES, Samples
from ai_quant.data.subset import MOST_SAMPLES, spread_subset
from ai_quant.errors import DataError
from ai_quant.litert.model.reader import read_model
from tests.data.test_data_files import write
from tests.support import litert
from tests.support.nets import Net

SMALL, LARGE = np.random.default_rng(0).uniform(-1, 1, (2, 12, 4)).astype(np.float32) * np.float32([[[1]], [[9]]])


def two_signatures(names=("x", "x"), widths=(4, 4)):
    net = Net()
    for key, name, width in zip(("first", "second"), names, widths, strict=True):
        net.end(net.dense(net.feed(name, (1, width)), name=key), signature=key)
    return net.model()


def received(data, model=None):
    rows = {}
    for key, feed in Samples(read_model(model or two_signatures()), data):
        rows.setdefault(key, []).extend(value[0].tolist() for value in feed.values())
    return rows


@pytest.mark.parametrize("key", ["first/x", "first"])
@pytest.mark.parametrize("form", ["file", "folder", "items"])
def test_an_array_for_one_signature_feeds_no_other(tmp_path, form, key):
    write(tmp_path, {"d.npz": {key: SMALL}})
    data = {"file": tmp_path / "d.npz", "folder": tmp_path, "items": [{key: row} for row in SMALL]}[form]
    assert received(data) == {"first": SMALL.tolist()}


@pytest.mark.parametrize("files", [{"d.npz": {"x": SMALL}}, {"x.npy": SMALL}], ids=["npz", "npy"])
def test_an_array_named_after_one_input_feeds_no_other(tmp_path, files):
    write(tmp_path, files)
    for data in (tmp_path, tmp_path / next(iter(files))):
        assert received(data, two_signatures(("x", "z"))) == {"first": SMALL.tolist()}


@pytest.mark.parametrize(
    "files",
    [
        {"d.npz": {"first/x": SMALL, "second/z": LARGE}},
        {"d.npz": {"first": SMALL, "second": LARGE}},
        {"x.npy": SMALL, "z.npy": LARGE},
        {"first.npy": SMALL, "second.npy": LARGE},
        {"first/0.npy": SMALL, "second/0.bin": LARGE},
    ],
    ids=range(5),
)
def test_each_way_to_give_both_their_own(tmp_path, files):
    found = received(write(tmp_path, files), two_signatures(("x", "z")))
    assert found == {"first": SMALL.tolist(), "second": LARGE.tolist()}


def test_a_source_is_opened_for_the_signature_that_it_is_given_to(tmp_path):
    model = two_signatures(widths=(3, 4))
    np.savetxt(tmp_path / "t.csv", LARGE, delimiter=",")
    for data in ({"second": CsvFile(tmp_path / "t.csv")}, tmp_path / "t.csv"):
        assert received(data, model) == {"second": LARGE.tolist()}
    assert list(received({"second": SyntheticData()}, model)) == ["second"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"frist/x": SMALL}, 'did you mean "first/x"'),
        ({"first/x": SMALL, "secnd/x": LARGE}, 'did you mean "second/x"'),
        ({"first/x": SMALL, "second/x": LARGE[:, :3]}, "a sample has shape"),
    ],
)
def test_an_array_that_misses_its_signature_is_refused(arrays, message):
    with pytest.raises(DataError, match=message):
        received(arrays)


def test_a_signature_without_samples_keeps_its_answers():
    model = two_signatures()
    result = ai_quant.quantize(model, "static_wi8_ai8", {"first/x": SMALL})
    feeds = [{"x": row[None]} for row in LARGE]
    expected, actual = (
        [y["y0"] for y in litert.call(m, feeds, signature="second")] for m in (model, result.quantized_model)
    )
    assert np.allclose(actual, expected, atol=0.2)
    assert any("second" in warning for warning in result.warnings)


def test_the_first_samples_include_a_signature_that_comes_late():
    stream = [("first", {"x": SMALL[0]})] * 5 * HEAD_SAMPLES + [("second", {"x": LARGE[0]})]
    assert Samples(read_model(two_signatures()), stream).head()[-1][0] == "second"


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("count", [None, 2])
def test_a_full_signature_leaves_room_for_the_next(is_stream, count):
    samples = [(key, {"x": np.float32([n])}) for key in ("first", "second") for n in range(3 * MOST_SAMPLES)]
    keys = [key for key, _ in spread_subset(samples, is_stream, count)]
    assert MOST_SAMPLES / 2 < keys.count("first") == keys.count("second") <= MOST_SAMPLES
