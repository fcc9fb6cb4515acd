"""A graph as the objects of LiteRT's schema, which registered functions and `ParamsGenerator`'s users see."""

import weakref
from collections.abc import MutableMapping
from dataclasses import replace
from typing import Any, ClassVar

from ai_quant.litert.model.graph import ABSENT, INPUT, OUTPUT, Graph, Op
from ai_quant.litert.model.reader import unpack_tables
from ai_quant.litert.model.source import ModelSource
from ai_quant.litert.model.writer import model_bytes
from ai_quant.qtyping import GraphInfo, IOOperator, OpInfo, TFLOperationName
from ai_quant.recipes.config import OpQuantizationConfig
from ai_quant.recipes.support import operation_name


class TensorQuantParamsCache(dict[Any, Any]):
    """Where a registered function may keep the parameters of constants that several ops share."""

    def lookup(self, buffer_id: int, quant_config: Any) -> Any:
        return self.get((buffer_id, quant_config))

    def insert(self, buffer_id: int, quant_config: Any, quant_params: Any) -> Any:
        self[buffer_id, quant_config] = quant_params
        return quant_params


class Tables:
    """A graph as the schema's objects, which is what litert-quantizer's functions see."""

    _known: ClassVar[MutableMapping[Graph, "Tables"]] = weakref.WeakKeyDictionary()

    def __init__(self, graph: Graph, model: Any) -> None:
        self._model = model
        self.places = {op.id: (s.index, i) for s in graph.subgraphs for i, op in enumerate(s.ops)}
        self.places |= {op.id: (s.index, -1) for s in graph.subgraphs for op in (s.input_op, s.output_op)}
        self.cache = TensorQuantParamsCache()
        self._known[graph] = self

    @classmethod
    def of(cls, graph: Graph) -> "Tables":
        """Return the tables of a graph, which are unpacked once and kept while the graph lives."""
        if graph not in cls._known:
            named = replace(
                graph, tensors={i: replace(t, name=t.label) for i, t in graph.tensors.items()}, archive=None
            )
            cls(graph, unpack_tables(ModelSource(model_bytes(named))))
        return cls._known[graph]

    def infos(self, op: Op, config: OpQuantizationConfig) -> tuple[OpInfo, GraphInfo]:
        """Return the two arguments with which a registered function is called for this op."""
        number, index = self.places[op.id]
        subgraph = self._model.subgraphs[number]
        name = TFLOperationName(operation_name(op.kind))
        if op.kind == INPUT:
            table = IOOperator([], list(subgraph.inputs), name)
        elif op.kind == OUTPUT:
            table = IOOperator(list(subgraph.outputs), [], name)
        else:
            table = subgraph.operators[index]
        return OpInfo(table, name, index, config), GraphInfo(subgraph.tensors, self._model.buffers)


def buffer_to_tensors(flatbuffer_model: Any) -> dict[int, list[Any]]:
    """Return the tensors that ops use, by buffer index."""
    users: dict[int, dict[int, Any]] = {}
    for subgraph in flatbuffer_model.subgraphs:
        for op in subgraph.operators or ():
            for tensor in parse_op_tensors(op, subgraph.tensors):
                users.setdefault(tensor.buffer, {})[id(tensor)] = tensor
    return {buffer: list(tensors.values()) for buffer, tensors in users.items()}


def parse_op_tensors(op: Any, subgraph_tensors: list[Any]) -> list[Any]:
    """Return an op's outputs, and then those of its inputs that are present."""
    sides = (() if side is None else side for side in (op.outputs, op.inputs))
    return [subgraph_tensors[index] for side in sides for index in side if index != ABSENT]
