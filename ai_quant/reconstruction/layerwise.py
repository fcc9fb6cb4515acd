"""Take all samples through the model one stage at a time, and fit each layer as they reach it."""

import tempfile
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from ai_quant.algorithms import layerwise, mse
from ai_quant.algorithms.base import Encoding, Hessian, WeightRequest
from ai_quant.base.progress import track
from ai_quant.calibration.layer_inputs import WEIGHT_SHARE, hessian_of, layer_input
from ai_quant.data.tokens import synthetic_text
from ai_quant.errors import listing
from ai_quant.model.calls import Sample, StatePairs
from ai_quant.model.graph import Graph
from ai_quant.ops.roles import Slot
from ai_quant.params.apply_transforms import apply_transforms
from ai_quant.params.plan import Plan
from ai_quant.runtime.activation_cache import ActivationCache
from ai_quant.runtime.segments import cut_into_segments


@dataclass(eq=False)
class _Matrix:
    """Weights that wait for their inputs, with all the ops that read them."""

    request: WeightRequest
    slots: list[Slot] = field(default_factory=list)
    inputs: set[int] = field(default_factory=set)


def reconstruct_layer_by_layer(plan: Plan, samples: Iterable[Sample] | None, state: StatePairs, memory: int) -> Plan:
    """The plan with its stand-in encodings replaced."""
    if not (matrices := _pending(plan)):
        return plan
    graph, fitted, warnings = plan.graph, dict[_Matrix, Encoding](), list[str]()
    if layers := [matrix for matrix in matrices if matrix.inputs]:
        damping = layerwise.SYNTHETIC_DAMPING if samples is None else layerwise.DAMPING
        if samples is None:
            samples, warnings = synthetic_text(graph, state)
        with tempfile.TemporaryDirectory(prefix="ai_quant_", ignore_cleanup_errors=True) as folder:
            for group, moments in _as_reached(
                graph, layers, ActivationCache(graph, samples, Path(folder)), state, memory
            ):
                encodings = layerwise.encode_together([matrix.request for matrix in group], moments, damping)
                fitted.update(zip(group, encodings, strict=True))
    if unreached := [plan.ops[matrix.slots[0].op].op for matrix in layers if matrix not in fitted]:
        names = listing(map(graph.describe, unreached), 2)
        warnings.append(f"{names}: no sample shows their input, so they are rounded without error feedback")
    ops = dict(plan.ops)
    for matrix in matrices:
        encoding = fitted.get(matrix) or mse.encode(matrix.request)
        for slot in matrix.slots:
            ops[slot.op] = replace(ops[slot.op], encodings={**ops[slot.op].encodings, slot: encoding})
    return apply_transforms(replace(plan, ops=ops, warnings=(*plan.warnings, *warnings)))


def _pending(plan: Plan) -> list[_Matrix]:
    matrices: dict[WeightRequest, _Matrix] = {}
    for op in plan.ops.values():
        for slot, encoding in op.encodings.items():
            if encoding.pending:
                matrix = matrices.setdefault(encoding.pending, _Matrix(encoding.pending))
                matrix.slots.append(slot)
                matrix.inputs.update(tensor for tensor, _ in filter(None, [layer_input(plan.graph, op.op)]))
    return list(matrices.values())


def _as_reached(
    graph: Graph, matrices: Iterable[_Matrix], cache: ActivationCache, state: StatePairs, memory: int
) -> Iterator[tuple[list[_Matrix], Hessian]]:
    """Each group of matrices with the same inputs, while those are on the tape."""
    keys = set(cache.keys)
    reached = {i for entry in graph.entries if entry.key in keys for i in graph.subgraphs[entry.subgraph].tensors}
    waiting: dict[tuple[frozenset[int], int, Hashable], list[_Matrix]] = {}
    for matrix in matrices:
        if inputs := frozenset(matrix.inputs & reached):
            request = matrix.request
            waiting.setdefault((inputs, request.weights.shape[1], request.params.get("damping")), []).append(matrix)

    def needed() -> set[int]:
        return {i for inputs, _, _ in waiting for i in inputs}

    spent: set[int] = set()
    for stage in track(
        [None, *cut_into_segments(graph, keys, state, needed(), memory // WEIGHT_SHARE)], "fitting", "stage"
    ):
        if stage:
            cache.run(stage)
            spent |= stage.spent
        for key in [key for key in waiting if all(i in cache for i in key[0])]:
            group = waiting.pop(key)
            if moments := hessian_of(cache, sorted(key[0]), key[1]):
                yield group, moments
        cache.drop(done := spent - needed())
        spent -= done
