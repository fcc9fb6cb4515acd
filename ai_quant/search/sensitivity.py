"""How much noise reaches the outputs when one unit of a float model is quantized, and no other.

Each unit is a model of its own, so a probe runs only its quantized form and the units that depend on it.
"""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ai_quant.evaluation.metrics import Output, power
from ai_quant.model.calls import Sample
from ai_quant.model.edit import Edit
from ai_quant.model.graph import Graph, Op
from ai_quant.model.qparams import Decoded
from ai_quant.ops.roles import Slot
from ai_quant.params.plan import Plan
from ai_quant.runtime.ports import signature_specs
from ai_quant.runtime.submodels import Submodel, can_run_apart
from ai_quant.search.op_groups import OpGroup, results_of

Values = dict[int, np.ndarray]  # by tensor
_MOST_NOISE = 10.0  # times the signal; it stands for NaN too


@dataclass(frozen=True, eq=False)
class Probe:
    unit: int
    # A graph in which the float weights of the unit's ops are quantized, or None to round its activations.
    lowered: Graph | None


def measure(
    plan: Plan, units: Sequence[OpGroup], probes: Sequence[Probe], outputs: Sequence[Output], samples: Sequence[Sample]
) -> np.ndarray:
    """By probe and output, the noise over the signal. NaN for a probe that no sample reaches."""
    graph = plan.graph
    noises = np.full((len(probes), len(outputs)), np.nan)
    for entry, ports in zip(graph.entries, signature_specs(graph), strict=True):
        own = [feed for key, feed in samples if key == entry.key]
        if not own or not can_run_apart(graph, graph.subgraphs[entry.subgraph].ops):
            continue
        chain = _Chain(graph, {i: unit for i, unit in enumerate(units) if unit.subgraph == entry.subgraph})
        fed = ({entry.inputs[n]: feed.get(n, port.zeros()) for n, port in ports.inputs.items()} for feed in own)
        exact = [values | chain.run(values, {}) for values in fed]
        watched = {at: entry.outputs[name] for at, (key, name) in enumerate(outputs) if key == entry.key}
        signals = {at: sum(_power(values.get(tensor)) for values in exact) for at, tensor in watched.items()}
        for number, probe in enumerate(probes):
            unit = units[probe.unit]
            if unit.subgraph == entry.subgraph:
                form = _quantized(graph, unit, probe.lowered) if probe.lowered else _rounded(plan, unit)
                found = np.zeros(len(outputs))
                for values in exact:
                    changed = chain.run(values, _run(form, values.get), probe.unit) if form else {}
                    for at, tensor in watched.items():
                        if tensor in changed and signals[at]:
                            found[at] += _error(values[tensor], changed[tensor]) / signals[at]
                noises[number] = np.fmin(np.nan_to_num(noises[number]) + found, _MOST_NOISE)
    return noises


class _Chain:
    def __init__(self, graph: Graph, units: Mapping[int, OpGroup]) -> None:
        self._links = [
            (index, {i for op in unit.ops for i in op.inputs}, Submodel(graph, unit.ops, {i: i for i in results}))
            for index, unit in units.items()
            if not unit.is_boundary and (results := list(results_of(graph, unit)))
        ]

    def run(self, values: Values, changed: Values, after: int | None = None) -> Values:
        """All tensors that differ from `values`, once the units after one have run, or all of them."""
        for index, sources, part in self._links:
            if after is None or (index > after and not sources.isdisjoint(changed)):
                changed.update(_run(part, ChainMap(changed, values).get))
        return changed


def _run(part: Submodel, values: Callable[[int], np.ndarray | None]) -> Values:
    if part.has_state:
        part.unload()  # every run starts from the same state
    return part.run(values)


def _quantized(graph: Graph, unit: OpGroup, lowered: Graph) -> Submodel | None:
    ops = [lowered.producers[op.outputs[0]] for op in unit.ops if op.outputs]
    unpacking = {lowered.producers[i]: None for op in ops for i in op.inputs if _is_unpacked(lowered, i)}
    results = {i: i for i in results_of(graph, unit)}
    return Submodel(lowered, [*(op for op in unpacking if op not in ops), *ops], results) if results else None


def _is_unpacked(graph: Graph, tensor: int) -> bool:
    op = graph.producers.get(tensor)
    return op is not None and op.kind == "DEQUANTIZE" and graph.tensors[op.inputs[0]].is_constant


def _rounded(plan: Plan, unit: OpGroup) -> Submodel | None:
    """The float ops, with their results and the constants that count as activations on the grids of the plan."""
    graph, edit = plan.graph, Edit(plan.graph)
    ops: list[Op] = []
    twins: dict[int, int] = {}
    for op in unit.ops:
        own, inputs = plan.ops[op.id], [twins.get(i, i) for i in op.inputs]
        for slot, stored in own.encodings.items():
            if stored.data and stored.qparams and stored.dtype == "int8" and slot not in own.formats:
                inputs[slot.position] = edit.add_constant("rounded", Decoded(stored.data, stored.qparams))
        if not op.is_boundary:
            ops.append(replace(op, inputs=tuple(inputs)))
        for position, tensor in enumerate(op.outputs):
            slots = [Slot(op.id, True, position)]
            slots += [Slot(reader.id, False, reader.inputs.index(tensor)) for reader in graph.consumers(tensor)]
            stored_forms = [found for slot in slots if (found := plan.ops[slot.op].encodings.get(slot))]
            if stored_forms and (exact := graph.tensors[tensor]).is_float:
                qparams = {"dtype": stored_forms[0].dtype, "qparams": stored_forms[0].qparams}
                codes, twins[tensor] = edit.copy_tensor(exact, "codes", **qparams), edit.copy_tensor(exact, "rounded")
                ops.append(edit.new_op("QUANTIZE", [tensor], [codes]))
                ops.append(edit.new_op("DEQUANTIZE", [codes], [twins[tensor]], version=2))
    results = {i: twins.get(i, i) for i in results_of(graph, unit) if i in twins or not unit.is_boundary}
    return Submodel(replace(graph, tensors=edit.tensors), ops, results) if twins and results else None


def _power(values: np.ndarray | None) -> float:
    return 0.0 if values is None else power(np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0))


def _error(exact: np.ndarray, actual: np.ndarray) -> float:
    if exact.shape != actual.shape:
        return np.inf
    is_finite = np.isfinite(exact)
    return power(actual[is_finite].astype(np.float64) - exact[is_finite])
