"""Files over 2 GB, constant memory, long work, and work that is cut short."""

import io
import json
import signal
import subprocess
import sys
from pathlib import Path

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import ai_quant
from ai_quant.base import progress
from ai_quant.base.parallel import THREADS_VARIABLE
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.schema import schema
from ai_quant.litert.runtime import segments, session
from tests.support import litert, rules
from tests.support.containers import MODEL, container
from tests.support.fast import quantized
from tests.support.nets import Net, two_layers
from tests.support.outside import PROJECT

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs sparse files, signals and resource limits")
WIDTH, ROWS = 2048, 2**18 + 64  # just over 2 GiB of float32

_COMMAND = """
import os, resource, signal, sys
sys.path.insert(0, {project!r})
from ai_quant.app.cli.main import main
{setup}
status = main()
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], file=sys.stderr)
sys.exit(status)
"""


def command(line, setup=""):
    """Run a command in a process of its own, which ends its error output with its peak of memory in kB."""
    script = _COMMAND.format(project=str(PROJECT), setup=setup)
    return subprocess.run([sys.executable, "-c", script, *line.split()], capture_output=True, text=True, timeout=300)


def write_huge(path):
    """A lookup and a layer, as a sparse file: only the table's last rows are not zero. Returns them as a model."""
    net = Net()
    rows = net.op("EMBEDDING_LOOKUP", net.feed("x", values=np.int32([[0, 63]])), net.const(net.normal(64, WIDTH)))
    small = net.model(net.dense(rows, 64))
    root = litert.tables(small)
    table, weights = (root.subgraphs[0].tensors[op.inputs[1]] for op in root.subgraphs[0].operators)
    tail = root.buffers[table.buffer].data.tobytes() + root.buffers[weights.buffer].data.tobytes()
    table.shape, start, size = [ROWS, WIDTH], 1 << 16, 4 * ROWS * WIDTH
    root.buffers[table.buffer] = schema.BufferT(offset=start, size=size)
    root.buffers[weights.buffer] = schema.BufferT(offset=start + size, size=len(tail) // 2)
    builder = flatbuffers.Builder()
    builder.Finish(root.Pack(builder), file_identifier=b"TFL3")
    with open(path, "wb") as file:
        file.write(builder.Output())
        file.seek(start + size - len(tail) // 2)
        file.write(tail)
    return small


@on_linux
@pytest.mark.parametrize(
    ("recipe", "least_bytes", "least_snr"),
    [("dynamic_wi4b32_afp32", 2**28, 14), ([rules.dynamic(), rules.skip(operation="EMBEDDING_LOOKUP")], 2**31, 35)],
    ids=["in", "in and out"],
)
def test_a_model_over_2_gb_takes_little_memory(folder, recipe, least_bytes, least_snr):
    small, output = write_huge("huge.tflite"), Path("out.tflite")
    Path("recipe.json").write_text(json.dumps(recipe))
    try:
        done = command(f"quantize huge.tflite -o out.tflite -r {recipe if isinstance(recipe, str) else 'recipe.json'}")
        assert done.returncode == 0 and "loaded" in done.stdout, done.stderr
        assert int(done.stderr.split()[-1]) < 200_000 and least_bytes < output.stat().st_size < 1.2 * least_bytes
        (wanted,) = litert.call(small, [{"x": np.int32([0, 63])}])[0].values()
        (found,) = Interpreter(str(output)).get_signature_runner()(x=np.int32([ROWS - 64, ROWS - 1])).values()
        assert 10 * np.log10(np.sum(wanted**2) / np.sum((wanted - found) ** 2)) > least_snr
    finally:
        output.unlink(missing_ok=True)
        Path("huge.tflite").unlink()


@pytest.fixture
def wide(folder):
    """Two models whose outputs are written in several pieces, and an earlier output. Yields what the folder holds."""
    net = Net(samples=1)
    Path("wide.tflite").write_bytes(model := net.model(net.dense(net.feed("x", (1, 2048)), 2560)))
    Path("wide.litertlm").write_bytes(container((MODEL, "a", two_layers()[0]), (MODEL, "b", model)))
    Path("out").write_text("earlier")
    before = sorted(folder.iterdir())
    yield
    assert sorted(folder.iterdir()) == before and Path("out").read_text() == "earlier"


_SIGNAL_WHILE_WRITING = """
from ai_quant.numerics import kernels
encode = kernels.encode_channels
kernels.encode_channels = lambda *arguments: (os.kill(os.getpid(), {number}), encode(*arguments))[1]
"""


@on_linux
@pytest.mark.parametrize(
    ("model", "number"),
    [("wide.tflite", signal.SIGINT), ("wide.litertlm", signal.SIGTERM), ("wide.tflite", signal.SIGHUP)],
)
def test_an_interrupt_leaves_the_folder_as_it_was(wide, model, number):
    setup = "signal.signal(signal.SIGINT, signal.default_int_handler); signal.signal(signal.SIGHUP, signal.SIG_DFL)"
    setup += _SIGNAL_WHILE_WRITING.format(number=int(number))
    done = command(f"quantize {model} -r dynamic_wi8_afp32 -o out --force", setup)
    assert (done.returncode, done.stderr.splitlines()) == (130, ["error: interrupted"])


@on_linux
@pytest.mark.parametrize(
    ("model", "recipe", "room"),
    [
        ("wide.tflite", "dynamic_wi8_afp32", 5_000_000),
        ("wide.tflite", "dynamic_wi4_afp32", 2_000_000),
        ("wide.litertlm", "dynamic_wi8_afp32", 5_290_000),
    ],
    ids=["when room is reserved", "midway", "as a section is copied"],
)
def test_a_full_disk_leaves_the_folder_as_it_was(wide, model, recipe, room):
    setup = f"resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))"
    done = command(f"quantize {model} -r {recipe} -o out --force", setup)
    (message, _) = done.stderr.splitlines()
    assert done.returncode == 2 and "/out: cannot be written" in message and "free some space" in message


@pytest.mark.parametrize("is_terminal", [True, False])
def test_long_work_shows_a_bar_on_a_terminal(monkeypatch, is_terminal):
    net = Net(samples=3)
    model = net.model(net.dense(net.feed("x", (1, 2048)), 2048))
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)  # or its thread would outlive the test
    screen.isatty = lambda: is_terminal
    ai_quant.quantize(container((MODEL, "a", model)), "static_wi8_ai8", net.data)
    shown = [word in screen.getvalue() for word in ("calibrating", "encoding", "copying")]
    assert shown == [is_terminal] * 3


def chain(layers):
    net = Net(samples=2)
    x = net.feed("x", (1, 8))
    for _ in range(layers):
        x = net.op(
            "FULLY_CONNECTED",
            x,
            net.normal(8, 8),
            net.normal(8),
            options=schema.FullyConnectedOptionsT(),
            shapes=[(1, 8)],
        )
        x = net.op(
            "TANH", net.op("ADD", x, net.normal(8), options=schema.AddOptionsT(), shapes=[(1, 8)]), shapes=[(1, 8)]
        )
        x = net.op("RESHAPE", x, np.int32([1, 8]), shapes=[(1, 8)])
    return net.model(x), net.data


@pytest.mark.parametrize("recipe", ["dynamic_wi8_afp32", "static_wi8_ai8", "auto"])
def test_planning_is_linear_in_the_number_of_ops(recipe):
    def calls(layers):
        model, data = chain(layers)
        statistics, count = ai_quant.calibrate(model, data), 0

        def tally(*_):
            nonlocal count
            count += 1

        sys.setprofile(tally)
        try:
            quantized(model, recipe, stats=statistics)
        finally:
            sys.setprofile(None)
        return count

    _, few, many = calls(2), calls(10), calls(80)
    assert many < 8.2 * few


def test_calibration_gives_the_same_ranges_on_any_number_of_cores(monkeypatch):
    net = Net(samples=24)
    model = net.model(net.op("RELU", net.conv(net.conv(net.feed("x", (1, 48, 48, 3))))))
    found = []
    for threads in "13":
        monkeypatch.setenv(THREADS_VARIABLE, threads)
        found.append(ai_quant.calibrate(model, net.data))
    assert repr(found[0].ranges) == repr(found[1].ranges) and found[1].sample_count == 24
    assert found[1].ranges["x"] == (net.data["x"].min(), net.data["x"].max())


@on_linux
def test_a_plain_job_starts_without_what_it_does_not_use(folder):
    done = command(
        "quantize model.tflite -r dynamic_wi8_afp32", "import atexit; atexit.register(lambda: print(*sys.modules))"
    )
    heavy = {"PIL", "jinja2", "matplotlib", "ml_dtypes", "regex", "tqdm", "tensorflow", "distributed"}
    assert done.returncode == 0 and not heavy.intersection(done.stdout.split())


def branching():
    net = Net(samples=32)
    x = net.feed("x", (4, 64))
    hidden = net.op("TANH", net.dense(net.dense(x, 64), 64))
    high = net.binary("ADD", net.binary("ADD", hidden, x), net.feed("z", (4, 64), 200, 201))
    low = net.binary("SUB", high, net.feed("w", (4, 64), 200, 201))
    return net.model(net.softmax(net.dense(low, 64)), hidden), net.data


def recurrent():
    net = Net(samples=16)
    x, state = net.feed("x", (1, 64)), net.feed("state_in", (1, 64))
    new = net.op("TANH", net.binary("ADD", net.dense(net.dense(x, 64), 64), net.dense(state, 64)))
    return net.model(y=net.dense(new, 64), state_out=new), {"x": net.data["x"]}


@pytest.mark.parametrize("make", [branching, recurrent])
@pytest.mark.parametrize("recipe", ["auto", "static_wi8_ai8", "weight_only_wi4_afp32"])
def test_a_large_model_is_searched_and_checked_like_any_other_in_segments(monkeypatch, make, recipe):
    model, data = make()
    whole = ai_quant.quantize(model, recipe, data, cpu="dot-product", recovery="none", allow_inaccurate=True).report
    monkeypatch.setattr(segments, "LARGE_MODEL_BYTES", 16_000)
    load = session.make_interpreter

    def within_memory(file, xnnpack, *more):
        layers = len(list(read_model(file).ops("FULLY_CONNECTED")))
        assert layers < 3 or not xnnpack
        return load(file, xnnpack, *more)

    monkeypatch.setattr(session, "make_interpreter", within_memory)
    parts = ai_quant.quantize(model, recipe, data, cpu="dot-product", recovery="none", allow_inaccurate=True).report
    assert parts.verdict.status == "verified" and "some layers at a time" in parts.check.detail
    assert [row.mode for row in parts.explanation.ops] == [row.mode for row in whole.explanation.ops]
    assert parts.output_snr_db == pytest.approx(whole.output_snr_db, abs=1)
    assert parts.check.outside_xnnpack == whole.check.outside_xnnpack


def test_calibration_in_segments_sees_each_value_once(monkeypatch):
    model, data = branching()
    recipe = [rules.static()]
    recipe[0]["op_config"]["activation_tensor_config"]["range_method"] = "percentile"
    whole = ai_quant.quantize(model, recipe, data, allow_inaccurate=True)
    monkeypatch.setattr(segments, "LARGE_MODEL_BYTES", 40_000)
    assert ai_quant.quantize(model, recipe, data, allow_inaccurate=True).quantized_model == whole.quantized_model
