"""Cut a model into segments, so that all samples can pass one layer before any passes the next.

A segment starts with the layers whose inputs the earlier segments made. It spans all signatures, and ops that share
state are never parted. So a KV cache sees the calls in their true order, and stays within its segment.
"""

import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ai_quant.litert.model.calls import StatePairs
from ai_quant.litert.model.extract import Part, extract_parts
from ai_quant.litert.model.graph import ABSENT, Graph, Op, Signature
from ai_quant.numerics import dtypes

# A larger model is never loaded with XNNPACK as a whole, which would hold a second copy of all its weights.
LARGE_MODEL_BYTES = 256 << 20
_HANDLES = ("VAR_HANDLE", "HASHTABLE")

SharedState = tuple[str, Hashable]  # its kind and its name
Node = Op | SharedState
Dependencies = Mapping[Node, list[Node]]  # for each node, those that must not run later


@dataclass(frozen=True, eq=False)
class Segment:
    """A part of a model that runs on its own, given what earlier segments made."""

    graph: Graph  # with a signature for each one of the model that has ops here
    state: StatePairs
    made: frozenset[int]  # tensors that later segments, or the caller, want
    spent: frozenset[int]  # tensors that no later segment reads


def cut_into_segments(
    graph: Graph, keys: Collection[str], state: StatePairs, wanted: Collection[int], weight_bytes: int
) -> Iterator[Segment]:
    """Yield the segments that compute the tensors `wanted` under the signatures `keys`.

    Each holds at most `weight_bytes` of weights, unless ops that cannot be parted hold more.
    """
    signatures = [signature for signature in graph.entry_points if signature.key in keys]
    indices = sorted({signature.subgraph for signature in signatures})
    ops = [op for index in indices for op in graph.subgraphs[index].ops]
    invariant = _invariant_ops(graph, ops)
    dependencies = _dependencies(graph, signatures, state, [op for op in ops if op not in invariant])

    # No op makes a state input, so the segment that reads it passes it on.
    state_inputs = {signature.inputs[name] for signature in signatures for name in state.get(signature.key, {})}
    roots = [graph.producers[i] for i in sorted(wanted)]
    roots += [op for i in sorted(state_inputs.intersection(wanted)) for op in graph.consumers(i)]
    components = _strong_components(dependencies, [op for op in roots if op in dependencies])
    levels = _by_depth(graph, components, dependencies, wanted)
    groups = [group for level in levels for group in _split_by_weights(graph, level, weight_bytes)]

    last_reader = {i: number for number, group in enumerate(groups) for op in group for i in op.inputs}
    for number, group in enumerate(groups):
        operands = {i for op in group for i in op.operands}
        read_later = {i for i in operands if last_reader.get(i, -1) > number}
        available = {i for op in group for i in op.outputs} | (operands & state_inputs)
        made = {i for i in available if i in wanted or i in read_later}
        model, pairs = _model_of(graph, signatures, state, _with_invariant_ops(graph, group, invariant), made)
        yield Segment(model, pairs, frozenset(made), frozenset(operands - read_later))


def is_large(model_bytes: int) -> bool:
    return model_bytes > LARGE_MODEL_BYTES


def segments_to(graph: Graph, keys: Collection[str], state: StatePairs, wanted: Iterable[int]) -> Iterator[Segment]:
    """Yield segments that compute `wanted`, each with half the weights of the largest model that runs whole."""
    made = {i for i in wanted if i in graph.producers}
    return cut_into_segments(graph, keys, state, made, LARGE_MODEL_BYTES // 2)


def port_name(tensor: int) -> str:
    """Return the name of a tensor among the inputs or outputs of a segment's signature."""
    return f"#{tensor}"


def segment_key(key: str) -> str:
    """Return the key of a signature within a segment. It is never empty, even if the model has no signatures."""
    return f"segment/{key}"


def _invariant_ops(graph: Graph, ops: Iterable[Op]) -> set[Op]:
    """Return the ops whose results are the same for all samples, such as a DEQUANTIZE of weights."""
    invariant: set[Op] = set()
    for op in ops:
        inputs = [graph.tensors[i] for i in op.inputs if i != ABSENT]
        is_stateless = not any(t.is_variable or t.dtype == "resource" for t in inputs) and not op.called_subgraphs
        is_known = all(t.is_constant or graph.producers.get(t.id) in invariant for t in inputs)
        if op.kind == "CALL_ONCE" or (is_stateless and is_known):
            invariant.add(op)
    return invariant


def _dependencies(graph: Graph, signatures: list[Signature], state: StatePairs, ops: list[Op]) -> Dependencies:
    """Link each op to the producers of its inputs. Ops that share state form a cycle with it, so they stay together."""
    dependencies: dict[Node, list[Node]] = {op: [] for op in ops}

    def tie(shared: SharedState, op: Op | None) -> None:
        if op is not None and op in dependencies:
            dependencies[op].append(shared)
            dependencies.setdefault(shared, []).append(op)

    for op in ops:
        producers = (graph.producers.get(i) for i in op.inputs)
        dependencies[op] += [producer for producer in producers if producer and producer in dependencies]
        for i in op.operands:
            tensor = graph.tensors[i]
            can_pass_between_segments = dtypes.is_numeric(tensor.dtype) or tensor.is_constant
            if tensor.is_variable or not can_pass_between_segments:
                tie(("tensor", i), op)
        for handle in _resource_handles(graph, op):
            tie(("resource", handle.option("sharedName", handle.option("tableId"))), op)
    for signature in signatures:
        for name, output in state.get(signature.key, {}).items():
            for reader in graph.consumers(signature.inputs[name]):
                tie(("state", name), reader)
            tie(("state", name), graph.producers.get(signature.outputs[output]))
    return dependencies


def _resource_handles(graph: Graph, op: Op) -> list[Op]:
    """Return the ops that name the variables and hash tables which `op` uses, itself or in subgraphs that it calls."""
    candidates = [graph.producers.get(i) for i in op.inputs]
    candidates += [inner for index in graph.subgraphs_called([op]) for inner in graph.subgraphs[index].ops]
    return [other for other in candidates if other and other.kind in _HANDLES]


def _uses_resources(graph: Graph, ops: Iterable[Op]) -> bool:
    return any(_resource_handles(graph, op) for op in ops)


class _Visit(NamedTuple):
    node: Node
    position: int  # on the stack of open nodes
    successors: Iterator[Node]  # those not yet followed


def _strong_components(dependencies: Dependencies, roots: Iterable[Node]) -> Iterator[list[Node]]:
    """Yield the strongly connected components that the roots depend on, each after its own dependencies.

    This is Tarjan's algorithm, without recursion, since a model can be thousands of ops deep.
    """
    low_link: dict[Node, float] = {}  # infinite once a node's component is complete
    stack: list[Node] = []
    path: list[_Visit] = []

    def enter(node: Node) -> None:
        low_link[node] = len(stack)
        path.append(_Visit(node, len(stack), iter(dependencies[node])))
        stack.append(node)

    for root in roots:
        if root not in low_link:
            enter(root)
        while path:
            node, position, successors = path[-1]
            successor = next(successors, None)
            if successor is None:
                path.pop()
                if low_link[node] == position:
                    component = stack[position:]
                    del stack[position:]
                    low_link.update(dict.fromkeys(component, math.inf))
                    yield component
                else:
                    parent = path[-1].node
                    low_link[parent] = min(low_link[parent], low_link[node])
            elif successor in low_link:
                low_link[node] = min(low_link[node], low_link[successor])
            else:
                enter(successor)


def _by_depth(
    graph: Graph, components: Iterable[list[Node]], dependencies: Dependencies, wanted: Collection[int]
) -> list[list[list[Op]]]:
    """Group the components' ops by depth, which counts the layers with a wanted input on the way to them."""
    depths: dict[Node, int] = {}
    levels: dict[int, list[list[Op]]] = {}
    for component in components:
        ops = [node for node in component if isinstance(node, Op)]
        depth = max((depths.get(other, 0) for node in component for other in dependencies[node]), default=0)
        if any(op.input(0) in wanted and graph.constant(op.input(1)) for op in ops):
            depth += 1
        depths.update(dict.fromkeys(component, depth))
        levels.setdefault(depth, []).append(ops)
    return [levels[depth] for depth in sorted(levels)]


def _split_by_weights(graph: Graph, components: Iterable[list[Op]], weight_bytes: int) -> list[list[Op]]:
    """Join consecutive components for as long as their weights fit the budget. A shared buffer counts once."""
    groups: list[list[Op]] = [[]]
    held: dict[Hashable, int] = {}
    for ops in components:
        sizes = dict(weights for op in ops for i in op.inputs if (weights := _weights_of(graph, i)))
        adds_weights = not sizes.keys() <= held.keys()
        if groups[-1] and adds_weights and sum((held | sizes).values()) > weight_bytes:
            groups.append([])
            held = {}
        groups[-1] += ops
        held |= sizes
    return groups


def _weights_of(graph: Graph, tensor: int) -> tuple[Hashable, int] | None:
    """Return the key of the constant behind an operand, and the bytes that it takes once it is dequantized."""
    maker = graph.producers.get(tensor)
    if maker and maker.kind == "DEQUANTIZE" and (stored := graph.constant(maker.inputs[0])):
        return stored.key, 4 * stored.size
    data = graph.constant(tensor)
    return (data.key, data.nbytes) if data else None


def _with_invariant_ops(graph: Graph, ops: list[Op], invariant: set[Op]) -> set[Op]:
    """Return `ops` with the invariant ops that they need. Each segment repeats those, so none is cached per sample."""
    read = (i for op in ops for i in op.inputs)
    chosen = invariant.intersection(graph.upstream(read, through=invariant.__contains__)).union(ops)
    if _uses_resources(graph, ops):
        chosen.update(op for op in invariant if op.kind == "CALL_ONCE")
    return chosen


def _model_of(
    graph: Graph, signatures: list[Signature], state: StatePairs, chosen: set[Op], made: set[int]
) -> tuple[Graph, StatePairs]:
    """Return a model of the chosen ops, and its state pairs. It keeps the signatures that have work to do."""
    kept: list[tuple[Signature, Part]] = []
    pairs = {}
    for signature in signatures:
        ops = [op for op in graph.subgraphs[signature.subgraph].ops if op in chosen]
        operands = {i for op in ops for i in op.operands}
        written = {i for op in ops for i in op.outputs}
        fed_back = {name: signature.outputs[output] for name, output in state.get(signature.key, {}).items()}
        carried = {name: i for name, i in fed_back.items() if i in written}
        outputs = sorted((made & operands) | set(carried.values()))
        if outputs or _uses_resources(graph, ops):
            kept.append((signature, Part(ops, outputs)))
            pairs[segment_key(signature.key)] = {name: port_name(i) for name, i in carried.items()}

    model, subgraphs = extract_parts(graph, [part for _, part in kept])
    own_signatures = []
    for (signature, _), subgraph in zip(kept, subgraphs, strict=True):
        # State inputs keep their names, by which the signatures share them.
        state_names = {signature.inputs[name]: name for name in state.get(signature.key, {})}
        inputs = {state_names.get(i) or port_name(i): i for i in subgraph.inputs}
        results = {port_name(i): i for i in subgraph.outputs}
        own_signatures.append(Signature(segment_key(signature.key), subgraph.index, inputs, results))
    return replace(model, signatures=tuple(own_signatures)), pairs
