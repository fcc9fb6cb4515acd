"""Work in threads and in child processes."""

import gc
import itertools
import os
import threading
import time
import warnings
import weakref
from pathlib import Path

import numpy as np
import pytest

import ai_quant
from ai_quant.base import parallel
from ai_quant.base.children import SPAWN_VARIABLE, can_fork
from ai_quant.errors import CrashError, DataError, InterpreterError, QuantizationWarning
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.runtime.limits import death
from ai_quant.litert.runtime.ports import Port, signature_specs
from ai_quant.litert.runtime.session import Session, quiet
from ai_quant.litert.runtime.worker import in_child
from tests.support.nets import Net, endless_loop

needs_fork = pytest.mark.skipif(not can_fork(), reason="this system has no fork")


@needs_fork
def test_values_come_back_from_the_child_as_they_went():
    plain = [None, 1.5, float("inf"), "\udcff", b"\0a", (1, [2], {3}), {(1, 2): Path("a")}, Port(1, "int8", (2,))]
    arrays = [
        np.arange(2e6).reshape(2, -1).T,
        np.zeros((0, 3), bool),
        np.array(3),
        np.float16(2),
        np.array([b"a"], "O"),
    ]
    pid, items = in_child(lambda items: (os.getpid(), list(items)), plain + arrays)
    assert pid != os.getpid() and items[: len(plain)] == plain
    for back, sent in zip(items[len(plain) :], arrays, strict=True):
        assert type(back) is type(sent)
        np.testing.assert_array_equal(back, sent, strict=True)


@needs_fork
def test_a_crash_is_an_error_however_many_items_are_left():
    with pytest.raises(CrashError, match="crashed"):
        in_child(lambda items: os.abort(), itertools.repeat(np.zeros(1 << 16)))


@needs_fork
def test_an_item_that_takes_too_long_ends_the_child():
    with pytest.raises(InterpreterError, match="did not finish"):
        in_child(lambda items: [sum(itertools.count()) for _ in items], [0], seconds=0.05)


def test_errors_and_warnings_of_the_work_reach_the_caller():
    def work(items):
        warnings.warn("mind this", QuantizationWarning, stacklevel=1)
        raise DataError("bad sample")

    with pytest.warns(QuantizationWarning, match="mind this"), pytest.raises(DataError, match="bad sample"):
        in_child(work, itertools.repeat(np.zeros(1 << 16)))


@needs_fork
def test_an_error_in_the_items_leaves_no_child(tmp_path):
    def items():
        while not list(tmp_path.iterdir()):
            time.sleep(0.001)
        yield 1
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        in_child(lambda items: ((tmp_path / str(os.getpid())).touch(), time.sleep(60)), items())
    with pytest.raises(ProcessLookupError):
        os.kill(int(next(tmp_path.iterdir()).name), 0)


@pytest.mark.parametrize("threads", [1, 4])
def test_threads_do_each_item_once_and_raise_the_earliest_error(monkeypatch, threads):
    monkeypatch.setenv(parallel.THREADS_VARIABLE, str(threads))
    done = []
    parallel.for_each(done.append, range(100))
    assert sorted(done) == list(range(100))

    def fail_from_five(item):
        time.sleep(0.01 * (item == 5))
        if item >= 5:
            raise ValueError(item)

    with pytest.raises(ValueError, match=r"^5$"):
        parallel.for_each(fail_from_five, itertools.count())


@needs_fork
def test_threads_of_a_child_can_use_the_interpreter():
    def work(_):
        (thread := threading.Thread(target=quiet()(int), daemon=True)).start()
        thread.join(20)
        return thread.is_alive()

    assert not in_child(work)


@pytest.mark.usefixtures("each_start_method")
def test_an_endless_loop_ends_at_the_time_limit(monkeypatch):
    monkeypatch.setenv("AI_QUANT_RUN_SECONDS", "0.1")
    model, data = endless_loop()
    assert "did not finish" in ai_quant.quantize(model, "fp16").report.check.detail
    with pytest.raises(InterpreterError, match="did not finish"):
        ai_quant.calibrate(model, data)
    with pytest.raises(InterpreterError, match="did not finish"):
        ai_quant.compare(model, model, data)


def test_a_module_in_the_working_folder_does_not_reach_a_spawned_child(folder, monkeypatch):
    monkeypatch.setenv(SPAWN_VARIABLE, "1")
    (folder / "numpy.py").write_text("raise SystemExit(3)")
    assert ai_quant.quantize("model.tflite", "fp16").report.verdict.status == "verified"


@pytest.mark.parametrize(("status", "words"), [(0xC0000005, "crashed"), (124, "time limit"), (3, "status 3")])
def test_the_exit_statuses_of_windows_are_told_apart(status, words):
    assert words in str(death(status))


@pytest.mark.parametrize("signature", ["serving_default", None])
def test_a_session_frees_its_model_without_the_garbage_collector(signature):
    net = Net()
    model = net.model(net.dense(net.feed("x", (1, 8))), signature=signature)
    specs = signature_specs(read_model(model))
    session = Session(model, specs)
    session.run(specs[0].key, {})
    interpreter = weakref.ref(session.interpreter)
    gc.disable()
    try:
        del session
        assert interpreter() is None
    finally:
        gc.enable()
