"""A user's text reads the same in each encoding, with a byte-order mark and without."""

import io

import pytest

from ai_quant.base.encoding import encoding_of_stream
from ai_quant.base.files import read_text
from ai_quant.errors import DataError

UNICODE = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
WESTERN = ["cat\ndog\n", "café\nthé\n", '{"regex": "Größe"}', "a;25°C;€\r\n1,5;2;3\r\n"]
OTHER = ["猫\ndog\n", '[{"description": "кошка 😀"}]', "a,قطة\n1,2\n"]
SAVED = [
    *((text, encoding, mark) for text in WESTERN + OTHER for encoding in UNICODE for mark in ("", "\ufeff")),
    *((text, "cp1252", "") for text in WESTERN),
    ("a,label\n1,café\0\n", "utf-8", ""),
]


@pytest.mark.parametrize(("text", "encoding", "mark"), SAVED, ids=ascii)
def test_text_reads_back(tmp_path, text, encoding, mark):
    content = (mark + text).encode(encoding)
    (tmp_path / "file").write_bytes(content)
    assert read_text(tmp_path / "file", DataError, 1000) == text
    assert content.decode(encoding_of_stream(io.BytesIO(content))) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("start", [(1 << 20) - 1, 3 << 19], ids=["across two pieces", "in a later piece"])
def test_a_long_file_whose_first_odd_character_comes_late(encoding, start):
    text = ("1,2\n" * start)[:start] + "é,thé\n3,4\n"
    content = text.encode(encoding)
    assert content.decode(encoding_of_stream(io.BytesIO(content))) == text
