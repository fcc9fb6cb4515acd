"""Refuse a model or statistics from which no sound Plan can be made."""

from ai_quant.errors import DataError, ModelError, PlanError
from ai_quant.litert.model.graph import ABSENT, Graph
from ai_quant.litert.ops.table import OPS
from ai_quant.numerics.mask_values import UNBOUNDED
from ai_quant.pipeline.calibration.statistics import Statistics


def refuse_unless_pristine(graph: Graph) -> None:
    """Raise unless the model has unique tensor names and nothing quantized, as strict mode asks."""
    seen: set[str] = set()
    for tensor in graph.tensors.values():
        if tensor.is_quantized:
            raise ModelError(
                f'{graph.source}: the tensor "{tensor.label}" is already quantized; '
                f"pass a float model, or turn strict mode off"
            )
        if tensor.name in seen:
            raise ModelError(
                f'{graph.source}: the tensor name "{tensor.name}" is not unique; rename one, or turn strict mode off'
            )
        seen.add(tensor.name)


def refuse_unrelated_statistics(graph: Graph, statistics: Statistics) -> None:
    """Raise if the statistics are empty, or name none of the model's activations."""
    activations = [tensor.label for tensor in graph.tensors.values() if tensor.is_float and not tensor.is_constant]
    if activations and not statistics:
        raise PlanError(f"{graph.source}: the recipe needs calibration, but the statistics are empty; calibrate first")
    if activations and statistics.ranges.keys().isdisjoint(activations):
        raise DataError(f"{graph.source}: the statistics name none of its tensors; calibrate this model")


def refuse_second_producers(graph: Graph) -> None:
    written: set[int] = set()
    for op in graph.ops():
        for tensor in op.outputs:
            if tensor in written and tensor != ABSENT:
                label = graph.tensors[tensor].label
                raise PlanError(
                    f'{graph.source}: the tensor "{label}" has more than one producer; export the model again'
                )
            written.add(tensor)


def refuse_unbounded_inputs(graph: Graph, statistics: Statistics) -> None:
    """Raise if the data of an input that a layer reads holds minus infinity, or a stand-in for it."""
    for signature in graph.entry_points:
        for name, tensor in signature.inputs.items():
            is_read_by_layer = any(op.kind in OPS and OPS[op.kind].weight for op in graph.consumers(tensor))
            if is_read_by_layer and statistics.ranges.get(graph.tensors[tensor].label, (0,))[0] <= -UNBOUNDED:
                raise DataError(f'the data of the input "{name}" holds minus infinity; remove or repair that sample')
