"""Give one encoding to a layer's weights that are also a table, or a static BATCH_MATMUL's weights."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from ai_quant.algorithms.base import WeightFormat
from ai_quant.algorithms.min_max import min_max_qparams
from ai_quant.algorithms.registry import AlgorithmName
from ai_quant.litert.model.constants import WORTH_SHARING, Constant
from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.ops.roles import Slot
from ai_quant.litert.ops.stored_weights import TABLE_READERS
from ai_quant.numerics import dtypes
from ai_quant.pipeline.params.plan import OpPlan
from ai_quant.pipeline.params.requests import Request
from ai_quant.recipes.config import Mode, OpQuantizationConfig
from ai_quant.recipes.precisions import DYNAMIC_8

_ONE_SCALE = WeightFormat("int8")
_MAX_COARSENING = 2.0  # of the rows' scales, in the root mean square: one bit


def tie_tables(graph: Graph, plans: Mapping[int, OpPlan]) -> dict[int, OpPlan]:
    """Return the plans with one format for each such table, where that costs little."""
    tied = dict(plans)
    for reader, layer, weights, table in _ties(graph, plans.values()):
        wanted = layer.formats[weights]
        if reader.mode is not Mode.STATIC:
            for slot, form in reader.formats.items():
                if replace(form, axis=wanted.axis) == wanted and None not in (form.axis, wanted.axis):
                    tied[reader.op.id] = replace(reader, formats={slot: wanted})
        elif (reader.formats or reader.kernel == "int8") and replace(wanted, axis=None) == _ONE_SCALE != wanted:
            scales = min_max_qparams(table, wanted)[0].astype(np.float64)
            if scales.max() <= _MAX_COARSENING * np.sqrt(np.mean(scales**2)):
                why = f"its weights have one scale, so that {graph.describe(reader.op)} can read the same copy"
                tied[layer.op.id] = replace(layer, formats={weights: _ONE_SCALE}).because(why)
    return tied


def rejoin_tables(
    graph: Graph, plans: Mapping[int, OpPlan], requests: Mapping[int, Request], plan_of: Callable[[Op, Request], OpPlan]
) -> dict[int, OpPlan]:
    """Return new plans for each lookup and layer that asked for one form of a table, and got two from their target.

    They take a wider form that both can read, if that is smaller than the two copies.
    """
    tables: dict[Hashable, list[Op]] = {}
    for op in graph.ops("EMBEDDING_LOOKUP", "FULLY_CONNECTED"):
        request, table = requests[op.id], graph.constant(op.input(1))
        is_plain = request.match.mode not in (Mode.FLOAT, Mode.STATIC) and plans[op.id].plugin_result is None
        if request.target and is_plain and table and table.size >= WORTH_SHARING:
            tables.setdefault((table.key, table.shape, request.config.weights.storage), []).append(op)
    rejoined: dict[int, OpPlan] = {}
    for ops in tables.values():
        copies = _copies(plans[op.id] for op in ops)
        asked = requests[ops[0].id].config
        if len(copies) < 2 or any(requests[op.id].config.weights != asked.weights for op in ops):
            continue
        wider = OpQuantizationConfig() if asked.mode is Mode.FLOAT16 else DYNAMIC_8.config
        why = "not all readers of its table take that form on the target, and a wider one is smaller than two copies"
        others = {op.id: plan_of(op, requests[op.id].with_config(wider, why, warn=True)) for op in ops}
        single = _copies(others.values())
        if len(single) == 1 and sum(single.values()) <= sum(copies.values()):
            rejoined |= others
    return rejoined


def _copies(plans: Iterable[OpPlan]) -> dict[Hashable, int]:
    """Return the forms in which these ops store their one table, each with its bits for a value."""
    forms = (next(iter(plan.formats.values()), WeightFormat("float32")) for plan in plans)
    return {form.layout: dtypes.bits(form.dtype) for form in forms}


def tied_table_scales(graph: Graph, plans: Iterable[OpPlan]) -> dict[Hashable, float]:
    """Return, by buffer, the scale of each table that a static op gathers from and a layer stores with one scale."""
    return {
        table.key: float(min_max_qparams(table, _ONE_SCALE)[0][0])
        for reader, layer, weights, table in _ties(graph, plans)
        if reader.mode is Mode.STATIC and not reader.formats and layer.formats[weights] == _ONE_SCALE
    }


def _ties(graph: Graph, plans: Iterable[OpPlan]) -> Iterator[tuple[OpPlan, OpPlan, Slot, Constant]]:
    """Yield each reader of a table with each layer on the same buffer, the slot of its weights, and the table."""
    plain = [plan for plan in plans if plan.mode is not Mode.FLOAT and not (plan.quant_specs or plan.plugin_result)]
    readers: dict[Hashable, list[OpPlan]] = {}
    for plan in plain:
        table = None
        if plan.op.kind in TABLE_READERS:
            table = graph.constant(plan.op.inputs[0])
        elif plan.op.kind == "BATCH_MATMUL" and plan.mode is Mode.STATIC:  # whose kernel takes only one scale
            table = graph.constant(plan.op.inputs[1])
        if table and table.size >= WORTH_SHARING:
            readers.setdefault((table.key, table.shape), []).append(plan)
    for layer in plain if readers else ():
        is_min_max = layer.rule and layer.rule.algorithm_key == AlgorithmName.MIN_MAX_UNIFORM_QUANT
        if layer.spec and layer.spec.is_layer and is_min_max:
            for slot in layer.formats:
                weights = graph.constant(layer.op.inputs[slot.position])
                assert weights
                yield from ((reader, layer, slot, weights) for reader in readers.get((weights.key, weights.shape), ()))
