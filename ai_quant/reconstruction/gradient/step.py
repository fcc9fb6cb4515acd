"""Drive the training process: choose the samples and the blocks, and report progress."""

import importlib.util
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from ai_quant.base.progress import track
from ai_quant.errors import RecipeError
from ai_quant.model.calls import Sample
from ai_quant.model.graph import Graph
from ai_quant.params.plan import Plan
from ai_quant.reconstruction.allowance import Allowance
from ai_quant.reconstruction.gradient.program import Program
from ai_quant.reconstruction.gradient.translation import Translation
from ai_quant.runtime.isolation import run_isolated
from ai_quant.runtime.submodels import Submodel
from ai_quant.runtime.worker import spawned_worker

_TRAINER = "ai_quant.reconstruction.gradient.trainer", "Trainer"
# A block ends at the first narrow place after the fewest layers. BRECQ finds a residual block the best unit.
_FEWEST_LAYERS = 2
_MOST_LAYERS = 8
_COPIES = 4  # of a block's activations: before it and after it, in both models
_FEWEST_SAMPLES = 2  # one to train on, and one to validate


def is_available() -> bool:
    return importlib.util.find_spec("torch") is not None


def learn_by_gradient(
    exact: Graph, plan: Plan, samples: Iterator[Sample], steps: int, memory: int, allowance: Allowance
) -> Plan:
    """Return the plan after `steps` steps on each block, and as many end to end. `exact` is its unfitted graph."""
    if not is_available():
        raise RecipeError('the recovery step "gradient" needs PyTorch; install ai_quant with the extra [gradient]')
    translation = Translation(exact, plan)
    program = translation.program
    warnings = list(plan.warnings)
    if op := translation.first_left_out:
        warnings.append(f"the gradient step ends before {plan.graph.describe(op)}, which it cannot differentiate")
    if not (program.outputs and translation.sources and any(node.weights for node in program.nodes)):
        return replace(plan, warnings=tuple(warnings))
    blocks = list(_blocks(program))
    count = max(memory // (_COPIES * max(_cached_bytes(exact, program, stop) for _, stop in blocks)), _FEWEST_SAMPLES)
    inputs = _inputs(exact, translation.sources, samples, count)
    if not inputs:
        warnings.append("the gradient step needs two samples of the shapes in the file, so it was left out")
        return replace(plan, warnings=tuple(warnings))
    rounds = [*(("train_block", start, stop, steps) for start, stop in blocks), ("train_whole", steps)]
    with spawned_worker(*_TRAINER, 0, program, inputs) as trainer:
        for method, *arguments in track(rounds, "learning", "block"):
            if not allowance.take():
                break
            trainer.call(str(method), *arguments)
        learned = trainer.call("learned")
    return replace(translation.applied(learned), warnings=tuple(warnings))


def _live_after(program: Program, stop: int) -> set[int]:
    """Return the results of the first `stop` nodes that a later node or the caller reads."""
    needed = {*program.outputs, *(i for node in program.nodes[stop:] for i in node.inputs)}
    return {node.output for node in program.nodes[:stop]} & needed


def _blocks(program: Program) -> Iterator[tuple[int, int]]:
    """Yield the start and the stop of each block of nodes."""
    last_reader = {i: place for place, node in enumerate(program.nodes) for i in node.inputs}
    start = 0
    layers = 0
    live: set[int] = set()
    for place, node in enumerate(program.nodes):
        layers += node.weights is not None
        live = {i for i in (*live, node.output) if last_reader.get(i, 0) > place}
        is_narrow = live == {node.output} and layers >= _FEWEST_LAYERS
        if is_narrow or layers >= _MOST_LAYERS or node is program.nodes[-1]:
            yield start, place + 1
            start = place + 1
            layers = 0


def _cached_bytes(graph: Graph, program: Program, stop: int) -> int:
    return max(4 * sum(graph.tensors[i].size for i in _live_after(program, stop)), 1)


def _inputs(graph: Graph, sources: Sequence[int], samples: Iterator[Sample], count: int) -> dict[int, np.ndarray]:
    """Return the float model's values of `sources` on up to `count` samples, or nothing if too few suit."""
    signature = graph.entry_points[0]

    def has_file_shapes(sample: Sample) -> bool:
        key, feed = sample
        shapes = {name: graph.tensors[tensor].shape for name, tensor in signature.inputs.items()}
        return key == signature.key and shapes == {name: values.shape for name, values in feed.items()}

    def compute(stream: Iterator[Sample]) -> list[dict[int, np.ndarray]]:
        needed = set(graph.upstream(sources))
        ops = [op for op in graph.subgraphs[signature.subgraph].ops if op in needed]
        part = Submodel(graph, ops, {i: i for i in sources if not graph.producers[i].is_boundary}) if ops else None
        given = [{signature.inputs[name]: values for name, values in feed.items()} for _, feed in stream]
        return [values | (part.run(values.get) if part else {}) for values in given]

    values = run_isolated(graph, compute, islice(filter(has_file_shapes, samples), count))
    return {i: np.stack([own[i] for own in values]) for i in sources} if len(values) >= _FEWEST_SAMPLES else {}
