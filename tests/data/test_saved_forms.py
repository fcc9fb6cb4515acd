"""Samples and labels as users save them are read right, or a message names what is ambiguous."""

import numpy as np
import pytest

import ai_quant
from ai_quant import ArrayFolder, ImageFolder
from ai_quant.data.given_labels import paired_labels
from ai_quant.data.samples import Samples
from ai_quant.errors import DataError, RecipeError
from ai_quant.litert.model.reader import read_model
from tests.data.test_data_files import graph_of, read, table, write
from tests.data.test_mistakes import brightness_classifier, save_greys
from tests.data.test_synthetic import columns, picture_model
from tests.support.nets import two_layers

X = np.random.default_rng(0).uniform(-1, 1, (12, 3)).astype(np.float32)
Y = np.arange(12) % 3 // 2
NAMES = np.array(["cat", "dog"])[Y]
RIGHT = X.tolist(), Y.tolist(), ()
TWO = graph_of(a=(1, 1), b=(1, 2))


class Frame:
    """What the frames of pandas and Polars have in common."""

    def __init__(self, **values):
        self.values, self.columns, self.shape = values, list(values), (len(X), len(values))

    def __getitem__(self, key):
        return np.stack([self.values[name] for name in key], 1) if isinstance(key, list) else self.values[key]


FEATURES = {"p": X[:, 0], "q": X[:, 1], "r": X[:, 2]}


@pytest.mark.parametrize(
    "arrays",
    [
        {"arr_0": X, "arr_1": Y},
        {"arr_0": Y, "arr_1": X},
        {"x_train": X, "y_train": Y},
        {"trainX": X, "trainY": Y},
        {"test_images": X, "test_labels": Y, "class_names": ["cat", "dog"]},
        {"X": X, "Y": Y},
        {"data": X, "target": Y, "ids": np.arange(12)},
        {"x": X, "labels": NAMES},
        {"x": X, "labels": NAMES.astype("S")},
    ],
    ids=range(9),
)
def test_each_way_to_key_samples_and_labels(tmp_path, arrays):
    assert read(write(tmp_path, {"d.npz": arrays}) / "d.npz") == read(tmp_path) == read(arrays) == RIGHT


@pytest.mark.parametrize(
    "data",
    [
        (X, Y),
        [X, Y],
        (X, NAMES.tolist()),
        (X, NAMES.astype(object)),
        (X, np.eye(2)[Y]),
        ({"x": X}, Y),
        list(zip(X, NAMES, strict=True)),
        (Frame(**FEATURES), Y),
        Frame(id=np.arange(12), **FEATURES, label=NAMES),
    ],
    ids=range(9),
)
def test_each_way_to_pass_samples_and_labels(data):
    assert read(data) == RIGHT


def test_several_inputs_side_by_side():
    a, b = X[:, :1], X[:, 1:]
    splits = {"a_train": a, "b_train": b, "y_train": Y}
    for data in ((a, b, Y), ([a, b], Y), ({"a": a, "b": b}, Y), {"arr_0": a, "arr_1": b, "arr_2": Y}, splits):
        assert read(data, TWO) == RIGHT
    assert read(Frame(b=b, a=a, label=Y), TWO) == RIGHT


def test_batches_and_single_samples_are_still_all_samples():
    for data in ([X[:6], X[6:]], (X[:5], X[5:]), {f"arr_{n}": row for n, row in enumerate(X)}):
        assert read(data) == (X.tolist(), None, ())
    assert read((X[0], X[1]))[0] == X[:2].tolist()


def test_targets_in_the_shape_of_samples_are_no_samples():
    for data in ((X, 9 * X), {"arr_0": X, "arr_1": 9 * X}, {"inputs": X, "outputs": 9 * X}):
        rows, _, warnings = read(data)
        assert rows == X.tolist() and len(warnings) == 1


def test_the_parts_of_a_data_set_keep_their_own_labels():
    *found, (warning,) = read({"x_train": X[:7], "x_test": X[7:], "y_test": Y[7:], "y_train": Y[:7]})
    assert found == list(RIGHT[:2]) and "parts of one data set" in warning


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"clean": X, "noisy": X}, 'several arrays could feed the input "x"'),
        ({"arr_0": X, "arr_1": Y, "arr_2": X[:4], "arr_3": Y[:4]}, "several arrays could feed"),
        ({"p": X[:, :2], "q": Y}, "no array has the shape"),
        (Frame(id=np.arange(12), p=X[:, 0], q=X[:, 1]), '"id" seems to number the rows'),
        (Frame(city=NAMES, p=X[:, 0], q=X[:, 1]), 'not every value is a number in "city"'),
    ],
)
def test_ambiguous_arrays_are_refused(data, message):
    with pytest.raises(DataError, match=message):
        read(data)


def test_names_of_classes_follow_a_given_list_and_are_never_dropped_in_silence(tmp_path, cli):
    files = {"d.npz": {"x": X, "y": NAMES}, "pickled.npz": {"x": X, "y": NAMES.astype(object)}}
    write(tmp_path, files | {"many.npz": {"x": X, "y": list("abcabcabcabc")}})
    assert read(ArrayFolder(tmp_path / "d.npz", classes=["dog", "cat"]))[1] == (1 - Y).tolist()
    for name, warning in (("pickled.npz", "labels are pickled"), ("many.npz", "not used as labels")):
        _, labels, warnings = read(tmp_path / name)
        assert labels is None and warning in warnings[0]


@pytest.mark.parametrize(("channels", "is_ambiguous"), [(1, False), (3, True)])
def test_flattened_samples_take_the_shape_of_the_input(channels, is_ambiguous):
    model = picture_model((1, 16, 16, channels))
    pictures = np.random.default_rng(0).random((4, 1, 16, 16, channels), np.float32)
    flat = pictures.reshape(4, -1)
    for data in (flat, list(flat), [flat[:2], flat[2:]]):
        values, samples = columns(model, data)
        assert np.array_equal(values["x"], pictures)
        assert ["colours of each pixel together" in warning for warning in samples.warnings] == [True] * is_ambiguous
    model, data = two_layers()
    assert np.array_equal(columns(model, data["x"].reshape(-1, 8, 8))[0]["x"], data["x"])


def test_samples_may_stand_in_the_place_of_the_recipe(folder):
    model, data = two_layers()
    expected = ai_quant.quantize(model, "static_wi8_ai8", data).quantized_model
    for samples in (data["x"], data, list(data["x"]), iter(data["x"]), lambda: data["x"], "data.npz"):
        assert ai_quant.quantize(model, samples, "static_wi8_ai8").quantized_model == expected
    assert ai_quant.quantize(model, data["x"]).recipe == ai_quant.quantize(model, data=data).recipe
    assert str(ai_quant.explain(model, data["x"])) == str(ai_quant.explain(model, data=data))
    with pytest.raises(RecipeError, match=r"data=\(X, y\)"):
        ai_quant.quantize(model, data["x"], np.arange(16))
    with pytest.raises(RecipeError):
        ai_quant.Quantizer(model, data["x"])


def lines(rows):
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


COUNTS = np.random.default_rng(0).integers(0, 1000, (12, 8))


@pytest.mark.parametrize(
    ("above", "header", "rows"),
    [
        ("", [410, 435, 460], X),
        ("", [410.5, 435.5, 460.5], X),
        ("", [1043, 2077, 1500], X[:3]),
        ("", [0, 1, 2], COUNTS[:, :3] % 4 + 1),
        ("", [1, 2, 3], X),
        ("", range(400, 800, 50), COUNTS),
        ("Spectra\n", [410, 435, 460], X),
        ("a,b,c\n", [410, 435, 460], X),
    ],
    ids=range(8),
)
def test_a_row_of_numbers_that_may_be_a_header_is_asked_about(tmp_path, above, header, rows):
    content, graph = above + lines([header, *rows]), graph_of(x=(1, len(header)))
    with pytest.raises(DataError, match=r"could be a sample or the names of the columns.*--no-header"):
        table(tmp_path, content, graph)
    found, _, warnings = table(tmp_path, content, graph, header=True)
    assert found == rows.tolist() and not any("left out" in warning for warning in warnings)
    assert table(tmp_path, content, graph, header=False)[0] == [list(header), *rows.tolist()]


@pytest.mark.parametrize("rows", [X, np.sort(X), COUNTS, np.sort(COUNTS), [[0, 0, 0], *X], [[1, 2, 3], [4, 5, 6]]])
def test_an_ordinary_first_row_is_a_sample(tmp_path, rows):
    assert len(table(tmp_path, lines(rows), graph_of(x=(1, len(rows[0]))))[0]) == len(rows)


@pytest.mark.parametrize(
    ("header", "column"),
    [
        ("id,a,b\n", np.arange(12)[::-1]),
        (",a,b\n", COUNTS[:, 0]),
        ("Unnamed: 0,a,b\n", range(12)),
        ("PassengerId,a,b\n", range(1, 13)),
        ("sample_id,a,b\n", range(100, 160, 5)),
        ("timestamp,a,b\n", range(10**6, 10**6 + 120, 10)),
        ("", range(12)),
        ("y,a,b\n", Y),
    ],
    ids=range(8),
)
def test_no_other_column_fills_the_place_of_a_missing_feature(tmp_path, header, column):
    content = header + lines(zip(column, X[:, 0], X[:, 1], strict=True))
    with pytest.raises(DataError, match="without it a feature is missing"):
        table(tmp_path, content)
    assert [row[0] for row in table(tmp_path, content, columns=[1, 2, 3])[0]] == list(column)


@pytest.mark.parametrize(("name", "column"), [("store_id", COUNTS[:, 0]), ("hour", np.arange(12) % 10)])
def test_a_feature_may_look_somewhat_like_the_numbers_of_rows(tmp_path, name, column):
    assert len(table(tmp_path, f"{name},a,b\n" + lines(zip(column, X[:, 0], X[:, 1], strict=True)))[0]) == 12


def greys(root, photos, others):
    """Return the levels that a model without classes gets from dark photos and white others, and the warnings."""
    levels = {photos.format(n): 10 + n for n in range(3)} | {others.format(n): 255 for n in range(3)}
    values, samples = columns(picture_model((1, 16, 16, 1)), save_greys(root, levels))
    return np.rint(255 * values["x"].mean((1, 2, 3, 4))).tolist(), " ".join(samples.warnings)


@pytest.mark.parametrize(
    ("photos", "others", "warning"),
    [
        ("images/{}.png", "masks/{}.png", '"masks" is left out'),
        ("train/img/{}.png", "train/gt/m{}.png", '"gt" is left out'),
        ("JPEGImages/{}.png", "SegmentationClass/{}.png", '"SegmentationClass" is left out'),
        ("scans/{}.png", "lung_masks/{}_mask.png", '"lung_masks" is left out'),
        ("{}.png", "{}_mask.png", "3 files like 0_mask.png left out"),
        ("{}_sat.png", "{}_mask.png", "3 files like 0_mask.png left out"),
        ("{}.png", "@eaDir/{}.png/SYNOPHOTO_THUMB_S.png", ""),
        ("{}.png", "$RECYCLE.BIN/{}.png", ""),
        ("{}.png", "{}.tga", "3 .tga files left out"),
    ],
)
def test_what_lies_beside_photographs_is_no_photograph(tmp_path, photos, others, warning):
    levels, warnings = greys(tmp_path, photos, others)
    assert levels == [10, 11, 12] and warning in warnings and bool(warnings) == bool(warning)


@pytest.mark.parametrize(("photos", "others"), [("images/{}.png", "outlines/{}.png"), ("{}.bmp", "{}.png")])
def test_files_that_pair_up_are_asked_about(tmp_path, photos, others):
    with pytest.raises(DataError, match=r"may be (their annotations|its mask)"):
        greys(tmp_path, photos, others)


@pytest.mark.parametrize("names", [("face", "mask"), ("mask", "no_mask")])
def test_a_class_may_be_called_mask(tmp_path, names):
    folder = save_greys(tmp_path, {f"{name}/{n}.png": 10 + n for name in names for n in range(2)})
    samples = columns(brightness_classifier(), folder)[1]
    assert samples.labels.tolist() == [0, 1, 0, 1] and not samples.warnings


def test_files_of_any_other_type_are_named_but_notes_are_not(tmp_path):
    for name in ("b.jxl", "c.CR2", "d", "README", "notes.txt", "boxes.xml"):
        (tmp_path / name).write_text("")
    with pytest.raises(DataError, match=r"convert its .*\.jxl"):
        columns(brightness_classifier(), tmp_path)
    warnings = columns(brightness_classifier(), save_greys(tmp_path, {"a.png": 9}))[1].warnings
    assert [warning.split(": 1 ")[1].split()[0] for warning in warnings] == ["suffixless", ".cr2", ".jxl"]


def given(tmp_path, content, samples=None):
    (tmp_path / "labels.csv").write_text(content)
    return paired_labels(samples or Samples(graph_of(x=(1, 3)), X), tmp_path / "labels.csv", True).tolist()


@pytest.mark.parametrize(
    "content",
    [
        "id,label\n" + lines(enumerate(Y)),
        lines(enumerate(Y, 1)),
        ",species\n" + lines(zip(COUNTS[:, 0], NAMES, strict=True)),
        lines(zip(Y, range(12), strict=True)).replace(",", ";"),
        "Labels\n\nfile,digit\n" + lines((f"{n}.wav", y) for n, y in enumerate(Y)),
        lines((f"clip {n}.wav", y) for n, y in enumerate(Y)).replace(",", " "),
        lines(zip(NAMES, Y, strict=True)),
        lines(np.eye(2, dtype=int)[Y]),
        "score,class\n" + lines(zip(1 - Y, Y, strict=True)),
        "\n".join(NAMES),
        "id,label\n" + lines([*enumerate(Y), ("Total", Y.sum())]),
    ],
    ids=range(11),
)
def test_each_way_to_write_labels(tmp_path, content):
    assert given(tmp_path, content) == Y.tolist()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lines(zip(Y, Y[::-1], strict=True)), "any of 2 columns"),
        (lines(zip(range(11, -1, -1), Y, strict=True)), "numbered out of order"),
        ("0\n1\n?\n1\n", 'line 3: "[?]" is no class number'),
        ("id,label\n1,0\n2,\n3,1\n", "line 3"),
        ("label\nn/a\n1\n0\n", "line 2"),
        ("label\n", "no label"),
        ("id,label\n1,\n2,\n3,\n", "no label"),
    ],
    ids=range(7),
)
def test_ambiguous_labels_are_refused(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        given(tmp_path, content)


@pytest.mark.parametrize("name", ["{}/{}.png", "C:\\photos\\{}\\{}.png", "{}/{}"])
def test_labels_beside_names_follow_the_names(tmp_path, name):
    folder = save_greys(tmp_path / "photos", {f"{part}/{n}.png": 9 for part in "ab" for n in range(2)})
    samples = Samples(read_model(brightness_classifier()), ImageFolder(folder, scale=1))
    rows = [(name.format(part, n), label) for part, n, label in (("b", 1, 3), ("a", 0, 0), ("a", 1, 1), ("b", 0, 2))]
    assert given(tmp_path, lines(rows), samples) == [0, 2, 1, 3]
    assert given(tmp_path, lines(enumerate([5, 6, 6, 8])), samples) == [5, 6, 6, 8]
    with pytest.raises(DataError, match=r"no label for .*png"):
        given(tmp_path, lines(rows[1:]), samples)
