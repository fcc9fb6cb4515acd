"""Score sequences of tokens or words against the float model's."""

from collections.abc import Hashable, Sequence

import numpy as np

from ai_quant.evaluation.tasks.loss import TRANSCRIPT, Loss, share_lost


def edit_distance(expected: Sequence[Hashable], actual: Sequence[Hashable]) -> int:
    """Return the fewest substitutions, insertions and deletions that turn one sequence into the other."""
    offsets = np.arange(len(actual) + 1)
    row, others = offsets, np.array(actual)
    for number, item in enumerate(expected, 1):
        best = np.concatenate([[number], np.minimum(row[1:] + 1, row[:-1] + (others != item if len(actual) else 0))])
        row = np.minimum.accumulate(best - offsets) + offsets  # with the insertions
    return int(row[-1])


def error_rate(name: str, pairs: Sequence[tuple[Sequence[Hashable], Sequence[Hashable]]]) -> Loss:
    """Return the edits as a share of the expected lengths. One sequence, however long, loses no more than all."""
    lengths = np.array([max(len(expected), 1) for expected, _ in pairs])
    edits = np.array([edit_distance(*pair) for pair in pairs])
    return share_lost(TRANSCRIPT, name, np.minimum(edits, lengths), lengths)
