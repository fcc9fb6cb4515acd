"""RAM as a cost that adds up: at the moment when one op group runs, each group holds some bytes."""

from collections.abc import Mapping, Sequence

import numpy as np

from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.targets.ram import RamModel, lifetimes, peak_bytes
from ai_quant.search.op_groups import OpGroup

_MOST_MOMENTS = 32  # each is a column of the problem; a peak at any other is seen once a candidate is built


def ram_by_moment(ram: RamModel, lowered: Graph, groups: Sequence[OpGroup], owners: Mapping[Op, int]) -> np.ndarray:
    """Return the bytes of each group at each group's moment. `owners` has the group of each op of `lowered`."""
    ends = {op.id: index for index, group in enumerate(groups) if group.is_boundary for op in group.ops}
    group_of = {op: group for op in lowered.ops(virtual=True) if (group := owners.get(op, ends.get(op.id))) is not None}
    members: dict[int, list[Op]] = {}
    for op, group in group_of.items():
        members.setdefault(group, []).append(op)
    found = np.zeros((len(groups), len(groups)))
    for group, ops in members.items():
        found[group] += sum(ram.held_bytes(lowered, op) for op in ops if not op.is_boundary)
        lives = list(lifetimes(lowered, ops))
        found[group, group] += peak_bytes(lives) + max(ram.scratch_bytes(lowered, op) for op in ops)
        for life in lives:
            last = max((group_of.get(reader, group) for reader in lowered.consumers(life.tensor)), default=group)
            found[group, group + 1 : last + 1] += life.bytes
    return found


def crowded_moments(rams: np.ndarray, is_allowed: np.ndarray) -> np.ndarray:
    """Return those moments of `rams`, by group, precision and moment, that may be the peak under some assignment."""
    activations = rams - rams.min(2, keepdims=True)
    most = np.where(is_allowed[..., None], activations, 0).max(1).sum(0)
    least = np.where(is_allowed[..., None], activations, np.inf).min(1).sum(0)
    fullest = np.argsort(-most, kind="stable")[:_MOST_MOMENTS]
    return rams[:, :, fullest[most[fullest] >= least.max()]]
