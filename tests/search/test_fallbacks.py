"""A search tells a lack of resources from a form that LiteRT refuses. Only the second has a fallback."""

import itertools
import os
import signal
import subprocess
import sys

import psutil
import pytest

import ai_quant
from ai_quant.base.children import can_fork
from ai_quant.errors import AiQuantError, CheckError, InterpreterError, ResourceError
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.runtime import session, worker
from tests.search.test_auto import modes, with_offset
from tests.support import litert
from tests.support.nets import Net, two_layers
from tests.support.processes import environment

pytestmark = pytest.mark.skipif(not can_fork(), reason="the faults reach the children by forking")


def sabotage_child(monkeypatch, number, fault):
    """Have the child with that number call `fault` as it loads a model. Returns the counter of children."""
    counter, fork, make = itertools.count(), worker._fork, session.make_interpreter

    def counting_fork(serve):
        if next(counter) != number:
            return fork(serve)
        with monkeypatch.context() as patch:
            patch.setattr(session, "make_interpreter", lambda *arguments: (fault(), make(*arguments))[1])
            return fork(serve)

    monkeypatch.setattr(worker, "_fork", counting_fork)
    return counter


def run_out_of_memory():
    raise MemoryError


@pytest.mark.parametrize("fault", [lambda: os.kill(os.getpid(), signal.SIGKILL), run_out_of_memory])
@pytest.mark.parametrize(("recipe", "has_data"), [("auto", True), ("auto", False), ("static_wi8_ai8_best", True)])
def test_any_child_that_lacks_memory_is_an_error(monkeypatch, tmp_path, recipe, has_data, fault):
    model, data = two_layers()

    def quantize(**options):
        return ai_quant.quantize(model, recipe, data if has_data else None, effort="quick", **options)

    with monkeypatch.context() as patch:
        counter = sabotage_child(patch, None, fault)
        quantize()
    count = next(counter)
    assert count > 3
    for number in range(count):
        with monkeypatch.context() as patch:
            sabotage_child(patch, number, fault)
            with pytest.raises(ResourceError, match="memory"):
                quantize(output=tmp_path / "out.tflite")
        assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("number", range(5))  # calibration, the channels, the float outputs, the probes, a candidate
def test_a_child_that_crashes_in_a_search_is_an_error(monkeypatch, number):
    model, data = with_offset()
    sabotage_child(monkeypatch, number, os.abort)
    with pytest.raises(AiQuantError, match="crashed"):
        ai_quant.quantize(model, "auto", data, cpu="dot-product")


def load_within_limit(path):
    import resource

    with pytest.raises(InterpreterError):
        session.Session(b"no model", ())
    loaded = session.Session(path.read_bytes(), ())
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (1 << 20),) * 2)
    with pytest.raises(ResourceError):
        loaded.allocate()


def test_a_failed_allocation_in_xnnpack_is_not_taken_for_a_refusal(tmp_path):
    net = Net(samples=1)
    (path := tmp_path / "wide.tflite").write_bytes(net.model(net.dense(net.feed("x", (1, 4096)), 4096)))
    script = f"import pathlib, {__name__} as test; test.load_within_limit(pathlib.Path({str(path)!r}))"
    done = subprocess.run([sys.executable, "-c", script], env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def refuse(monkeypatch):
    """Makes XNNPACK refuse each model in which a layer's operands have one of the given pairs of types."""

    def install(*refused):
        make = session.make_interpreter

        def choosy(model, xnnpack, *more):
            graph = read_model(model)
            types = {tuple(graph.tensors[i].dtype for i in op.inputs[:2]) for op in graph.ops("FULLY_CONNECTED")}
            if xnnpack and types.intersection(refused):
                raise InterpreterError("failed to create XNNPACK runtime")
            return make(model, xnnpack, *more)

        monkeypatch.setattr(session, "make_interpreter", choosy)

    return install


@pytest.mark.parametrize(
    ("refused", "has_data", "allowed"),
    [
        ([("int8", "int8")], True, {"dynamic"}),
        ([("int8", "int8"), ("float32", "int8")], True, {"weight-only", "float16"}),
        ([("float32", "int8")], False, {"weight-only", "float16"}),
    ],
)
def test_auto_falls_back_to_a_form_that_xnnpack_takes(refuse, refused, has_data, allowed):
    model, data = two_layers()
    refuse(*refused)
    result = ai_quant.quantize(model, "auto", data if has_data else None, cpu="dot-product")
    assert set(modes(result).values()) <= allowed
    assert any("auto gave up" in warning and "XNNPACK runtime" in warning for warning in result.warnings)
    assert litert.worst_snr(model, result, data) > 30


def test_a_named_recipe_or_integer_ports_have_no_fallback(refuse):
    model, data = two_layers()
    refuse(("int8", "int8"))
    for options in ({"recipe": "static_wi8_ai8"}, {"io": "int8"}):
        with pytest.raises(CheckError, match="XNNPACK runtime"):
            ai_quant.quantize(model, data=data, **options)
