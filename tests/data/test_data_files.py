"""Folders of arrays and raw files, and CSV tables."""

import contextlib
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ai_quant.data.samples import Samples
from ai_quant.data.sources.array_folder import ArrayFolder
from ai_quant.data.sources.numbers import parse_number
from ai_quant.data.sources.table import CsvFile
from ai_quant.errors import DataError
from tests.support.nets import Net

X = np.array([[1.5, -2, 1234.5], [0.25, 4, 6], [7, 8.125, -9]], np.float32)
ROWS = "1.5,-2,1234.5\n0.25,4,6\n7,8.125,-9\n"
TABLE = "a,b,c,label\n1.5,-2,1234.5,1\n0.25,4,6,0\n7,8.125,-9,1\n"
GERMAN = TABLE.replace(",", ";").replace(".", ",")


def graph_of(**shapes):
    net = Net()
    inputs = (net.feed(name, shape) for name, shape in shapes.items())
    net.end(*(net.dense(x, weights=net.normal(2, net.shape(x)[-1], scale=0.01)) for x in inputs), signature="main")
    return net.graph()


ONE, TWO = graph_of(x=(1, 3)), graph_of(a=(1, 1), b=(1, 2))


def read(data, graph=ONE):
    samples = Samples(graph, data)
    rows = np.concatenate([np.concatenate(list(feed.values()), -1) for _, feed in samples])
    return rows.tolist(), None if samples.labels is None else samples.labels.tolist(), samples.warnings


def write(root, files):
    for name, value in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".npz"):
            np.savez(root / name, **value)
        else:
            np.save(root / name, value) if name.endswith(".npy") else np.asarray(value).tofile(root / name)
    return root


@pytest.mark.parametrize(
    ("graph", "files", "labels"),
    [
        (ONE, {"s1.npy": X[0], "s2.npy": X[1:2].astype(float), "s10.npy": X[2]}, None),
        (ONE, {"a.npy": X[:2], "b.npz": {"any": X[2]}}, None),
        (ONE, {"a.bin": X[:2], "b.RAW": X[2]}, None),
        (ONE, {"a.bin": X[0], "b.npy": X[1:]}, None),
        (ONE, {"inputs.npy": X, "y.npy": [1, 0, 1]}, [1, 0, 1]),
        (ONE, {"a.npz": {"x": X[:2], "y": [1, 0]}, "b.npz": {"x": X[2], "label": 1}}, [1, 0, 1]),
        (ONE, {"no/a.npy": X[:2], "yes/a.npy": X[2]}, [0, 0, 1]),
        (ONE, {"no/a.bin": X[:2], "yes/a.bin": X[2]}, [0, 0, 1]),
        (graph_of(x=(3, 3)), {"no/a.bin": X[0], "yes/a.bin": X[1], "no/b.bin": X[2]}, [0, 1, 0]),
        (graph_of(x=(3, 3)), {"no/a.npy": X[0], "yes/a.npy": X[1], "no/b.npy": X[2]}, [0, 1, 0]),
        (TWO, {"a.npy": X[:, :1], "b.npy": X[:, 1:], "labels.npy": [1, 0, 1]}, [1, 0, 1]),
        (TWO, {f"{i}.npz": {"a": X[i, :1], "b": X[i, 1:]} for i in range(3)}, None),
        (TWO, {"a/1.bin": X[:2, :1], "a/2.bin": X[2, :1], "b/1.bin": X[:2, 1:], "b/2.bin": X[2, 1:]}, None),
        (TWO, {"a/1.npy": X[:, :1], "b/1.npy": X[:, 1:]}, None),
    ],
    ids=range(14),
)
def test_each_layout_of_a_folder_gives_the_same_samples(tmp_path, graph, files, labels):
    assert read(write(tmp_path, files), graph) == (X.tolist(), labels, ())


@pytest.mark.parametrize(
    ("graph", "files", "message"),
    [
        (ONE, {"a.npy": X, "b.npy": X[:, :2]}, r"b\.npy, input .x.: a sample has shape"),
        (ONE, {"a.bin": X[0, :2]}, r"a\.bin: its 8 bytes .* --raw-dtype"),
        (ONE, {"a.bin": X[:0]}, "its 0 bytes"),
        (TWO, {"1.bin": X}, "a subfolder for each"),
        (TWO, {"a/1.bin": X[0, :1], "a/2.bin": X[0, :1], "b/1.bin": X[0, 1:]}, "numbers of files differ"),
    ],
)
def test_bad_folders(tmp_path, graph, files, message):
    with pytest.raises(DataError, match=message):
        read(write(tmp_path, files), graph)


def test_raw_files_of_another_type_and_files_that_are_left_out(tmp_path):
    write(tmp_path, {"a.bin": np.arange(3, dtype=np.uint8), "photo.heic": X})
    (tmp_path / "loop").symlink_to(tmp_path)
    rows, _, warnings = read(ArrayFolder(tmp_path, raw_dtype="uint8"))
    assert rows == [[0, 1, 2]] and "1 .heic file left out" in warnings[0]
    with pytest.raises(DataError, match="cannot hold"):
        read(ArrayFolder(tmp_path, raw_dtype="object"))


def table(tmp_path, content, graph=ONE, **options):
    (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read(CsvFile(tmp_path / "t.csv", **options) if options else tmp_path / "t.csv", graph)


SAVED = {
    "clean": TABLE,
    "mark": TABLE.encode("utf-8-sig"),
    "utf-16 and tabs": TABLE.replace(",", "\t").encode("utf-16"),
    "windows": TABLE.replace("a,", "Größe,").replace("\n", "\r\n").encode("cp1252"),
    "old mac": TABLE.replace("\n", "\r"),
    "german": GERMAN.replace("1234,5", "1.234,5"),
    "french": "sep=;\n" + GERMAN.replace("1234,5", "1\u202f234,5").replace("-", "\u2212"),
    "dressed": TABLE.replace("1234.5", '"$1,234.50"').replace("-2", "(2)").replace("0.25", "25%"),
    "quoted": "\n".join(",".join(f' "{cell}"' for cell in line.split(",")) for line in TABLE.split()),
    "aligned": TABLE.replace(",", "   "),
    "titles": "Report,,,\nExported 2024-01-02,,,\n,,,\n" + TABLE,
    "units": TABLE.replace("label\n", "label\nm,kg,s,\n"),
    "gaps": TABLE.replace("\n", ",,\n\n,,,,,\n"),
    "empty first column": "".join(f",{line}\n" for line in TABLE.split()),
    "pandas": ",0,1,2,Label\n0,1.5,-2,1234.5,1\n1,0.25,4,6,0\n2,7,8.125,-9,1\n",
    "savetxt": "# " + TABLE + "# the end\n",
    "joined": TABLE.replace("\n7", "\na,b,c,label\n7"),
    "named classes": TABLE.replace(",1\n", ",yes\n").replace(",0\n", ",no\n"),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_each_way_to_save_a_table_gives_the_same_samples(tmp_path, content):
    assert table(tmp_path, content) == (X.tolist(), [1, 0, 1], ())


@pytest.mark.parametrize("header", ["", "0,1,2\n", "x,y,z\n", "a,y,c\n"])
def test_a_table_without_labels(tmp_path, header):
    assert table(tmp_path, header + ROWS) == (X.tolist(), None, ())


def test_what_is_left_out_is_named(tmp_path):
    content = "id,city,a,b,c\n" + "".join(f"{i},Oslo,{row}\n" for i, row in enumerate(ROWS.split()))
    rows, _, warnings = table(tmp_path, content + "Total,,8.75,10,1231\nSource: a survey\n")
    assert rows == X.tolist()
    assert ['"city"' in warnings[0], "line 5" in warnings[1], "line 6" in warnings[2]] == [True] * 3


@pytest.mark.parametrize("word", ["average", "Mean", "#1", "#a3f", "####", "#DIV/0!"])
@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("column", ["label", "quality"])
def test_a_whole_sample_is_used_whatever_its_first_cell_says(tmp_path, column, place, word):
    words = ["good"] * 3
    words[place] = word
    content = f"{column},a,b,c\n" + "".join(f"{w},{row}\n" for w, row in zip(words, ROWS.split(), strict=True))
    options = {"classes": ["good", word]} if column == "label" else {}
    rows, labels, warnings = table(tmp_path, content, **options)
    assert rows == X.tolist() and not any("line" in warning for warning in warnings)
    assert labels == ([int(i == place) for i in range(3)] if options else None)


ODD_ROWS = [
    *("#DIV/0!,4,6", "#DIV/0!,#DIV/0!,6", "#DIV/0!,#REF!,#NAME?", "#N/A,4,6", "####,4,6", "####,####,####"),
    *("#1,4,6", "#1.5,4,6", "# 1.5,4.5,6", "Total,4,6", "average,4,6", "average,#DIV/0!,6"),
]


@pytest.mark.parametrize("odd", ODD_ROWS)
@pytest.mark.parametrize("place", range(4))
@pytest.mark.parametrize("header", [[], ["a,b,c"]])
def test_a_row_that_is_not_used_is_named_wherever_it_stands(tmp_path, header, place, odd):
    lines = [*header, *ROWS.split()]
    lines.insert(len(header) + place, odd)
    try:
        rows, _, messages = table(tmp_path, "\n".join(lines))
        assert rows == X.tolist()
    except DataError as error:
        messages = [str(error)]
    assert any(re.search(rf"line {len(header) + place + 1}\b", message) for message in messages)


def test_an_order_of_columns_that_may_be_wrong_is_named(tmp_path):
    for content in ("f1,f10,f2\n" + ROWS, TABLE.replace("label", "ID")):
        rows, _, (warning,) = table(tmp_path, content)
        assert rows == X.tolist() and "fed in the file's order" in warning


@pytest.mark.parametrize("again", ["Café", "CAFÉ", "cafe\u0301", "café.", "\uff43afé"])
def test_a_class_in_two_spellings_is_one(tmp_path, again):
    content = TABLE.replace("5,1\n", "5,café\n").replace(",0\n", ",Bar\n").replace("9,1\n", f"9,{again}\n")
    assert table(tmp_path, content)[1:] == ([1, 0, 1], ())


def test_classes_may_differ_in_letter_case_alone(tmp_path):
    content = TABLE.replace(",1\n", ",A\n").replace(",0\n", ",a\n")
    assert table(tmp_path, content, classes=["a", "A"], label_column=4.0)[1] == [1, 0, 1]
    assert table(tmp_path, content)[1] == [0, 1, 0]


def test_columns_are_chosen_by_option_or_by_the_names_of_inputs(tmp_path):
    content = "kind,b_1,b_0,A\n" + "".join(f"{i},{c},{b},{a}\n" for i, (a, b, c) in enumerate(X))
    assert table(tmp_path, content, columns=["a", 3, "B_1"], label_column="kind")[:2] == (X.tolist(), [0, 1, 2])
    assert table(tmp_path, content, columns=["b_1:4"])[0] == X[:, ::-1].tolist()
    assert table(tmp_path, content, TWO)[0] == X.tolist()
    assert table(tmp_path, "1,234;2;3\n", decimal=",")[0] == [[pytest.approx(1.234), 2, 3]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no row of numbers"),
        ("a,b,c\n", "no row of numbers"),
        (b"PK\x03\x04 a workbook", "save the sheet as CSV"),
        (ROWS.replace("1.5", ""), "line 1, column 1: the value is missing"),
        (ROWS.replace("1.5,-2", ","), "line 1, column 1: the value is missing"),
        (ROWS.replace("1.5,-2", "NA,NA"), "line 1, column 1"),
        (TABLE.replace("0.25", "#N/A"), 'line 3, column "a": "#N/A" is not a number'),
        (TABLE.replace("0.25", "nan"), "line 3"),
        (ROWS.replace("0.25,4,6", "lost"), "line 2"),
        (TABLE.replace("0.25", "0,25"), "line 3: it has 5 cells"),
        (GERMAN.replace("0,25", "0.25"), "another decimal mark"),
        ("1,234;2;3\n4;5.678;6\n", 'line 1: "1,234" could be 1234 or 1.234'),
        (TABLE.replace("label", "price"), "4 columns .* takes 3; name the label"),
        ("1,2\n3,4\n", "2 columns .* takes 3"),
    ],
    ids=range(14),
)
def test_bad_tables(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        table(tmp_path, content)


@given(st.integers(-(10**11), 10**11), st.sampled_from([",.", ".,", " ,", "'."]))
def test_numbers_read_back_in_each_convention(cents, marks):
    cell = f"{cents / 100:,.2f}".translate(str.maketrans(",.", marks))
    assert parse_number(cell, marks[1]) == cents / 100


@given(st.text('0123456789,.;\t"\n\r -e#a\0', max_size=40))
def test_any_text_is_read_or_refused(tmp_path_factory, content):
    with contextlib.suppress(DataError):
        assert np.shape(table(tmp_path_factory.getbasetemp(), content)[0])[1] == 3
