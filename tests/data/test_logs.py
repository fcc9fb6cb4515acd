"""A log with one row for each time step is cut into windows."""

import numpy as np
import pytest

from ai_quant import CsvFile
from ai_quant.data.samples import Samples
from ai_quant.errors import DataError
from ai_quant.litert.model.reader import read_model
from tests.support.nets import Net

ROWS = np.arange(60.0).reshape(20, 3) % 7 + np.random.default_rng(0).random((20, 3))


def read(tmp_path, shape, header="timestamp,ax,ay,az", labels=None, rows=ROWS, **options):
    net = Net()
    graph = read_model(net.model(net.dense(net.reshape(net.feed("x", shape), 1, -1), 2)))
    extras = len(header.split(",")) - rows.shape[1]
    lines = [",".join(map(str, [*[10 * step] * extras, *row])) for step, row in enumerate(rows)]
    if labels:
        header, lines = f"{header},label", [f"{line},{label}" for line, label in zip(lines, labels, strict=True)]
    (tmp_path / "log.csv").write_text("\n".join([header, *lines]), encoding="utf-8")
    samples = Samples(graph, CsvFile(tmp_path / "log.csv", **options), {})
    return np.array([feed["x"] for _, feed in samples]), samples.labels


@pytest.mark.parametrize("header", ["timestamp,ax,ay,az", "ax,ay,az", "Time (s),ax,ay,az", "id,t,ax,ay,az"])
@pytest.mark.parametrize("shape", [(1, 8, 3), (1, 8, 3, 1), (1, 1, 8, 3)])
def test_windows_follow_each_other_without_the_time(tmp_path, header, shape):
    windows, _ = read(tmp_path, shape, header)
    np.testing.assert_allclose(windows, ROWS[:16].reshape(2, *shape), 1e-6)


def test_a_stride_and_the_other_layouts(tmp_path):
    expected = np.stack([ROWS[start : start + 8] for start in (0, 5, 10)])
    np.testing.assert_allclose(read(tmp_path, (1, 3, 8), stride=5)[0][:, 0], expected.transpose(0, 2, 1), 1e-6)
    np.testing.assert_allclose(read(tmp_path, (1, 24), stride=5)[0], expected.reshape(3, 1, 24), 1e-6)
    np.testing.assert_allclose(read(tmp_path, (1, 8, 1), stride=5, columns=["ay"])[0][:, 0], expected[..., 1:2], 1e-6)


@pytest.mark.parametrize(
    ("labels", "starts", "classes"),
    [
        ("a" * 6 + "b" * 9 + "a" * 5, [0, 6, 10, 15], [0, 1, 1, 0]),
        ("aab" * 6 + "ab", [0, 4, 8, 12, 16], [0, 0, 1, 0, 1]),
        (["a", "A", "a", "a.", "a", "\uff41", "a", "a", *"b" * 12], [0, 4, 8, 12, 16], [0, 0, 1, 1, 1]),
        ("A" * 6 + "a" * 14, [0, 6, 10, 14], [0, 1, 1, 1]),
    ],
)
def test_a_window_has_one_label(tmp_path, labels, starts, classes):
    windows, found = read(tmp_path, (1, 4, 3), labels=labels)
    np.testing.assert_allclose(windows[:, 0, 0], ROWS[starts], 1e-6)
    assert list(found) == classes


@pytest.mark.parametrize(
    ("shape", "options", "words"),
    [
        ((1, 32, 3), {}, "it has 20 rows, and one window takes 32"),
        ((1, 24), {}, "for a log name its channels with --columns, and pass --stride"),
        ((1, 8, 2), {}, "the model takes 16"),
        ((1, 3), {"stride": 2, "columns": ["ax:az"]}, "leave the stride out"),
        ((1, 8, 3), {"stride": 0}, "give a number of rows"),
    ],
)
def test_a_log_that_does_not_fit_is_refused(tmp_path, shape, options, words):
    with pytest.raises(DataError, match=words):
        read(tmp_path, shape, **options)
