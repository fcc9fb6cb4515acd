"""Of two runs that write the same new output, one says so, and the other's file stays."""

import errno
import os
from pathlib import Path

import pytest

import ai_quant
from ai_quant.base import files
from ai_quant.errors import OutputError

pytestmark = pytest.mark.usefixtures("folder")


@pytest.fixture
def rival(monkeypatch):
    """Makes another run finish a file just before this one would."""

    def write(name):
        def release(path):
            if Path(path).name == Path(name).name:
                Path(name).write_text("the rival's")
            release_output(path)

        release_output = files.release_output
        monkeypatch.setattr(files, "release_output", release)

    return write


@pytest.mark.parametrize(
    "line",
    [
        "quantize model.tflite -r fp16 -o taken",
        "quantize model.tflite -r dynamic_wi8_afp32 --export-scales taken",
        "calibrate model.tflite -d data.npz -o taken",
        "compare model.tflite model.tflite --node-data taken",
        "compare model.tflite model.tflite --report taken",
        "tune model.tflite -d data.npz --min-snr 20 -o taken",
        "tune model.tflite -d data.npz --min-snr 20 --save-recipe taken",
    ],
)
def test_the_later_command_fails_and_the_earlier_file_stays(cli, rival, line):
    rival("taken")
    out, err = cli(line, 2)
    assert "wrote" not in out and "taken: another run has written it" in err
    assert Path("taken").read_text() == "the rival's" and not list(Path().glob(".*"))


@pytest.mark.parametrize("name", ["saved.tflite", "saved_recipe.json"])
def test_saving_a_result_replaces_it_only_when_asked(rival, name):
    result = ai_quant.quantize("model.tflite", "fp16")
    rival(name)
    with pytest.raises(OutputError, match="another run"):
        result.save(".", "saved")
    assert Path(name).read_text() == "the rival's"
    result.save(".", "saved", overwrite=True)
    assert Path(name).read_bytes() != b"the rival's"


def test_a_disk_without_links_is_guarded_too(rival, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links")

    monkeypatch.setattr(os, "link", refuse)
    rival("taken")
    files.write_json("free", 1, overwrite=False)
    with pytest.raises(OutputError, match="another run"):
        files.write_json("taken", 1, overwrite=False)
    assert (Path("free").read_text(), Path("taken").read_text()) == ("1\n", "the rival's")
