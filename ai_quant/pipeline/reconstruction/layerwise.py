"""The solver of the algorithm `layerwise_feedback`: GPTQ, with each Hessian taken as the samples reach its layer."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from ai_quant.algorithms import gptq, layerwise, mse
from ai_quant.algorithms.base import Encoding, WeightRequest
from ai_quant.algorithms.transforms import transformed
from ai_quant.base.text import counted
from ai_quant.errors import listing
from ai_quant.litert.model.calls import Sample, StatePairs
from ai_quant.litert.model.constants import Cast
from ai_quant.litert.model.graph import Op
from ai_quant.litert.ops.composites import inline_composites
from ai_quant.litert.ops.roles import Slot
from ai_quant.litert.runtime.by_segment import CachedInputs
from ai_quant.pipeline.calibration.layer_inputs import hessian_of, layer_input
from ai_quant.pipeline.params.apply_transforms import apply_transforms
from ai_quant.pipeline.params.plan import Plan
from ai_quant.pipeline.reconstruction.calls import Driver
from ai_quant.pipeline.reconstruction.driver import solve_by_segment
from ai_quant.pipeline.reconstruction.round_budget import RoundBudget
from ai_quant.recipes.settings import Settings


@dataclass(eq=False)
class _PendingWeights:
    """Weights that wait for their inputs, with all the operands that read them."""

    request: WeightRequest
    slots: list[Slot] = field(default_factory=list)
    inputs: set[int] = field(default_factory=set)  # none for a table that is only looked up


def reconstruct_layer_by_layer(
    plan: Plan,
    samples: Iterable[Sample] | None,
    state: StatePairs,
    settings: Settings,
    driver: Driver | None,
    budget: RoundBudget,
) -> Plan:
    """Return the plan with its pending encodings replaced.

    Unless the driver fits the layers itself, the model runs by segment, on the samples or on random tokens.
    """
    matrices = _pending_matrices(plan)
    if not matrices:
        return plan
    layers = [matrix for matrix in matrices if matrix.inputs]
    # LiteRT runs no float weights on float16 inputs, so only a driver can fit those.
    runnable = [matrix for matrix in layers if all(plan.graph.tensors[i].is_float for i in matrix.inputs)]
    solver = LayerwiseSolver(runnable, layerwise.SYNTHETIC_DAMPING if samples is None else layerwise.DAMPING)
    solved: dict[_PendingWeights, Encoding] = {}
    warnings: list[str] = []
    by_key = {matrix.request.weights.key: matrix for matrix in layers}
    requests = {key: matrix.request for key, matrix in by_key.items()}
    fitted = driver.fit(plan.graph, requests, settings, budget) if driver and layers else None
    if fitted is not None:
        solved = {by_key[key]: encoding for key, encoding in fitted.items()}
    elif runnable:
        if samples is None:
            from ai_quant.data.sources.synthetic.source import calls_for_fitting

            samples, warnings = calls_for_fitting(plan.graph, state)
        inlined = _with_layers_inlined(plan, runnable)
        solved = solve_by_segment(solver, inlined, samples, state, settings.working_memory, "fitting", budget.take)
    unreached = [plan.ops[matrix.slots[0].op].op for matrix in layers if matrix not in solved]
    if unreached and not budget.is_cut_short:
        names = listing(map(plan.graph.describe, unreached), 2)
        warnings.append(f"{names}: no sample shows their input, so they are rounded without error feedback")
    if split := [matrix.request.weights.shape[1] for matrix, encoding in solved.items() if encoding.is_warned]:
        warnings.append(
            f"for lack of memory, the fit rounded {counted(len(split), 'layer')} {gptq.shortage(max(split))}"
        )
    encodings = {matrix: solved.get(matrix) or mse.encode(matrix.request) for matrix in matrices}
    return solver.apply(replace(plan, warnings=(*plan.warnings, *warnings)), encodings)


def with_stand_in_bases(plan: Plan) -> Plan:
    """Return a plan whose model has the size that the fit will give, at no cost. Its values mean nothing."""
    layers = [matrix for matrix in _pending_matrices(plan) if matrix.inputs]
    groups: dict[int, list[_PendingWeights]] = {}
    for matrix in layers:
        groups.setdefault(max(matrix.inputs), []).append(matrix)
    encodings = {}
    for group in groups.values():
        basis = layerwise.stand_in_basis([matrix.request for matrix in group])
        for matrix in group:
            slot = matrix.slots[0]
            own = layerwise.in_form(basis, matrix.request)
            encodings[matrix] = replace(plan.ops[slot.op].encodings[slot], transform=own)
            if matrix.request.format.lattice:
                wider = Cast(transformed(matrix.request.weights, own), "int4")
                encodings[matrix] = replace(encodings[matrix], data=wider)
    return LayerwiseSolver(layers, 0).apply(plan, encodings)


def _with_layers_inlined(plan: Plan, layers: list[_PendingWeights]) -> Plan:
    """Open the composites that hold layers, so that segments reach those. Each matrix gains the inputs found there."""
    graph = plan.graph
    matrices = {plan.ops[slot.op].op.origin: matrix for matrix in layers for slot in matrix.slots}

    def holds_layers(composite: Op) -> bool:
        called = graph.subgraphs_called([composite])
        return any(op.origin in matrices for index in called for op in graph.subgraphs[index].ops)

    inlined = inline_composites(graph, holds_layers)
    for op in inlined.ops():
        if op.origin in matrices and (source := layer_input(inlined, op)):
            matrices[op.origin].inputs.add(source.tensor)
    return replace(plan, graph=inlined)


class LayerwiseSolver:
    """Encodes weight matrices from the Hessians of their inputs in the float model."""

    reads_quantized_inputs = False

    def __init__(self, matrices: list[_PendingWeights], damping: float) -> None:
        self._matrices = matrices
        self._damping = damping

    def inputs(self) -> dict[_PendingWeights, set[int]]:
        return {matrix: matrix.inputs for matrix in self._matrices}

    def solve(self, inputs: CachedInputs[_PendingWeights]) -> dict[_PendingWeights, Encoding]:
        # Matrices with the same inputs, such as attention's projections, share one Hessian and one column scaling.
        groups: dict[tuple[tuple[int, ...], int, Hashable], list[_PendingWeights]] = {}
        for matrix, sources in inputs.ready.items():
            key = tuple(sources), matrix.request.weights.shape[1], matrix.request.params.get("damping")
            groups.setdefault(key, []).append(matrix)
        solved: dict[_PendingWeights, Encoding] = {}
        for (tensors, width, _), group in groups.items():
            if hessian := hessian_of(inputs.floats, tensors, width):
                encodings = layerwise.encode_together([matrix.request for matrix in group], hessian, self._damping)
                solved.update(zip(group, encodings, strict=True))
        return solved

    def apply(self, plan: Plan, solutions: Mapping[_PendingWeights, Encoding]) -> Plan:
        ops = dict(plan.ops)
        for matrix, encoding in solutions.items():
            for slot in matrix.slots:
                ops[slot.op] = replace(ops[slot.op], encodings={**ops[slot.op].encodings, slot: encoding})
        return apply_transforms(replace(plan, ops=ops))


def _pending_matrices(plan: Plan) -> list[_PendingWeights]:
    matrices: dict[WeightRequest, _PendingWeights] = {}
    for op_plan in plan.ops.values():
        for slot, encoding in op_plan.encodings.items():
            if encoding.pending is None:
                continue
            matrix = matrices.setdefault(encoding.pending, _PendingWeights(encoding.pending))
            matrix.slots.append(slot)
            if source := layer_input(plan.graph, op_plan.op, ("float32", "float16")):
                matrix.inputs.add(source.tensor)
    return list(matrices.values())
