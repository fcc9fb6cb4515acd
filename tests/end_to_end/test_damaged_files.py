"""A slice of the fuzzer, and one case for each kind of fault that it has found."""

import os
import sys
from dataclasses import replace

import numpy as np
import pytest

import ai_quant
from ai_quant.errors import InterpreterError, ModelError
from ai_quant.evaluation.metrics import ErrorStats
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.schema import schema
from ai_quant.litert.model.writer import model_bytes
from ai_quant.pipeline import build as pipeline
from ai_quant.pipeline.passes import fold_constants
from benchmarks import fuzz
from tests.end_to_end.test_control_flow import loop
from tests.litert.model.test_model_files import packed
from tests.support import litert, seeds
from tests.support.fast import quantized
from tests.support.nets import Net, options, two_layers

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs fork and resource limits")
MODEL, DATA = two_layers()
RANGES = {tensor.label: {"min": -1, "max": 1} for tensor in read_model(MODEL).tensors.values()}


def changed(part, model=MODEL, **fields):
    """The model with new fields in the table that `part` picks from its root and its first subgraph."""
    root = litert.tables(model)
    vars(part(root, root.subgraphs[0])).update(fields)
    return packed(root)


def op(index):
    return lambda root, main: main.operators[index]


def tensor(index):
    return lambda root, main: main.tensors[index]


@on_linux
@pytest.mark.parametrize(("kind", "count"), [("model", 40), ("container", 15), ("recipe", 20), ("statistics", 15)])
def test_a_slice_of_the_fuzzer(kind, count):
    outcomes = dict(fuzz.fuzz(kind, range(count)))
    assert {number: text for number, text in outcomes.items() if text.startswith(fuzz.FAULT)} == {}
    assert "refused" in outcomes.values() and len(set(outcomes.values())) > 1


def _vouch_for_rubbish(words):
    with open("out", "wb") as file:
        file.write(MODEL[:100])
    print('{"check": "verified"}')
    return 0


@on_linux
@pytest.mark.parametrize(
    ("command", "fault"),
    [(lambda _: os.abort(), "Aborted"), (lambda _: [][0], "IndexError"), (_vouch_for_rubbish, "does not load")],
)
def test_the_fuzzer_sees_faults(monkeypatch, tmp_path, command, fault):
    monkeypatch.setattr(fuzz, "run_command", command)
    outcome = fuzz.outcome_of(fuzz.Case(fuzz.Seed("", MODEL, DATA), {}, "quantize"), tmp_path)
    assert outcome.startswith(fuzz.FAULT) and fault in outcome


def test_the_recipes_that_the_fuzzer_damages_are_sound():
    _, model, data = next(seed for seed in seeds.networks() if seed[0] == "vision")
    for recipe in seeds.full_recipes():
        assert any(row.is_quantized for row in ai_quant.explain(model, recipe, data).ops)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (changed(op(0), inputs=[0]), '"fc1" lacks an input'),
        (changed(op(0), inputs=[-1, 1, 2]), '"fc1" lacks an input'),
        (changed(op(1), outputs=[]), "lacks an output"),
        (changed(op(1), loop()[0], outputs=[]), "WHILE .* lacks an output"),
        (changed(tensor(1), shape=[4096]), r"weights of shape \[4096\]"),
        (changed(tensor(1), quantized(MODEL, "fp16"), shape=[32, 128]), "64 biases for 32 channels"),
        (changed(tensor(2), shape=[3]), "3 biases for 64 channels"),
        (
            changed(lambda root, _: root.signatureDefs[0], outputs=[schema.TensorMapT("y", i) for i in (3, 6)]),
            "one name",
        ),
        (changed(lambda root, _: root, signatureDefs=litert.tables(MODEL).signatureDefs * 2), "one key"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_operands_that_no_kernel_takes_are_named(model, message):
    with pytest.raises(ModelError, match=message):
        ai_quant.quantize(model, "static_wi8_ai8", stats=RANGES)


def test_a_small_file_cannot_list_one_long_vector_many_times():
    graph = read_model(MODEL)
    main = graph.subgraphs[0]
    ops = (replace(main.ops[0], inputs=(0,) * 3000),) * 600  # the writer stores equal vectors once
    with pytest.raises(ModelError, match="more indices than it can hold"):
        read_model(model_bytes(replace(graph, subgraphs=(replace(main, ops=ops),))))


def test_an_op_whose_operands_differ_in_type_stays_as_it_is():
    model = changed(tensor(0), type=schema.TensorType.INT32)
    first, second = ai_quant.explain(model, "static_wi8_ai8", stats=RANGES).real_ops
    assert (first.mode, second.mode) == ("float", "static")


@pytest.mark.parametrize("fields", [{"shape": [2**31 - 1, 64]}, {"shape": [-5, 64]}, {"type": schema.TensorType.INT4}])
def test_a_model_whose_inputs_cannot_be_made_up_is_not_run(fields):
    result = ai_quant.quantize(changed(tensor(0), **fields), "weight_only_wi8_afp32")
    assert result.report.verdict.status in ("loaded", "unverified")


@pytest.mark.parametrize(("rows", "status"), [(3, "verified"), (1, "verified"), (2, "unverified")])
def test_a_model_that_loads_only_once_resized_says_so(rows, status):
    net = Net()
    model = net.model(net.concat(net.feed("x", (3, 8), shape_signature=(-1, 8)), net.normal(3, 8)))
    check = ai_quant.quantize(changed(tensor(0), model, shape=[rows, 8]), "static_wi8_ai8", net.data).report.check
    assert (check.status, "resized" in check.detail) == (status, rows != 3)


def test_a_result_of_another_type_than_the_file_states_is_not_sketched():
    net = Net()
    y = net.dense(net.feed("x", (1, 16)))
    model = net.model(y, net.op("EQUAL", y, y, shapes=[(1, 8)]))
    assert ai_quant.explain(model, "static_wi8_ai8", net.data, recovery=["ranges"]).real_ops[0].mode == "static"


@pytest.mark.parametrize("index", [-1, 579])
def test_a_stale_entry_in_the_old_list_of_metadata_is_dropped(index):
    assert not read_model(changed(lambda root, main: root, metadataBuffer=[index])).unnamed_metadata


def test_a_stated_shape_that_litert_overrules_does_not_trip_equalization():
    net = Net()
    model = net.model(net.reduce("SUM", net.feed("x", (1, 2, 3, 1)), 0, keep=False))
    result = ai_quant.quantize(
        changed(tensor(2), model, shape=[2, 3]), "static_wi8_ai8", net.data, recovery=["equalize"]
    )
    assert result.report.verdict.status == "verified"


def test_weights_that_overflow_when_a_factor_is_folded_in_are_refused():
    net = Net()
    layer = net.dense(net.feed("x", (1, 4), 0, 1e-9), weights=np.full((4, 4), 3e38, np.float32))
    with pytest.raises(ModelError, match="NaN or infinity"):
        ai_quant.quantize(net.model(net.binary("MUL", layer, 2.0)), "dynamic_wi8_afp32")


def test_a_shape_signature_of_another_rank_is_dropped():
    assert read_model(changed(tensor(0), shapeSignature=[-1])).tensors[0].shape_signature is None


def test_a_signature_that_the_interpreter_trips_over_is_an_error():
    model = changed(lambda root, _: root.signatureDefs[0].outputs[0], name=None)
    with pytest.raises(InterpreterError, match="cannot run it to calibrate"):
        ai_quant.calibrate(model, DATA)


def test_trained_weights_that_are_nan_are_refused():
    net, table = Net(), options("FakeQuant", min=-1.0, max=1.0, numBits=8)
    weights = net.op("FAKE_QUANT", np.full((8, 16), np.nan, np.float32), options=table)
    with pytest.raises(ModelError, match="NaN"):
        ai_quant.quantize(net.model(net.dense(net.feed("x", (1, 16)), weights=weights)), "static_wi8_ai8", net.data)


@on_linux
def test_a_kernel_that_crashes_while_constants_are_folded_leaves_its_op(monkeypatch):
    net = Net()
    graph = read_model(net.model(net.dense(net.feed("x", (1, 16)), weights=net.op("TANH", net.normal(8, 16)))))
    assert not any(fold_constants.fold_constants(graph).ops("TANH"))
    monkeypatch.setattr(fold_constants, "Session", lambda *_, **__: os.abort())
    assert any(fold_constants.fold_constants(graph).ops("TANH"))


def test_a_stage_that_trips_blames_the_model_only_if_litert_refuses_it(monkeypatch):
    monkeypatch.setattr(pipeline, "ParamsGenerator", np.zeros)
    with pytest.raises(TypeError):
        ai_quant.quantize(MODEL, "fp16")
    with pytest.raises(ModelError, match=r"damaged \(LiteRT refuses it: .+\)"):
        ai_quant.quantize(changed(tensor(0), shape=[1, 63]), "fp16")


def test_an_output_with_a_signalling_nan_is_a_fault_and_no_warning():
    (result := ErrorStats()).add(np.ones(1, np.float32), np.uint32([0x7F800001]).view(np.float32))
    assert result.fault
