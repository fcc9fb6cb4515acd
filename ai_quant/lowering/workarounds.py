"""The last step of lowering: work around what the target does not take, and write forms that are right everywhere."""

from dataclasses import replace

from ai_quant.model.graph import Graph, Op
from ai_quant.passes.dead_ops import drop_dead_ops
from ai_quant.recipes.settings import Settings
from ai_quant.targets.files import builtin_device
from ai_quant.targets.kernel import Kernel
from ai_quant.targets.legalizer import Legalizer
from ai_quant.targets.placement import Kernels
from ai_quant.targets.target import Target

# Of the bytes of the constants. It admits MLPerf Tiny's ResNet-8, whose file grows by 1.1%.
_FREE_SHARE = 0.02
_ADDED_OP_BYTES = 400  # an op, its result, and the tables of two constants


def work_around(graph: Graph, target: Target) -> Graph:
    """Return the graph with a workaround in the place of each op for which one does better on the target."""
    if target.is_open or not target.workarounds:
        return graph
    # Workarounds keep ops off the CPU, so only a second round can tell where partitions start.
    for knows_partitions in (False, True):
        kernels = Kernels(graph)
        refusals = kernels.refusals(target.refusals)
        starts = set(kernels.partition_starts(refusals)) if knows_partitions else set()
        readers = (graph.consumers(op.outputs[0]) for op in refusals if op.kind == "DEQUANTIZE")
        suspects = {*refusals, *(op for ops in readers for op in ops)}
        if not suspects:
            break
        legalizer = Legalizer(graph, target)
        for op in graph.ops():
            if op in suspects:
                best = legalizer.best(op, target.workarounds, op in starts)
                if best.workarounds:
                    legalizer.edit.replace_op(op, best.ops)
        graph = _finished(legalizer)
    return graph


def with_free_workarounds(graph: Graph, settings: Settings) -> Graph:
    """Take the stride out of quantized 1x1 convolutions, which the GPU delegate ignores, if that costs next to nothing.

    The values stay the same, and XNNPACK takes the added op.
    """
    if settings.cost is None or settings.rewrites == "off":
        return graph
    strided = [op for op in graph.ops("CONV_2D") if _is_strided_pointwise(graph, op)]
    if not strided:
        return graph
    added = sum(_ADDED_OP_BYTES + 8 * graph.tensors[op.inputs[1]].shape[-1] for op in strided)
    if added > _FREE_SHARE * sum(tensor.data.nbytes for tensor in graph.tensors.values() if tensor.data):
        return graph
    target = replace(settings.target, devices=(*settings.target.devices, builtin_device("gpu")))
    legalizer = Legalizer(graph, target)
    for op in strided:
        best = legalizer.best(op, ["subsample_first"])
        if best.workarounds and all(settings.target.accepts(Kernel.of(legalizer, new)) for new in best.ops):
            legalizer.edit.replace_op(op, best.ops)
    return _finished(legalizer)


def _is_strided_pointwise(graph: Graph, op: Op) -> bool:
    weights = graph.tensors[op.inputs[1]]
    return weights.is_quantized and weights.shape[1:3] == (1, 1) and max(op.option("strideH"), op.option("strideW")) > 1


def _finished(legalizer: Legalizer) -> Graph:
    graph = legalizer.edit.finish_if_changed()
    return graph if graph is legalizer.edit.graph else replace(drop_dead_ops(graph), notes=legalizer.edit.graph.notes)
