"""Give the second operand of a BATCH_MATMUL the zero point 0, which XNNPACK needs.

With any other, some releases compute the op wrongly, and the rest leave it to a slow kernel.
"""

from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.ops.table import OPS
from ai_quant.pipeline.calibration.statistics import Range, Statistics
from ai_quant.recipes.rules import RuleMatches

_LOWEST_OVER_HIGHEST = 128 / 127  # of the values of int8


def with_symmetric_products(graph: Graph, rules: RuleMatches, statistics: Statistics) -> Statistics:
    """Widen the range of each such operand that is computed, and of the tensors whose values it only moves on."""
    ranges: dict[str, Range] = {}
    for product in graph.ops("BATCH_MATMUL"):
        if rules[product.origin].activation_type != "int8" or graph.constant(product.inputs[1]):
            continue
        movers = graph.upstream(product.inputs[1:], through=_moved)
        tensors = [product.inputs[1], *(i for op in movers for i in _moved(op))]
        labels = [graph.tensors[i].label for i in tensors if graph.tensors[i].label in statistics.ranges]
        abs_max = max((abs(end) for label in labels for end in statistics.ranges[label]), default=0.0)
        ranges |= dict.fromkeys(labels, (-abs_max * _LOWEST_OVER_HIGHEST, abs_max))
    return statistics.with_ranges(ranges)


def _moved(op: Op) -> list[int]:
    """Return the op's one input that must have the scale of its result, if it has just one."""
    shared = OPS[op.kind].shared_inputs(op) if op.kind in OPS else []
    return shared if len(shared) == 1 else []
