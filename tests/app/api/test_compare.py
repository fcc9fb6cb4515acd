"""The outputs, the task and the failures that `compare` reports, against plain NumPy on LiteRT's own results."""

import json
import os
import signal
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import ai_quant
from ai_quant import example
from ai_quant.errors import DataError, InterpreterError
from ai_quant.evaluation.logits import LOGITS, Divergence
from ai_quant.litert.model.builder import Builder
from ai_quant.litert.model.qparams import QParams
from ai_quant.litert.model.writer import model_bytes
from ai_quant.litert.runtime.worker import worker
from tests.support import damaged, litert
from tests.support.fast import quantized
from tests.support.nets import Net, options, two_layers


def compare(*arguments, **keywords):
    return ai_quant.compare(*arguments, layers=0, **keywords)


def log_softmax(scores):
    scores = scores.astype(np.float64)
    return scores - np.log(np.exp(scores).sum(-1, keepdims=True))


@pytest.fixture(scope="module")
def digits():
    images, labels = (array[:60] for array in example.held_out())
    coarse = quantized(example.MODEL, "dynamic_wi2c_afp32")
    guesses = [litert.run(m, {"image": images})["probabilities"].argmax(-1).ravel() for m in (example.MODEL, coarse)]
    return coarse, images, labels, [np.mean(guess == labels) for guess in guesses]


def test_output_metrics():
    model, data = two_layers()
    coarse = quantized(model, "dynamic_wi4_afp32")
    expected, actual = (litert.run(m, data)["y0"][:, 0].astype(float) for m in (model, coarse))
    output = compare(model, coarse, data).outputs["y0"]
    norms = np.linalg.norm(expected, axis=1) * np.linalg.norm(actual, axis=1)
    assert output.snr_db == pytest.approx(litert.snr_db(expected, actual), abs=0.01)
    assert output.mse == pytest.approx(np.mean((expected - actual) ** 2), rel=1e-4)
    assert output.cosine == pytest.approx(np.mean((expected * actual).sum(1) / norms), abs=1e-5)
    assert output.kl_divergence is None
    assert compare(model, coarse, data, logits="y0").outputs["y0"].kl_divergence > 0
    with pytest.raises(DataError, match='no output "y9"; use one of y0'):
        compare(model, coarse, data, logits=["y9"])


def test_a_language_model_gets_kl_and_perplexity():
    model, data = damaged.language_model()
    coarse = quantized(model, "dynamic_wi4_afp32")
    p, q = (log_softmax(litert.run(m, data)["y0"]) for m in (model, coarse))
    following = data["tokens"][..., 1:, None]
    before, after = (np.exp(-np.take_along_axis(side[..., :-1, :], following, -1).mean()) for side in (p, q))
    found = compare(model, coarse, data)
    output = found.outputs["y0"]
    assert output.kl_divergence == pytest.approx((np.exp(p) * (p - q)).sum(-1).mean(), rel=1e-4)
    assert (output.float_perplexity, output.quantized_perplexity) == pytest.approx((before, after), rel=1e-4)
    assert output.top1_agreement == pytest.approx(np.mean(p.argmax(-1) == q.argmax(-1)), abs=1e-4)
    assert found.verdict.loss.points == pytest.approx(100 * output.kl_divergence, rel=1e-3)


def test_padding_and_forbidden_tokens_do_not_count():
    expected, actual = np.random.default_rng(0).normal(size=(2, 1, 6, 10)).astype(np.float32)
    expected[..., 0] = actual[..., 0] = -np.inf
    tokens = np.arange(1, 7)[None]
    padded, short = Divergence(LOGITS, "ids"), Divergence(LOGITS, "ids")
    padded.add(expected, actual, {"ids": tokens, "attention_mask": np.array([[1, 1, 1, 1, 0, 0]])})
    short.add(expected[:, :4], actual[:, :4], {"ids": tokens[:, :4]})
    assert padded.kl_divergence == short.kl_divergence > 0
    assert padded.perplexities == short.perplexities and padded.predictions == 3


def test_memory_does_not_grow_with_the_samples():
    model, _ = damaged.language_model(vocabulary=4096, length=32)
    peaks = []
    for count in (2, 64, 128):
        tracemalloc.start()
        compare(model, model, np.ones((count, 32), np.int32))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 2 * (4096 * 32 * 4)


def test_channels_that_lost_their_signal():
    model, data = damaged.boxes_and_scores()
    found = compare(model, quantized(model, "static_wi8_ai8", data), data)
    assert found.snr_db > 35 and found.verdict.grade == "poor"
    assert found.outputs["y0"].lost_channels.indices == (4, 5, 6)
    assert "3 of 7 channels along axis 2 (4-6)" in found.warnings[0]
    assert compare(model, quantized(model, "dynamic_wi8_afp32"), data).outputs["y0"].lost_channels is None


LABEL_FILES = {
    "plain.txt": lambda y: "\n".join(map(str, y)).encode(),
    "excel.csv": lambda y: ("label\r\n" + "".join(f'"{i}"\r\n' for i in y)).encode("utf-8-sig"),
    "wide.txt": lambda y: "".join(f"{i:.18e}\n" for i in y).encode("utf-16"),
    "list.json": lambda y: json.dumps(y.tolist()).encode(),
    "indented.json": lambda y: json.dumps(y.tolist(), indent=2).encode(),
}


def test_accuracy_from_labels_in_any_form(digits, tmp_path):
    coarse, images, labels, wanted = digits
    assert wanted[0] > wanted[1]
    np.save(tmp_path / "y.npy", labels)
    np.savez(both := tmp_path / "both.npz", image=images, labels=labels)
    for name, content in LABEL_FILES.items():
        (tmp_path / name).write_bytes(content(labels))
    forms = [labels.tolist(), np.eye(10)[labels], *sorted(tmp_path.iterdir())]
    for data, form in [(both, None), *((images, form) for form in forms)]:
        values = compare(example.MODEL, coarse, data, labels=form).to_json()
        assert [values["float_accuracy"], values["accuracy"]] == pytest.approx(wanted, abs=1e-6), form


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda y: y[:-1], "19 labels for the 20 rows"),
        (lambda y: y * 0 + 10, "there is a label 10, but"),
        (lambda y: y + 0.5, "not whole numbers"),
        (lambda y: np.where(y > 4, "high", "low"), "are not the model's"),
        (lambda y: y * np.nan, "not numbers"),
    ],
)
def test_labels_that_do_not_fit_are_refused(digits, change, message):
    coarse, images, labels, _ = digits
    with pytest.raises(DataError, match=message):
        compare(example.MODEL, coarse, images[:20], labels=change(labels[:20]))


def test_labels_in_another_order_get_a_warning(digits):
    coarse, images, labels, _ = digits
    assert "check the order" in compare(example.MODEL, coarse, images, labels=(labels + 1) % 10).warnings[-1]


def test_accuracy_of_one_score_a_row_in_batches():
    net = Net()
    model = net.model(net.op("LOGISTIC", net.dense(net.feed("x", (4, 2)), weights=[[1.0, 0.0]], bias=None)))
    rows = net.normal(10, 2)
    labels = (rows[:, 0] > 0) ^ (np.arange(10) < 3)
    assert compare(model, model, rows, labels=labels).score.after == 0.7


def test_a_metric_function_sees_all_outputs(digits):
    coarse, images, labels, wanted = digits

    def errors(outputs, truth):
        return np.sum(outputs.argmax(1) != truth)

    found = compare(example.MODEL, coarse, images, labels=labels, metric=errors)
    assert [found.score.before, found.score.after] == pytest.approx([len(labels) * (1 - a) for a in wanted])
    assert "errors" in str(found) and found.to_json()["metric"] == found.score.after
    with pytest.raises(DataError, match="return a number"):
        compare(example.MODEL, coarse, images[:2], metric=lambda outputs, truth: outputs)


def test_a_kernel_that_aborts_becomes_an_error(tmp_path):
    def doubling(dtype, *scales):
        net = Builder()
        grids = [{"qparams": QParams.single(scale)} if scale else {} for scale in scales]
        x, y = net.input("x", (1, 4), dtype, **grids[0]), net.tensor("y", (1, 4), dtype, **grids[1])
        net.add_op("ADD", [x, x], [y], options=options("Add"))
        net.end_subgraph({"y": y}, "serving_default")
        return model_bytes(net.graph())

    (tmp_path / "aborts.tflite").write_bytes(doubling("int8", 1.0, 2.0**-22))
    with pytest.raises(InterpreterError, match=r"aborts\.tflite: LiteRT cannot run it \(the interpreter crashed"):
        compare(doubling("float32", 0, 0), tmp_path / "aborts.tflite", xnnpack=False)


class Host:
    def echo(self, value):
        os.write(1, b"noise from native code\n")
        return value

    def die(self):
        os.kill(os.getpid(), signal.SIGSEGV)

    def spin(self):
        while True:
            pass


@pytest.mark.parametrize("can_fork", [True, False])
def test_a_worker_survives_what_its_child_does_not(monkeypatch, can_fork):
    monkeypatch.setattr(threading, "active_count", lambda: 1 if can_fork else 2)
    with worker(Host, 5) as child:
        assert child.call("echo", np.arange(1 << 18)).sum() == np.arange(1 << 18).sum()
        for _ in range(2):
            with pytest.raises(InterpreterError, match="crashed"):
                child.call("die")
    with worker(Host, 0.05) as child, pytest.raises(InterpreterError, match="time limit"):
        child.call("spin")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--report model.tflite --force", "is an input"),
        ("-d data.npz --node-data data.npz --force", "is an input"),
        ("--report taken.txt", "already exists"),
        ("--report a --node-data ./a", "both"),
        ("--min-snr nan", "give decibels"),
        ("--layers -1", "0 or more"),
        ("--labels taken.txt", "pass data"),
        ("-d data.npz --labels missing.txt", "missing.txt: cannot be read"),
        ("-d data.npz --labels taken.txt", 'taken.txt: the classes "cat", "dog" are not the model'),
    ],
)
def test_bad_options_change_no_file(cli, folder, words, message):
    Path("taken.txt").write_text("cat\ndog\ncat\n")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    _, err = cli(f"compare model.tflite model.tflite {words}", status=2)
    assert message in err and err.count("\n") == 1
    assert before == {path: path.read_bytes() for path in folder.iterdir()}


def test_recovery_is_suggested_only_where_it_is_untried_and_can_help(cli, folder):
    model, data = damaged.with_outlier()
    (folder / "broken.tflite").write_bytes(model)
    np.savez("broken.npz", **data)
    for recipe, is_suggested in (("static_wi8_ai8", True), ("static_wi8_ai8 --recovery ranges,bias", False)):
        cli(f"quantize broken.tflite -r {recipe} -d broken.npz --report out.html --force --allow-inaccurate")
        assert ("--recovery best" in (folder / "out.html").read_text()) == is_suggested
    assert not ai_quant.compare(model, quantized(model, "dynamic_wi2c_afp32"), data).may_recover
