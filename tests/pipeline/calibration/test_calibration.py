"""Samples and statistics."""

import json
from dataclasses import replace

import numpy as np
import pytest

import ai_quant
from ai_quant import Statistics
from ai_quant.errors import DataError, InterpreterError
from ai_quant.litert.model.writer import model_bytes
from tests.support import litert
from tests.support.nets import Net, two_layers

MODEL, DATA = two_layers()
X = DATA["x"]


def two_signatures():
    net = Net()
    weights = net.const(net.normal(8, 16))
    net.end(net.dense(net.feed("a", (1, 16)), weights=weights, name="first"), signature="one")
    net.end(net.dense(net.feed("b", (2, 16), -5, 5), weights=net.alias(weights), name="second"), signature="two")
    return net.model(), net.data


def test_ranges_are_true_extremes_in_any_order():
    statistics = ai_quant.calibrate(MODEL, DATA)
    outputs = litert.run(MODEL, DATA)["y0"]
    assert statistics.ranges["x"] == (X.min(), X.max())
    assert statistics.ranges["fc2"] == pytest.approx((outputs.min(), outputs.max()))
    assert statistics == ai_quant.calibrate(MODEL, X[::-1])
    assert statistics.sample_count == len(X)


def test_merging_equals_one_run():
    merged = ai_quant.calibrate(MODEL, X[:5]).merge(ai_quant.calibrate(MODEL, X[5:]))
    assert merged == ai_quant.calibrate(MODEL, X) != ai_quant.calibrate(MODEL, X[:5])
    assert merged.sample_count == len(X)


def test_statistics_of_two_models_are_told_apart():
    other = ai_quant.calibrate(two_layers(seed=1)[0], X)
    with pytest.raises(DataError, match="two different models"):
        ai_quant.calibrate(MODEL, X).merge(other)
    with pytest.raises(DataError, match="other weights"):
        ai_quant.quantize(MODEL, "static_wi8_ai8", stats=other)


def test_saved_statistics_give_the_bytes_that_the_data_gives(tmp_path):
    ai_quant.calibrate(MODEL, DATA).save(tmp_path / "s.json")
    assert json.loads((tmp_path / "s.json").read_text())["version"] == 1
    from_file = ai_quant.quantize(MODEL, "static_wi8_ai8", stats=tmp_path / "s.json")
    assert from_file.quantized_model == ai_quant.quantize(MODEL, "static_wi8_ai8", DATA).quantized_model


@pytest.mark.parametrize("wrapped", [True, False])
def test_statistics_in_the_form_of_the_peer_load(tmp_path, wrapped):
    qsvs = {"x": {"min": [[-1.5]], "max": [[2.0]], "mu2": [1, 2]}, "empty": {}}
    content = {"model_qsvs": qsvs, "metadata": {"num_samples_calibrated": 3}} if wrapped else qsvs
    (tmp_path / "s.json").write_text(json.dumps(content))
    Statistics.load(tmp_path / "s.json").save(tmp_path / "again.json")
    statistics = Statistics.load(tmp_path / "again.json")
    assert (statistics.ranges, list(statistics["x"]["mu2"])) == ({"x": (-1.5, 2.0)}, [1, 2])
    assert statistics.sample_count == 3 * wrapped


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[1]", "not calibration statistics"),
        ('{"x": 3}', "no min and max"),
        ('{"x": {"min": 1}}', "missing, NaN or reversed"),
        ('{"x": {"min": NaN, "max": 1}}', "missing, NaN or reversed"),
        ('{"x": {"min": 2, "max": 1}}', "missing, NaN or reversed"),
        ('{"x": {"min": "a", "max": []}}', "missing, NaN or reversed"),
        ('{"version": 9, "model_qsvs": {}}', "upgrade"),
        ('{"other": {"min": 0, "max": 1}}', "none of its tensors"),
    ],
)
def test_bad_statistics(tmp_path, content, message):
    (tmp_path / "s.json").write_text(content)
    with pytest.raises(DataError, match=message):
        ai_quant.quantize(MODEL, "static_wi8_ai8", stats=tmp_path / "s.json")


@pytest.mark.parametrize(
    "form",
    [
        lambda: X,
        lambda: X[:, 0],
        lambda: X.astype(np.float64),
        lambda: X.astype(">f4"),
        lambda: {"any key": X},
        lambda: {"x": X, "labels": np.arange(3)},
        lambda: {"x": list(X)},
        lambda: list(X),
        lambda: [{"x": x} for x in X],
        lambda: ([x] for x in X),
        lambda: lambda: ([x] for x in X),
        lambda: [(X[:9, 0], "labels"), (X[9:, 0], "labels")],
        lambda: {"serving_default": ({"x": x} for x in X)},
        lambda: {None: [{"x": x} for x in X]},
    ],
    ids=range(14),
)
def test_each_form_of_data_gives_the_same_ranges(form):
    assert ai_quant.calibrate(MODEL, form()) == ai_quant.calibrate(MODEL, DATA)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_each_form_of_file_gives_the_same_ranges(tmp_path, save, order):
    save(tmp_path / "data", np.asarray(X, order=order))
    assert ai_quant.calibrate(MODEL, next(tmp_path.iterdir())) == ai_quant.calibrate(MODEL, DATA)


def test_a_generator_serves_calibration_and_the_check():
    report = ai_quant.quantize(MODEL, "static_wi8_ai8", (x for x in X)).report
    assert report.snr_db > 30 and report.measurement.evidence.count == len(X)


def test_a_generator_may_reuse_its_array():
    def reusing(buffer):
        for x in X:
            buffer[:] = x
            yield buffer

    results = (ai_quant.quantize(MODEL, "static_wi8_ai8", data) for data in (reusing(X[0].copy()), X))
    assert len({result.report.snr_db for result in results}) == 1


def test_rows_are_stacked_for_a_model_with_a_fixed_batch():
    net = Net()
    model = net.model(net.dense(net.feed("x", (4, 8))))
    rows = net.normal(10, 8)
    statistics = ai_quant.calibrate(model, rows)
    assert (statistics.sample_count, statistics.ranges["x"]) == (3, (rows.min(), rows.max()))


def changed(index, value):
    copy = X.copy()
    copy[index, 0, 0] = value
    return copy


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (X[:, :, :60], r"shape \[1, 60\], but the model takes \[1, 64\]"),
        (X.reshape(-1, 4, 8), r"shape \[4, 8\]"),
        ([X[0], X[1, :, :3]], "sample 1: a sample has shape"),
        (changed(3, np.nan), "sample 3: it holds NaN"),
        (changed(3, np.inf), "sample 3: it holds NaN or infinity"),
        (changed(3, -np.inf), "minus infinity"),
        (X.astype(np.float64) * 1e300, "infinity"),
        (X.astype(str), "convert them"),
        (X[:0], "no sample"),
        ([], "no sample"),
        ({"a": X, "b": X}, 'several arrays could feed the input "x"'),
        ({"serving": [{"x": X[0]}]}, 'did you mean "serving_default"'),
        (3, "holds no samples"),
        ("missing.npz", "cannot be read"),
    ],
    ids=range(14),
)
def test_bad_data(data, message):
    with pytest.raises(DataError, match=message):
        ai_quant.quantize(MODEL, "static_wi8_ai8", data)


def test_channels_first_data_is_called_that():
    net = Net()
    model = net.model(net.conv(net.feed("x", (1, 6, 6, 3))))
    with pytest.raises(DataError, match="channels-first"):
        ai_quant.calibrate(model, net.normal(4, 3, 6, 6))


def test_integer_input_refuses_fractions_and_inputs_need_equal_counts():
    net = Net()
    ids = net.feed("ids", values=np.zeros((4, 2), np.int32))
    model = net.model(net.op("GATHER", net.feed("x", (3, 2)), ids))
    with pytest.raises(DataError, match="fractional"):
        ai_quant.calibrate(model, {"ids": np.full((16, 2), 0.5), "x": net.data["x"]})
    with pytest.raises(DataError, match='4 for "ids", 16 for "x"'):
        ai_quant.calibrate(model, net.data)
    with pytest.raises(InterpreterError, match="cannot run it to calibrate"):
        ai_quant.calibrate(model, {"ids": np.full((16, 2), 9), "x": net.data["x"]})


def test_pickles_and_damaged_files_are_refused(tmp_path):
    np.savez(tmp_path / "objects.npz", x=np.full((2, 64), None))
    np.savez(tmp_path / "whole.npz", x=X)
    np.save(tmp_path / "whole.npy", X)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "whole.npz").read_bytes()[:900])
    (tmp_path / "cut.npy").write_bytes((tmp_path / "whole.npy").read_bytes()[:900])
    (tmp_path / "text.npz").write_bytes(b"\x80\x04hello")
    cases = {"objects.npz": "pickled", "cut.npz": "truncated", "cut.npy": "truncated", "text.npz": "not a .npz"}
    for name, message in cases.items():
        with pytest.raises(DataError, match=f"{name}.*{message}"):
            ai_quant.calibrate(MODEL, tmp_path / name)


@pytest.mark.parametrize("form", ["flat", "qualified", "nested"])
def test_each_signature_is_calibrated_and_weights_stay_one_copy(form):
    model, data = two_signatures()
    forms = {
        "flat": data,
        "qualified": {"one/a": data["a"], "two/b": data["b"]},
        "nested": {"one": [{"a": a} for a in data["a"]], "two": {"b": data["b"]}},
    }
    result = ai_quant.quantize(model, "static_wi8_ai8", forms[form])
    assert not litert.float_ops(result)
    assert len({op.inputs[1].buffer for op in litert.ops(result)}) == 1
    assert min(litert.worst_snr(model, result, data, key) for key in ("one", "two")) > 35


def test_a_signature_without_samples_is_dynamic_and_says_so():
    model, data = two_signatures()
    result = ai_quant.quantize(model, "static_wi8_ai8", {"one": {"a": data["a"]}})
    assert [op.inputs[0].dtype for op in litert.ops(result)] == ["int8", "float32"]
    assert len({op.inputs[1].buffer for op in litert.ops(result)}) == 1
    assert "no calibration sample reached it" in result.warnings[0]


@pytest.mark.parametrize("has_signature", [True, False])
def test_dynamic_shapes_keep_working(has_signature):
    net = Net()
    net.model(net.conv(net.conv(net.feed("x", (1, 1, 1, 3), shape_signature=(-1, -1, -1, 3)))))
    graph = net.graph()
    model = model_bytes(graph if has_signature else replace(graph, signatures=()))
    result = ai_quant.quantize(
        model, "static_wi8_ai8", [net.normal(1, 5, 6, 3), net.normal(9, 4, 3), net.normal(1, 1, 3)]
    )
    assert ai_quant.inspect(result.quantized_model).ports[0].shape == (-1, -1, -1, 3)
    assert ai_quant.compare(model, result.quantized_model, [net.normal(2, 7, 3, 3, scale=0.5)]).snr_db > 25
