"""No file is lost, laid open or misnamed by writing an output."""

import errno
import os
import sys
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import ai_quant
from ai_quant.base import files
from ai_quant.errors import DataError, OutputError
from ai_quant.pipeline.calibration import hessians
from tests.support import containers
from tests.support.nets import two_layers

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


WRITING_COMMANDS = pytest.mark.parametrize(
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


@WRITING_COMMANDS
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


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")
@WRITING_COMMANDS
def test_a_file_is_replaced_only_by_force_and_keeps_its_permissions(cli, line):
    taken = Path("taken")
    taken.write_text("mine")
    taken.chmod(0o460)
    os.utime(taken, (0, 0))
    assert "already exists" in cli(line, 2)[1] and taken.read_text() == "mine"
    cli(line + " --force")
    assert taken.read_bytes() != b"mine" and taken.stat().st_mode & 0o777 == 0o460 and taken.stat().st_mtime > 0


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")
def test_what_replaces_a_private_file_is_private_while_it_is_written():
    Path("private").touch(0o600)
    with files.replacing("private", overwrite=True) as scratch:
        assert scratch.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("taken", ["stats.json", "stats.json" + hessians.SUFFIX])
def test_saving_statistics_replaces_a_file_only_when_asked(taken, monkeypatch):
    monkeypatch.setattr(hessians, "MAX_JSON_VALUES", 1)
    statistics = ai_quant.Statistics(extras={"x": {"hessian": np.eye(4, dtype=np.float32)}})
    Path(taken).write_text("mine")
    with pytest.raises(OutputError, match="already exists"):
        statistics.save("stats.json")
    assert [path.read_text() for path in Path().glob("stats*")] == ["mine"]
    statistics.save("stats.json", overwrite=True)
    assert Path(taken).read_bytes() != b"mine"


@pytest.mark.parametrize("command", ["quantize model.tflite -r fp16", "tune model.tflite -d data.npz --min-snr 20"])
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("out.inc", "promises C source, but the result is a TFLite flatbuffer; write it to out.tflite"),
        ("out.tflite.INO", "promises C source"),
        ("out.onnx", "promises a model of another format"),
        ("out.tflite.gz", "promises an archive"),
        ("out.litertlm", "promises a LiteRT-LM container"),
        ("out/", "give the path of the file"),
    ],
)
def test_a_name_that_promises_other_content_is_refused(cli, command, name, words):
    assert words in cli(f"{command} -o {name} --force", 2)[1] and not list(Path().glob("out*"))


def test_the_name_of_a_result_goes_by_its_content(cli):
    Path("packed.bin").write_bytes(containers.container((containers.MODEL, "a", Path("model.tflite").read_bytes())))
    assert "write it to out.litertlm" in cli("quantize packed.bin -r fp16 -o out.tflite", 2)[1]
    assert "wrote packed_fp16.litertlm" in cli("quantize packed.bin -r fp16")[0]
    result = ai_quant.quantize("model.tflite", "fp16", output="small.v2")
    with pytest.raises(OutputError, match="promises C source"):
        result.export_model("model.ino")


def peak_bytes(refused, match):
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=match):
            refused()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_file_over_its_limit_is_not_read():
    Path("large.json").write_bytes(bytes(4 << 20))
    assert len(files.read_bytes("large.json", DataError, 4 << 20)) == 4 << 20
    assert peak_bytes(lambda: files.read_bytes("large.json", DataError, 3 << 20), "limit of 3 MiB") < 1 << 20


def test_a_table_that_is_far_too_wide_is_refused_in_little_memory():
    model, columns = two_layers()[0], 50_000
    Path("wide.csv").write_text("1," * columns)
    refused = partial(ai_quant.calibrate, model, "wide.csv")
    peak_bytes(refused, "50,000 columns")  # which imports what it needs
    assert peak_bytes(refused, "50,000 columns") < 190 * columns


@pytest.mark.parametrize("output", ["locked/q.tflite", "locked/new/q.tflite"])
def test_a_read_only_folder_is_refused_before_the_work(output, monkeypatch):
    Path("locked").mkdir()
    access = os.access  # root may write anywhere, so no mode would do
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path).name != "locked" and access(path, mode))
    monkeypatch.setattr("ai_quant.search.resolve.resolve", lambda *_: pytest.fail("the work began"))
    with pytest.raises(OutputError, match="locked is no writable folder"):
        ai_quant.quantize(two_layers()[0], output=output)
