"""The command, when its output is closed, its disk is full, or it is stopped. Signals go only to what a test starts."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import ai_quant
from ai_quant.base.children import can_fork
from benchmarks import mishaps
from tests.support import processes
from tests.support.nets import Net, endless_loop
from tests.support.processes import COMMAND

pytestmark = pytest.mark.usefixtures("folder")
posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signals, limits or devices")
MISSED_GOAL = "compare model.tflite small.tflite -d data.npz --min-snr 99"


def run(line, **options):
    options = {"env": processes.environment(), "stderr": subprocess.PIPE, "text": True, **options}
    return subprocess.run([*COMMAND, *line.split()], check=False, **options)


@pytest.fixture
def _small_model(folder):
    ai_quant.quantize("model.tflite", "dynamic_wi8_afp32", output="small.tflite")


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.usefixtures("_small_model")
@pytest.mark.parametrize(
    ("line", "status", "error"),
    [
        (MISSED_GOAL, 1, "under the goal"),
        ("batch model.tflite -r static_wi8_ai8 --json", 1, "1 of 1 jobs failed"),
        ("inspect absent.tflite --json", 2, "cannot be read"),
        ("recipes", 0, ""),
        ("--help", 0, ""),
    ],
)
def test_a_reader_that_has_gone_changes_no_exit_status(closed_pipe, line, status, error):
    done = run(line, stdout=closed_pipe)
    assert done.returncode == status
    assert error in done.stderr and len(done.stderr.splitlines()) == bool(error)


@posix
@pytest.mark.usefixtures("_small_model")
def test_without_any_stream_the_exit_status_still_tells(closed_pipe):
    assert run(MISSED_GOAL, stdout=closed_pipe, stderr=closed_pipe).returncode == 1
    assert run("quantize model.tflite -r fp16 -o half.tflite", preexec_fn=lambda: os.closerange(0, 3)).returncode == 0
    assert Path("half.tflite").read_bytes() == ai_quant.quantize("model.tflite", "fp16").quantized_model


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="this system has no /dev/full")
def test_an_answer_that_cannot_be_stored_is_a_failure():
    with open("/dev/full", "w") as full:
        done = run("recipes", stdout=full)
    assert done.returncode == 1 and done.stderr.startswith("error: the standard output cannot be written")


def start_endless(line):
    """Start a command on a model that never ends. Return it, with its descendants once one of them runs the model."""
    model, data = endless_loop()
    Path("endless.tflite").write_bytes(model)
    np.savez("endless.npz", **data)
    Path("scratch").mkdir()
    before = set(Path().rglob("*"))
    # A shell starts its background jobs with SIGINT ignored, and children inherit that.
    reset = None if sys.platform == "win32" else lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    options = {"env": processes.environment(TMPDIR=Path("scratch").absolute()), "preexec_fn": reset}
    process = subprocess.Popen([*COMMAND, *line.split()], stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)

    def busy_family():
        assert process.poll() is None
        family = psutil.Process(process.pid).children(recursive=True)
        return len(family) >= 1 + line.startswith("batch") and family[-1].cpu_times().user > 0.4 and family

    return process, processes.wait_for(busy_family), before


@posix
@pytest.mark.usefixtures("each_start_method")
@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("SIGINT", "quantize endless.tflite -r fp16"),
        ("SIGTERM", "quantize endless.tflite -r static_wi8_ai8 -d endless.npz"),
        ("SIGHUP", "batch endless.tflite -r fp16"),
    ],
)
def test_an_interrupted_run_leaves_nothing(name, line):
    process, family, before = start_endless(f"{line} --json")
    process.send_signal(getattr(signal, name))
    out, err = process.communicate()
    assert (process.returncode, err, json.loads(out)["error"]) == (130, b"error: interrupted\n", "interrupted")
    assert not mishaps.survivors(family) and set(Path().rglob("*")) == before


@pytest.mark.usefixtures("each_start_method")
@pytest.mark.parametrize("command", ["quantize", "batch"])
def test_busy_children_end_with_a_run_that_is_killed(command):
    process, family, _ = start_endless(f"{command} endless.tflite -r fp16")
    process.kill()
    assert not mishaps.survivors(family)
    assert process.communicate() == (b"", b"") and not list(Path().rglob("endless_fp16.tflite"))


@pytest.mark.skipif(not can_fork(), reason="only Linux can end a program whose parent was killed")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_an_outside_compiler_ends_with_the_run(name):
    Path("tools/bin").mkdir(parents=True)
    Path("tools/bin/vela").write_text("#!/bin/sh\nexec sleep 600\n")
    Path("tools/bin/vela").chmod(0o755)
    environment = processes.environment(AI_QUANT_COMPILERS=Path("tools").absolute(), TMPDIR=Path.cwd())
    words = ["quantize", "model.tflite", "-r", "static_wi8_ai8", "-d", "data.npz", "--target", "ethos-u"]
    with subprocess.Popen([*COMMAND, *words], env=environment) as process:

        def compilers():
            assert process.poll() is None
            with contextlib.suppress(psutil.NoSuchProcess):
                return [child for child in psutil.Process(process.pid).children() if child.name() == "sleep"]

        running = processes.wait_for(compilers)
        process.send_signal(getattr(signal, name))
    assert not mishaps.survivors(running)


@posix
@pytest.mark.parametrize("place", ["exec(STOP)", "Finalized()", "with cleanup.uninterrupted(): exec(STOP); mark()"])
def test_a_signal_ends_the_run_wherever_it_lands(place):
    Path("stopped.py").write_text(f"""
import os, signal
from ai_quant.base import cleanup, scratch
from ai_quant.app.cli.console import Interruption
STOP = "signal.raise_signal(signal.SIGTERM)"
class Finalized:
    def __del__(self):
        exec(STOP)
def mark():
    open(os.path.join(folder.path, "late"), "w").close()
    print("finished the block", flush=True)
Interruption(as_json=False)
folder = scratch.ScratchFolder()
{place}
print("went on")
""")
    Path("scratch").mkdir()
    environment = processes.environment(TMPDIR=Path("scratch").absolute())
    done = subprocess.run([sys.executable, "-m", "stopped"], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr, os.listdir("scratch")) == (130, "error: interrupted\n", [])
    assert done.stdout == ("finished the block\n" if "mark" in place else "")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_runs_that_are_stopped_at_random_moments_leave_nothing():
    stopped, faults = mishaps.measure(8, seed=0, commands=mishaps.COMMANDS[:1])
    assert (stopped.total(), faults) == (8, [])


@posix
@pytest.mark.parametrize(
    ("line", "blamed"),
    [
        ("quantize wide.tflite -r static_wi8_ai8_best -d wide.npz -o out.tflite", "scratch"),
        ("quantize wide.tflite -r llm_wi4 -d wide.npz -o out.tflite", "scratch"),
        ("calibrate model.tflite -d wide.csv -o out.json", "scratch"),
        ("demo", "scratch"),
        ("quantize model.tflite -r fp16 -o out.tflite", "out.tflite"),
    ],
)
def test_a_full_disk_is_blamed_on_the_place_that_is_full(line, blamed):
    import resource

    net = Net(samples=8)
    Path("wide.tflite").write_bytes(net.model(net.dense(net.feed("x", (512, 32)), 32)))
    np.savez("wide.npz", **net.data)
    np.savetxt("wide.csv", np.resize(net.data["x"], (64, 64)), "%.2f", ",")
    Path("scratch").mkdir()
    before = set(Path().rglob("*"))
    # A limit on the size of a file stands in for a small disk. The quantized wide.tflite is the only file under it.
    done = run(
        line,
        env=processes.environment(TMPDIR=Path("scratch").absolute(), PYTHONDONTWRITEBYTECODE=1),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000)),
    )
    assert done.returncode == 2 and done.stderr.startswith(f"error: {Path(blamed).absolute()}: ")
    assert ("TMPDIR" in done.stderr) == (blamed == "scratch") and len(done.stderr.splitlines()) == 1
    assert set(Path().rglob("*")) == before
