"""Labels, replay and warnings of a stream of samples."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from ai_quant.data.samples import HEAD_SAMPLES, Samples
from ai_quant.errors import DataError
from ai_quant.litert.model.reader import read_model
from tests.support.nets import Net, two_layers

GRAPH = read_model(two_layers()[0])
X = np.random.default_rng(0).uniform(-1, 1, (40, 64)).astype(np.float32)
Y = np.arange(40) % 7


class Dataset:
    """As PyTorch's, it has a length and items but no iterator."""

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index % len(X)], Y[index % len(X)]


def rows_of(samples):
    return np.concatenate([feed["x"] for _, feed in samples])


@pytest.mark.parametrize(
    "form",
    [
        lambda: {"x": X, "labels": Y},
        lambda: {"features": X, "y": Y.astype(np.float32)[:, None]},
        lambda: {"x": X, "label": np.eye(8)[Y]},
        lambda: zip(X, Y.tolist(), strict=True),
        lambda: [{"x": x, "label": y} for x, y in zip(X, Y, strict=True)],
        lambda: [({"x": x}, y) for x, y in zip(X, Y, strict=True)],
        lambda: [((x,), np.eye(8)[y]) for x, y in zip(X, Y, strict=True)],
        lambda: [(X[:39], Y[:39]), (X[39:], Y[39:])],
        lambda: [(X[:8], np.eye(8)[Y[:8]], "weights"), (X[8:], np.eye(8)[Y[8:]], "weights")],
        lambda: [("serving_default", {"x": x, "y": y}) for x, y in zip(X, Y, strict=True)],
        Dataset,
    ],
    ids=range(11),
)
def test_labels_come_with_each_form(form):
    samples = Samples(GRAPH, form())
    assert np.array_equal(rows_of(samples), X)
    assert samples.labels.tolist() == Y.tolist() and not samples.warnings


@pytest.mark.parametrize("target", [Y + 0.5, -Y, X, [{"boxes": []}] * 40], ids=range(4))
def test_other_targets_are_no_labels(target):
    for data in ({"x": X, "y": target}, zip(X, target, strict=True)):
        samples = Samples(GRAPH, data)
        assert np.array_equal(rows_of(samples), X) and samples.labels is None


def test_labels_of_another_count_are_dropped_with_a_warning(tmp_path):
    np.savez(tmp_path / "d.npz", x=X, y=Y[:3])
    samples = Samples(GRAPH, tmp_path / "d.npz")
    assert len(list(samples)) == 40 and samples.labels is None
    assert "3 labels for 40 samples" in samples.warnings[0]


def test_an_input_named_y_is_no_label_and_a_batch_has_a_label_per_row():
    net = Net()
    graph = read_model(net.model(net.binary("ADD", net.feed("x", (16, 64)), net.feed("y", (16, 64)))))
    samples = Samples(graph, {"x": X, "y": X, "labels": Y})
    assert np.array_equal(rows_of(samples)[:40], X)
    assert samples.labels.tolist() == [*Y, *Y[32:]]


def test_a_generator_replays_even_after_a_part_of_a_pass():
    samples = Samples(GRAPH, zip(X, Y, strict=True)).replayable()
    early = iter(samples)
    next(early)
    for _ in range(2):
        assert np.array_equal(rows_of(samples), X) and samples.labels.tolist() == Y.tolist()
    assert np.array_equal(rows_of(early), X[1:])


def test_a_shuffled_loader_replays_in_one_order():
    random = np.random.default_rng(0)
    samples = Samples(GRAPH, lambda: iter(random.permutation(X))).replayable()
    assert np.array_equal(rows_of(samples), rows_of(samples))


def test_a_failed_pass_fails_again_when_replayed():
    samples = Samples(GRAPH, iter([X[0], X[1, :3]])).replayable()
    for _ in range(2):
        with pytest.raises(DataError, match="sample 1"):
            list(samples)


def test_the_head_is_the_same_before_and_after_a_pass_and_takes_nothing_away():
    samples = Samples(GRAPH, iter(X))
    before = rows_of(samples.head())
    assert np.array_equal(rows_of(samples), X)
    assert np.array_equal(before, X[:HEAD_SAMPLES]) and np.array_equal(before, rows_of(samples.head()))


def test_a_list_of_files_is_read_in_its_order(tmp_path):
    np.save(tmp_path / "b.npy", X[:30])
    np.savetxt(tmp_path / "a.csv", X[30:], delimiter=",")
    assert np.array_equal(rows_of(Samples(GRAPH, [tmp_path / "b.npy", str(tmp_path / "a.csv")])), X)


def test_an_array_in_chunks_is_read_by_rows():
    class Stored:
        shape, dtype, chunks, __getitem__ = X.shape, X.dtype, None, X.__getitem__

    assert np.array_equal(rows_of(Samples(GRAPH, Stored())), X)


def test_an_endless_dataset_is_refused():
    with pytest.raises(DataError, match="without end"):
        list(Samples(GRAPH, SimpleNamespace(cardinality=lambda: -1)))


@pytest.mark.parametrize(("width", "is_doubtful"), [(64, True), (1, False)])
def test_a_list_follows_the_order_of_the_graph_and_not_of_the_signature(width, is_doubtful):
    net = Net()
    graph = read_model(net.model(net.binary("ADD", net.feed("x", (1, 64)), net.feed("a", (1, width)))))
    (entry,) = graph.signatures
    graph = replace(graph, signatures=(replace(entry, inputs=dict(sorted(entry.inputs.items()))),))
    samples = Samples(graph, [[x, -x[:width]] for x in X])
    assert np.array_equal(rows_of(samples), X)
    assert ["(x, a)" in warning for warning in samples.warnings] == [True] * is_doubtful


def test_channels_last_data_for_a_channels_first_model_is_called_that():
    net = Net()
    graph = read_model(net.model(net.op("TANH", net.feed("x", (1, 3, 4, 5)))))
    with pytest.raises(DataError, match="the model looks channels-first"):
        list(Samples(graph, np.zeros((2, 4, 5, 3))))
