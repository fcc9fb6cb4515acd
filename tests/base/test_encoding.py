"""A user's text reads the same in each encoding."""

import os
import subprocess
import sys

import pytest

from ai_quant.base.files import read_text
from ai_quant.errors import DataError
from tests.support.outside import PROJECT

ENVIRONMENT = {**os.environ, "PYTHONPATH": str(PROJECT)}
UNICODE = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
WESTERN = ["cat\ndog\n", "café\nthé\n", '{"regex": "Größe"}', "a;25°C;€\r\n1,5;2;3\r\n"]
OTHER = ["猫\ndog\n", '[{"description": "кошка 😀"}]', "a,قطة\n1,2\n"]
SAVED = [
    *((text, encoding, "\ufeff") for text in WESTERN + OTHER for encoding in UNICODE),
    *((text, "utf-8", "") for text in WESTERN + OTHER),
    *((text, "cp1252", "") for text in WESTERN),
    ("a,label\n1,café\0\n", "utf-8", ""),
    ("", "utf-8", ""),
    ("", "utf-8", "\ufeff"),
]


@pytest.mark.parametrize(("text", "encoding", "mark"), SAVED, ids=ascii)
def test_text_reads_back(tmp_path, caplog, text, encoding, mark):
    (tmp_path / "file").write_bytes((mark + text).encode(encoding))
    assert read_text(tmp_path / "file", DataError, 1000) == text and not caplog.records


@pytest.mark.parametrize("encoding", UNICODE[1:])
@pytest.mark.parametrize("text", WESTERN, ids=ascii)
def test_wide_text_without_a_mark_is_refused(tmp_path, text, encoding):
    (tmp_path / "file").write_bytes(text.encode(encoding))
    with pytest.raises(DataError, match="save it as UTF-8"):
        read_text(tmp_path / "file", DataError, 1000)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_long_file_whose_first_odd_character_comes_late(tmp_path, encoding):
    text = "1,2\n" * (1 << 19) + "é,thé\n3,4\n"
    (tmp_path / "file").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "file", DataError, 1 << 22) == text


def test_built_in_recipes_and_targets_do_not_wait_for_the_decoder(folder):
    script = "import sys, ai_quant; ai_quant.quantize('model.tflite', 'static_wi8_ai8', 'data.npz', target='gpu')"
    subprocess.run([sys.executable, "-c", f"{script}; assert 'bs4' not in sys.modules"], check=True, env=ENVIRONMENT)
