"""Cut a graph into the groups that a search measures, and gives one precision each."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from ai_quant.litert.model.graph import ABSENT, Graph, Op, Subgraph
from ai_quant.litert.ops.stored_weights import has_stored_weights
from ai_quant.litert.ops.table import OPS

MAX_GROUPS = 160  # measuring costs a run of the model for each


@dataclass(frozen=True, eq=False)
class OpGroup:
    """Ops that get one precision."""

    subgraph: int
    ops: tuple[Op, ...]  # in running order; or a virtual op alone
    inner: tuple[Op, ...] = ()  # those of the subgraphs that they call, unless they have groups of their own
    host: "OpGroup | None" = None  # for a group inside a loop or a branch, the outermost one that runs it

    @property
    def is_boundary(self) -> bool:
        return self.ops[0].is_boundary

    @property
    def members(self) -> tuple[Op, ...]:
        return self.ops + self.inner


def cut_into_op_groups(
    graph: Graph, max_groups: int = MAX_GROUPS, together: Callable[[Op], Hashable] = lambda op: op.id
) -> list[OpGroup]:
    """Return the groups in running order: each op with those that only move its result, unless that makes too many.

    Ops for which `together` gives one key are in one group. Only the last of them may have readers outside it.
    """
    entries = {entry.subgraph for entry in graph.entry_points}
    called = {index for op in graph.ops() for index in op.called_subgraphs} - entries
    outer = [subgraph for subgraph in graph.subgraphs if subgraph.index not in called]
    total = sum(len(subgraph.ops) for subgraph in outer)
    result = []
    for subgraph in outer:
        most = max(max_groups * len(subgraph.ops) // max(total, 1), 1)
        groups = _fewer(_groups(graph, subgraph, together), most)
        order = {op: place for place, op in enumerate(subgraph.all_ops)}
        for group in ([subgraph.input_op], *groups, [subgraph.output_op]):
            ops = tuple(sorted(group, key=order.__getitem__))
            result.append(OpGroup(subgraph.index, ops, tuple(_claim_called(graph, ops, called))))
    return result


def with_control_flow_opened(graph: Graph, groups: Sequence[OpGroup]) -> list[OpGroup]:
    """Return the groups, with the float ops of loops and branches in groups of their own, just before their hosts.

    A loop's own group is left with the type of its state. Other calls stay whole, as a runtime may replace them.
    """
    total = sum(len(group.inner) for group in groups)
    result = []
    for group in groups:
        if any(op.called_subgraphs and op.kind not in ("WHILE", "IF") for op in group.members):
            result.append(group)
            continue
        claimed = set(group.inner)
        parts = []
        for subgraph in (own for own in graph.subgraphs if own.ops and own.ops[0] in claimed):
            found = _groups(graph, subgraph, lambda op: op.id)
            found = [ops for ops in found if any(has_floats(graph, op) for op in ops)]
            most = max(MAX_GROUPS * len(subgraph.ops) // total, 1)
            parts += [(subgraph.index, tuple(sorted(ops, key=subgraph.ops.index))) for ops in _fewer(found, most)]
        claimed -= {op for _, ops in parts for op in ops}
        host = replace(group, inner=tuple(op for op in group.inner if op in claimed))
        result += [*(OpGroup(index, ops, host=host) for index, ops in parts), host]
    return result


def has_floats(graph: Graph, op: Op) -> bool:
    return any(graph.tensors[i].is_float for i in op.operands)


def results_of(graph: Graph, group: OpGroup) -> Iterator[int]:
    """Yield the tensors that a group makes for others."""
    own = set(group.ops)
    return (i for op in group.ops for i in op.outputs if i != ABSENT and not own.issuperset(graph.consumers(i)))


def has_weights(op: Op) -> bool:
    return op.kind in OPS and OPS[op.kind].weight is not None


def has_any_weights(graph: Graph, op: Op) -> bool:
    """Return whether the op has weights that its kernel reads, or that can only be stored in fewer bits."""
    return has_weights(op) or has_stored_weights(graph, op)


def _groups(graph: Graph, subgraph: Subgraph, together: Callable[[Op], Hashable]) -> list[list[Op]]:
    groups: dict[Hashable, list[Op]] = {}
    keys: dict[int, Hashable] = {}  # by tensor, the key of the group that makes it
    for op in subgraph.ops:
        sources = {i for i in op.inputs if i != ABSENT and not graph.tensors[i].is_constant}
        only_moves = op.kind in OPS and OPS[op.kind].keeps_values and len(sources) == 1
        key = together(op)
        if only_moves and key == op.id and key not in groups:
            key = keys.get(sources.pop(), key)
        elif key in groups and not only_moves:
            groups[key] = groups.pop(key)  # a group runs once all its inputs are there
        groups.setdefault(key, []).append(op)
        keys |= dict.fromkeys(op.outputs, key)
    return list(groups.values())


def _fewer(groups: list[list[Op]], most: int) -> list[list[Op]]:
    """First join runs of ops without weights, then join those to the layer before them, and last join layers."""
    for keeps_layers_apart in (True, False):
        if len(groups) > most:
            joined: list[list[Op]] = []
            for group in groups:
                if joined and not has_weights(group[0]) and not (keeps_layers_apart and has_weights(joined[-1][0])):
                    joined[-1] += group
                else:
                    joined.append(list(group))
            groups = joined
    step = math.ceil(len(groups) / most) or 1
    return [[op for group in groups[start : start + step] for op in group] for start in range(0, len(groups), step)]


def _claim_called(graph: Graph, ops: Sequence[Op], unclaimed: set[int]) -> Iterator[Op]:
    """Yield the ops of the subgraphs that these ops call, at any depth. Each subgraph goes to its first caller."""
    for op in ops:
        for index in op.called_subgraphs:
            if index in unclaimed:
                unclaimed.remove(index)
                yield from graph.subgraphs[index].ops
                yield from _claim_called(graph, graph.subgraphs[index].ops, unclaimed)
