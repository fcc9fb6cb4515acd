"""Adapt litert-quantizer's algorithm functions: a user's own to a plugin, and our planner to such a function."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ai_quant.algorithms.registry import Plugin, PluginResult
from ai_quant.litert.model.graph import ABSENT, INPUT, OUTPUT, Graph, Op
from ai_quant.litert.model.schema import decode, op_code, schema
from ai_quant.litert.model.unpacking import graph_from_tables
from ai_quant.pipeline.calibration.qsv_updates import min_max_update
from ai_quant.pipeline.calibration.statistics import Statistics
from ai_quant.pipeline.params.generator import ParamsGenerator
from ai_quant.pipeline.params.schema_tables import Tables
from ai_quant.pipeline.params.tensor_params import plugin_result, tensor_params
from ai_quant.qtyping import GraphInfo, OpInfo, TensorTransformationParams
from ai_quant.recipes.config import OpQuantizationConfig
from ai_quant.recipes.rules import Rule, RuleMatch
from ai_quant.recipes.support import op_kind

Function = Callable[..., Any]


def as_plugin(materialize: Function, calibrate: Function | None, update: Function | None) -> Plugin:
    """Wrap the functions that a user registered for one algorithm and op."""

    def plan(graph: Graph, op: Op, config: OpQuantizationConfig, statistics: Statistics) -> PluginResult:
        tables = Tables.of(graph)
        op_info, graph_info = tables.infos(op, config)
        labels = (graph.tensors[i].label for i in op.operands)
        # A copy, since litert-quantizer's own functions write to it.
        qsvs = {label: statistics[label] for label in labels if label in statistics}
        arguments = {"op_info": op_info, "graph_info": graph_info, "tensor_name_to_qsv": qsvs}
        return plugin_result(graph, op, _call(materialize, arguments, {"tensor_quant_params_cache": tables.cache}))

    def observe(graph: Graph, op: Op, values: Mapping[str, np.ndarray], results: dict[str, Any]) -> None:
        assert calibrate
        op_info, graph_info = Tables.of(graph).infos(op, OpQuantizationConfig())
        for name, qsv in (calibrate(op_info.op, graph_info, values) or {}).items():
            results[name] = (update or min_max_update)(results[name], qsv) if name in results else qsv

    return Plugin(plan, None if calibrate in (None, min_max_calibrate) else observe)


def _call(function: Function, arguments: Mapping[str, Any], optional: Mapping[str, Any]) -> Any:
    """Call by keyword if the function has litert-quantizer's parameter names, and else by position."""
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    extras = {name: value for name, value in optional.items() if takes_any or name in parameters}
    named = [p for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty]
    if (takes_any or arguments.keys() <= parameters.keys()) and all(p.name in {**arguments, **extras} for p in named):
        return function(**arguments, **extras)
    return function(*arguments.values(), **extras)


def builtin_materialize(algorithm: str) -> Function:
    """Return a materialize function that applies the planner to one op on its own."""

    def materialize(
        op_info: OpInfo,
        graph_info: GraphInfo,
        tensor_name_to_qsv: Mapping[str, Any] | None = None,
        tensor_quant_params_cache: Any = None,
    ) -> list[TensorTransformationParams]:
        graph, op = _alone(op_info, graph_info)
        rules = {other.id: RuleMatch() for other in graph.ops(virtual=True)}
        rules[op.id] = RuleMatch(
            Rule(".*", algorithm_key=algorithm, op_config=op_info.op_quant_config), is_builtin=True
        )
        labels = (tensor.label for tensor in graph.tensors.values())
        qsvs = tensor_name_to_qsv or {}
        statistics = Statistics.load({label: qsvs[label] for label in labels if label in qsvs})
        plan = ParamsGenerator(graph, strict=False).plan(rules, statistics)
        return tensor_params(graph, plan.ops[op.id], op_info.subgraph_op_index, {})

    return materialize


def _alone(op_info: OpInfo, graph_info: GraphInfo) -> tuple[Graph, Op]:
    """Build a graph of one op and its tensors, and return it with that op."""
    kind = op_kind(str(op_info.op_name))
    source = op_info.op
    used = sorted({int(i) for i in (*source.inputs, *source.outputs)} - {ABSENT})
    inputs, outputs = (
        [ABSENT if i == ABSENT else used.index(i) for i in side] for side in (source.inputs, source.outputs)
    )
    tensors = [copy.copy(graph_info.subgraph_tensors[i]) for i in used]
    buffers = [graph_info.buffers[tensor.buffer] for tensor in tensors]
    for index, tensor in enumerate(tensors):
        tensor.buffer = index
    if kind in (INPUT, OUTPUT):
        subgraph = schema.SubGraphT(tensors, inputs=outputs, outputs=inputs)
        op_codes = []
    else:
        table = schema.OperatorT(0, inputs, outputs)
        if not Op(0, kind, (), (), source.builtinOptions).called_subgraphs:
            table.builtinOptions = source.builtinOptions
        subgraph = schema.SubGraphT(tensors, operators=[table])
        op_codes = [schema.OperatorCodeT(builtinCode=op_code(kind))]
    graph = graph_from_tables(schema.ModelT(3, op_codes, [subgraph], buffers=buffers))
    return graph, next(op for op in graph.ops(virtual=True) if op.kind == kind)


def init_qsvs(*arguments: Any, **keywords: Any) -> dict[str, Any]:
    """Return the statistics that an op starts with: none, as its constants are measured when they are quantized."""
    return {}


def min_max_calibrate(
    tfl_op: Any,
    graph_info: GraphInfo,
    tensor_content_map: Mapping[str, np.ndarray],
    inputs_to_ignore: Sequence[int] | None = None,
    outputs_to_ignore: Sequence[int] | None = None,
) -> dict[str, Any]:
    """Return the extremes of one op's activations in one sample, but for the operands at the ignored positions."""
    sides = (tfl_op.inputs, inputs_to_ignore or ()), (tfl_op.outputs, outputs_to_ignore or ())
    indices = (i for side, ignored in sides for position, i in enumerate(side) if position not in ignored)
    tensors = (graph_info.subgraph_tensors[i] for i in indices if i != ABSENT)
    names = (decode(tensor.name) for tensor in tensors if graph_info.buffers[tensor.buffer].data is None)
    arrays = {name: tensor_content_map[name] for name in names if name in tensor_content_map}
    return {n: {"min": a.min(keepdims=True), "max": a.max(keepdims=True)} for n, a in arrays.items() if a.size}
