"""Walks over a graph, and ops that a pass adds to it."""

from dataclasses import replace

import numpy as np

from ai_quant.litert.model.edit import Edit, Emitter
from ai_quant.litert.model.graph import INPUT, OUTPUT
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.schema import schema
from ai_quant.pipeline.calibration.statistics import Statistics
from ai_quant.pipeline.params.generator import ParamsGenerator
from ai_quant.recipes.config import Mode
from ai_quant.recipes.library import load_recipe
from tests.support.nets import Net


def diamond():
    """Return the graph of ADD(TANH(y), LOGISTIC(y)), where y is ABS(x), and its ops by kind."""
    net = Net()
    y = net.op("ABS", net.feed("x", (1, 4)))
    graph = read_model(net.model(net.binary("ADD", net.op("TANH", y), net.op("LOGISTIC", y))))
    return graph, {op.kind: op for op in graph.ops(virtual=True)}


def kinds(ops):
    return [op.kind for op in ops]


def test_walks_yield_each_op_once_and_nearest_first():
    graph, ops = diamond()
    assert kinds(graph.upstream(ops["ADD"].outputs)) == ["ADD", "TANH", "LOGISTIC", "ABS", INPUT]
    assert kinds(graph.downstream(ops[INPUT].outputs)) == ["ABS", "TANH", "LOGISTIC", "ADD", OUTPUT]


def test_walks_stop_where_they_are_told():
    graph, ops = diamond()
    assert kinds(graph.upstream(ops["TANH"].outputs, through=lambda op: op.kind != "ABS")) == ["TANH", "ABS"]
    assert kinds(graph.upstream(ops["TANH"].outputs, borders=ops["ABS"].outputs)) == ["TANH"]
    assert kinds(graph.downstream(ops["ABS"].outputs, through=lambda op: False)) == ["TANH", "LOGISTIC"]


def followed_by_doubling(graph, op):
    """A small pass, which doubles the result of `op`."""
    edit = Edit(graph)
    inner = edit.copy_tensor(graph.tensors[op.outputs[0]], "inner")
    emitter = Emitter(edit, op)
    emitter.emit("MUL", [inner, np.array(2, np.float32)], op.outputs[0], options=schema.MulOptionsT())
    edit.replace_op(op, [replace(op, outputs=(inner,)), *emitter.ops])
    return edit.finish()


def test_added_ops_are_planned_under_the_rule_of_their_origin():
    graph, ops = diamond()
    rules = load_recipe("static_wi8_ai8").match(graph)
    graph = followed_by_doubling(graph, ops["TANH"])
    graph = followed_by_doubling(graph, next(graph.ops("MUL")))  # an op made from one that was made
    ranges = {tensor.label: (-4.0, 4.0) for tensor in graph.tensors.values()}
    plan = ParamsGenerator(graph).plan(rules, Statistics(ranges))
    added = list(graph.ops("MUL"))
    assert [op.origin for op in added] == [ops["TANH"].id] * 2
    assert [plan.ops[op.id].mode for op in added] == [Mode.STATIC] * 2
