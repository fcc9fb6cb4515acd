"""The solver of the algorithm `layerwise_feedback`: GPTQ, with each Hessian taken as the samples reach its layer."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from ai_quant.algorithms import layerwise, mse
from ai_quant.algorithms.base import Encoding, WeightRequest
from ai_quant.calibration.layer_inputs import hessian_of, layer_input
from ai_quant.data.tokens import synthetic_text
from ai_quant.errors import listing
from ai_quant.model.calls import Sample, StatePairs
from ai_quant.ops.roles import Slot
from ai_quant.params.apply_transforms import apply_transforms
from ai_quant.params.plan import Plan
from ai_quant.reconstruction.driver import solve_by_segment
from ai_quant.runtime.by_segment import CachedInputs


@dataclass(eq=False)
class _Matrix:
    """Weights that wait for their inputs, with all the operands that read them."""

    request: WeightRequest
    slots: list[Slot] = field(default_factory=list)
    inputs: set[int] = field(default_factory=set)  # none for a table that is only looked up


def reconstruct_layer_by_layer(plan: Plan, samples: Iterable[Sample] | None, state: StatePairs, memory: int) -> Plan:
    """Return the plan with its pending encodings replaced. Without samples, it runs on synthetic text."""
    matrices = _pending_matrices(plan)
    if not matrices:
        return plan
    layers = [matrix for matrix in matrices if matrix.inputs]
    solver = LayerwiseSolver(layers, layerwise.SYNTHETIC_DAMPING if samples is None else layerwise.DAMPING)
    solved: dict[_Matrix, Encoding] = {}
    warnings: list[str] = []
    if layers:
        if samples is None:
            samples, warnings = synthetic_text(plan.graph, state)
        solved = solve_by_segment(solver, plan, samples, state, memory, "fitting")
    unreached = [plan.ops[matrix.slots[0].op].op for matrix in layers if matrix not in solved]
    if unreached:
        names = listing(map(plan.graph.describe, unreached), 2)
        warnings.append(f"{names}: no sample shows their input, so they are rounded without error feedback")
    encodings = {matrix: solved.get(matrix) or mse.encode(matrix.request) for matrix in matrices}
    return solver.apply(replace(plan, warnings=(*plan.warnings, *warnings)), encodings)


class LayerwiseSolver:
    """Encodes weight matrices from the Hessians of their inputs in the float model."""

    reads_quantized_inputs = False

    def __init__(self, matrices: list[_Matrix], damping: float) -> None:
        self._matrices = matrices
        self._damping = damping

    def inputs(self) -> dict[_Matrix, set[int]]:
        return {matrix: matrix.inputs for matrix in self._matrices}

    def solve(self, inputs: CachedInputs[_Matrix]) -> dict[_Matrix, Encoding]:
        # Matrices with the same inputs, such as attention's projections, share one Hessian and one column scaling.
        groups: dict[tuple[tuple[int, ...], int, Hashable], list[_Matrix]] = {}
        for matrix, sources in inputs.ready.items():
            key = tuple(sources), matrix.request.weights.shape[1], matrix.request.params.get("damping")
            groups.setdefault(key, []).append(matrix)
        solved: dict[_Matrix, Encoding] = {}
        for (tensors, width, _), group in groups.items():
            if hessian := hessian_of(inputs.floats, tensors, width):
                encodings = layerwise.encode_together([matrix.request for matrix in group], hessian, self._damping)
                solved.update(zip(group, encodings, strict=True))
        return solved

    def apply(self, plan: Plan, solutions: Mapping[_Matrix, Encoding]) -> Plan:
        ops = dict(plan.ops)
        for matrix, encoding in solutions.items():
            for slot in matrix.slots:
                ops[slot.op] = replace(ops[slot.op], encodings={**ops[slot.op].encodings, slot: encoding})
        return apply_transforms(replace(plan, ops=ops))


def _pending_matrices(plan: Plan) -> list[_Matrix]:
    matrices: dict[WeightRequest, _Matrix] = {}
    for op_plan in plan.ops.values():
        for slot, encoding in op_plan.encodings.items():
            if encoding.pending is None:
                continue
            matrix = matrices.setdefault(encoding.pending, _Matrix(encoding.pending))
            matrix.slots.append(slot)
            if source := layer_input(plan.graph, op_plan.op):
                matrix.inputs.add(source.tensor)
    return list(matrices.values())
