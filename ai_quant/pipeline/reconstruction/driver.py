"""Run a solver over a model, segment by segment. The driver owns the segments, the caches and the memory budget."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Protocol, TypeVar

from ai_quant.litert.model.calls import Sample, StatePairs
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.runtime.by_segment import CachedInputs, Reader, run_by_segment
from ai_quant.pipeline.lowering.fused import lower_fused
from ai_quant.pipeline.params.plan import OpPlan, Plan

Solution = TypeVar("Solution")


class Solver(Protocol[Reader, Solution]):
    """Chooses the quantized weights, scales or biases of some layers, from the activations that reach them."""

    # Whether it also reads the activations of the quantized model, in which earlier layers are solved already.
    reads_quantized_inputs: bool

    def inputs(self) -> Mapping[Reader, Collection[int]]:
        """Return the layers to solve, each with the tensors that it needs."""

    def solve(self, inputs: CachedInputs[Reader]) -> Mapping[Reader, Solution]:
        """Solve the layers that are ready. A layer that the samples say nothing about may be left out."""

    def apply(self, plan: Plan, solutions: Mapping[Reader, Solution]) -> Plan:
        """Return `plan` with these solutions in it."""


def solve_by_segment(
    solver: Solver[Reader, Solution],
    plan: Plan,
    samples: Iterable[Sample],
    state: StatePairs,
    memory: int,
    title: str | None = None,
    may_go_on: Callable[[], bool] = lambda: True,
) -> dict[Reader, Solution]:
    """Return the solution of each layer that the samples reach. `title` names the progress bar.

    `may_go_on` is asked before each round of layers, and ends the work by saying no.
    """
    solutions: dict[Reader, Solution] = {}

    def quantized_form(segment: Graph) -> Graph:
        return lower_fused(solver.apply(_segment_plan(plan, segment), solutions))

    quantize = quantized_form if solver.reads_quantized_inputs else None
    for inputs in run_by_segment(plan.graph, samples, state, solver.inputs(), memory, title, quantize):
        if not may_go_on():
            break
        solutions.update(solver.solve(inputs))
    return solutions


def _segment_plan(plan: Plan, segment: Graph) -> Plan:
    """Return the part of `plan` that covers a segment, which takes and gives floats."""
    ops = {op.id: plan.ops.get(op.id) or OpPlan(op) for op in segment.ops(virtual=True)}
    for signature in segment.signatures:
        subgraph = segment.subgraphs[signature.subgraph]
        for op in (subgraph.input_op, subgraph.output_op):
            ops[op.id] = OpPlan(op)
    return Plan(segment, ops)
