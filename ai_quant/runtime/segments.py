"""Cut a model into stages, so that all samples can pass one layer before any passes the next.

A stage starts with the layers whose inputs the earlier stages made. It spans all signatures, and ops that share
state are never parted. So a KV cache sees the calls in their true order, and stays within its stage.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace

from ai_quant.base.frozen import frozen
from ai_quant.model.calls import StatePairs
from ai_quant.model.graph import ABSENT, Graph, Op, Signature, Subgraph
from ai_quant.numerics import dtypes

_HANDLES = ("VAR_HANDLE", "HASHTABLE")
Node = Op | tuple[str, Hashable]  # an op, or a piece of state that ties ops together


@frozen(eq=False)
class Segment:
    graph: Graph  # with a signature for each one of the model that has ops here
    state: StatePairs
    made: frozenset[int]  # tensors that later stages, or the caller, want
    spent: frozenset[int]  # tensors that no later stage reads


def cut_into_segments(
    graph: Graph, keys: Collection[str], state: StatePairs, wanted: Collection[int], weight_bytes: int
) -> Iterator[Segment]:
    """The stages that compute the tensors `wanted` under the signatures `keys`, each with about `weight_bytes`."""
    entries = [entry for entry in graph.entries if entry.key in keys]
    ops = [op for index in sorted({entry.subgraph for entry in entries}) for op in graph.subgraphs[index].ops]
    fixed = _same_for_all_samples(graph, ops)
    needs = _dependencies(graph, entries, state, [op for op in ops if op not in fixed])
    sources = [graph.producers[i] for i in sorted(wanted)]
    state_inputs = {entry.inputs[name] for entry in entries for name in state.get(entry.key, {})}
    sources += [op for i in sorted(state_inputs.intersection(wanted)) for op in graph.consumers(i)]
    groups = _in_stages(graph, _components(needs, [op for op in sources if op in needs]), needs, wanted, weight_bytes)
    last_read = {i: number for number, group in enumerate(groups) for op in group for i in op.inputs}
    for number, group in enumerate(groups):
        touched = {i for op in group for i in op.operands}
        made = {i for op in group for i in op.outputs} | (touched & state_inputs)
        made = {i for i in made if i in wanted or last_read.get(i, -1) > number}
        spent = frozenset(i for i in touched if last_read.get(i, -1) <= number)
        yield Segment(*_cut(graph, entries, state, _with_fixed(graph, group, fixed), made), frozenset(made), spent)


def port_name(tensor: int) -> str:
    return f"#{tensor}"


def _same_for_all_samples(graph: Graph, ops: Iterable[Op]) -> set[Op]:
    """Ops that read only constants, such as a DEQUANTIZE of weights. Each stage repeats those that it needs."""
    fixed: set[Op] = set()
    for op in ops:
        inputs = [graph.tensors[i] for i in op.inputs if i != ABSENT]
        is_stateless = not any(t.is_variable or t.dtype == "resource" for t in inputs) and not op.called_subgraphs
        is_known = all(t.is_constant or graph.producers.get(t.id) in fixed for t in inputs)
        if op.kind == "CALL_ONCE" or (is_stateless and is_known):
            fixed.add(op)
    return fixed


def _dependencies(graph: Graph, entries: list[Signature], state: StatePairs, ops: list[Op]) -> dict[Node, list[Node]]:
    """What must not run later than each op. Ops that must share a stage depend on each other."""
    needs: dict[Node, list[Node]] = {op: [] for op in ops}

    def tie(name: tuple[str, Hashable], members: Iterable[Op | None]) -> None:
        for op in members:
            if op is not None and op in needs:
                needs[op].append(name)
                needs.setdefault(name, []).append(op)

    for op in ops:
        needs[op] += [source for i in op.inputs if (source := graph.producers.get(i)) and source in needs]
        for tensor in (graph.tensors[i] for i in op.operands):
            if tensor.is_variable or not (dtypes.is_numeric(tensor.dtype) or tensor.is_constant):
                tie(("tensor", tensor.id), [op])
        for handle in _handles(graph, op):
            tie(("resource", handle.option("sharedName", handle.option("tableId"))), [op])
    for entry in entries:
        for name, result in state.get(entry.key, {}).items():
            tie(("state", name), [*graph.consumers(entry.inputs[name]), graph.producers.get(entry.outputs[result])])
    return needs


def _handles(graph: Graph, op: Op) -> Iterator[Op]:
    sources = (graph.producers.get(i) for i in op.inputs)
    inner = (inner for index in graph.subgraphs_called([op]) for inner in graph.subgraphs[index].ops)
    return (other for other in (*sources, *inner) if other and other.kind in _HANDLES)


def _components(needs: Mapping[Node, list[Node]], roots: Iterable[Node]) -> Iterator[list[Node]]:
    """Tarjan's strongly connected components of all that the roots need, each after those that it needs."""
    lowest: dict[Node, float] = {}
    open_nodes: list[Node] = []
    path: list[tuple[Node | None, int, Iterator[Node]]] = [(None, 0, iter(roots))]
    while path:
        node, place, rest = path[-1]
        if (other := next(rest, None)) is None:
            path.pop()
            other = node
            if node is not None and lowest[node] == place:
                yield open_nodes[place:]
                lowest.update(dict.fromkeys(open_nodes[place:], float("inf")))
                del open_nodes[place:]
        elif other not in lowest:
            lowest[other] = len(open_nodes)
            path.append((other, len(open_nodes), iter(needs[other])))
            open_nodes.append(other)
            continue
        if path and (parent := path[-1][0]) is not None and other is not None:
            lowest[parent] = min(lowest[parent], lowest[other])


def _in_stages(
    graph: Graph, units: Iterable[list[Node]], needs: Mapping[Node, list[Node]], wanted: Collection[int], budget: int
) -> list[list[Op]]:
    depths: dict[Node, int] = {}
    levels: dict[int, list[list[Op]]] = {}
    for unit in units:
        ops = [node for node in unit if isinstance(node, Op)]
        starts_stage = any(op.input(0) in wanted and graph.constant(op.input(1)) for op in ops)
        depth = max((depths.get(other, 0) for node in unit for other in needs[node]), default=0) + starts_stage
        depths.update(dict.fromkeys(unit, depth))
        levels.setdefault(depth, []).append(ops)
    stages: list[list[Op]] = []
    for depth in sorted(levels):
        stages.append([])
        held: dict[Hashable, int] = {}
        for ops in levels[depth]:
            own = {data.key: data.nbytes for op in ops for i in op.inputs if (data := graph.constant(i))}
            if own.keys() - held.keys() and stages[-1] and sum((held | own).values()) > budget:
                stages.append([])
                held = {}
            stages[-1] += ops
            held |= own
    return stages


def _with_fixed(graph: Graph, ops: list[Op], fixed: set[Op]) -> set[Op]:
    chosen, pending = set(ops), list(ops)
    while pending:
        sources = {graph.producers.get(i) for i in pending.pop().inputs}
        pending += (fresh := [op for op in sources if op and op in fixed and op not in chosen])
        chosen.update(fresh)
    if any(next(_handles(graph, op), None) for op in ops):
        chosen.update(op for op in fixed if op.kind == "CALL_ONCE")
    return chosen


def _cut(
    graph: Graph, entries: list[Signature], state: StatePairs, chosen: set[Op], made: set[int]
) -> tuple[Graph, StatePairs]:
    """A model of these ops alone. The subgraphs that they call keep their places, and the others are left empty."""
    called = graph.subgraphs_called(chosen)
    subgraphs = [s if s.index in called else Subgraph(s.index, (), (), (), ()) for s in graph.subgraphs]
    signatures, pairs = [], {}
    for entry in entries:
        ops = tuple(op for op in graph.subgraphs[entry.subgraph].ops if op in chosen)
        used, written = {i for op in ops for i in op.operands}, {i for op in ops for i in op.outputs}
        own_state = state.get(entry.key, {})
        carried = {
            name: entry.outputs[result] for name, result in own_state.items() if entry.outputs[result] in written
        }
        results = sorted((made & used) | set(carried.values()))
        if not (results or any(next(_handles(graph, op), None) for op in ops)):
            continue
        names = {entry.inputs[name]: name for name in own_state}
        given = [
            i for i in sorted(used - written) if not (graph.tensors[i].is_constant or graph.tensors[i].is_variable)
        ]
        used.update(i for op in ops for i in op.intermediates)
        used.update([i for tensor in used if (qparams := graph.tensors[tensor].qparams) for i in qparams.tensor_ids])
        inputs, outputs = {names.get(i) or port_name(i): i for i in given}, {port_name(i): i for i in results}
        # LiteRT applies XNNPACK to no subgraph if the first is empty.
        index = len(subgraphs) if subgraphs[0].ops else 0
        signatures.append(Signature(segment_key(entry.key), index, inputs, outputs))
        pairs[segment_key(entry.key)] = {name: port_name(i) for name, i in carried.items()}
        subgraphs[index : index + 1] = [Subgraph(index, tuple(sorted(used)), ops, tuple(given), tuple(results))]
    tensors = {i: graph.tensors[i] for subgraph in subgraphs for i in subgraph.tensors}
    bare = replace(graph, metadata=(), unnamed_metadata=(), archive=None, notes=())
    return replace(bare, tensors=tensors, subgraphs=tuple(subgraphs), signatures=tuple(signatures)), pairs


def segment_key(key: str) -> str:
    """Every stage has signatures, even if the model has none."""
    return f"stage/{key}"
