"""The ops that carry a state from token to token, in NumPy: a convolution's last inputs, and the gated delta rule.

A state with a row for each call belongs to as many passages, and is updated in place. One that the calls share is the
empty state of one passage, and the calls are its tokens.
"""

import numpy as np

from ai_quant.litert.model.graph import Op, Tensor

SHIFT, DELTA = "SHIFT", "GATED_DELTA"  # kinds of op that only a batched program has


def shift(op: Op, result: Tensor, state: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Return for each token the inputs that the state holds, followed by its own."""
    axis = _joined_axis(op, new)
    if len(state) == len(new):
        joined = np.concatenate([state, new], axis)
        if state.flags.writeable:
            state[...] = np.delete(joined, 0, axis)
        return joined
    held = state.shape[axis]
    padded = np.concatenate([np.zeros((held, *new.shape[1:]), new.dtype), new])
    return np.concatenate([padded[first : first + len(new)] for first in range(held + 1)], axis)


def shift_gradient(op: Op, g: np.ndarray, y: np.ndarray, state: np.ndarray, new: np.ndarray) -> list[np.ndarray | None]:
    axis = _joined_axis(op, new)
    held = state.shape[axis]
    padded = np.zeros((held + len(new), *new.shape[1:]), g.dtype)
    for first, part in enumerate(np.split(g, held + 1, axis)):
        padded[first : first + len(new)] += part
    return [None, padded[held:]]


def _joined_axis(op: Op, new: np.ndarray) -> int:
    return int(op.option("axis")) % (new.ndim - 1) + 1


def delta_rule(op: Op, result: Tensor, *operands: np.ndarray) -> np.ndarray:
    """Return what the queries read from a decaying state, which each token corrects to map its key to its value."""
    *inputs, state = operands
    if len(state) != len(inputs[0]):
        passage = _Passage(*inputs)
        return _by_call(passage.scores @ passage.changes, result.shape)
    queries, keys, values, betas, log_decays = inputs
    queries, keys = (np.repeat(own, values.shape[2] // own.shape[2], 2) for own in (queries, keys))
    state = state if state.flags.writeable else state.copy()
    state *= np.exp(log_decays)[..., None]
    state += keys.swapaxes(-1, -2) * (betas[..., None] * (values - keys @ state))
    return queries @ state


def delta_rule_gradient(op: Op, g: np.ndarray, y: np.ndarray, *operands: np.ndarray) -> list[np.ndarray]:
    inputs = operands[:-1]
    passage = _Passage(*inputs)
    g, changes = _by_head(g), _turned(passage.changes)
    of_scores = g @ changes
    of_targets = np.linalg.solve(_turned(passage.system), _turned(passage.scores) @ g)
    of_system = -np.tril(of_targets @ changes, -1)
    of_products, of_overlaps = of_scores * passage.decays, of_system * passage.decays * passage.betas
    of_queries = of_products @ passage.keys
    of_keys = _turned(of_products) @ passage.queries + (of_overlaps + _turned(of_overlaps)) @ passage.keys
    of_betas = (of_targets * passage.values).sum(-1) + (of_system * passage.overlaps).sum(-1)
    of_exponents = of_scores * passage.scores + of_system * passage.system
    of_log_decays = np.cumsum((of_exponents.sum(-1) - of_exponents.sum(-2))[:, ::-1], -1)[:, ::-1]
    shared = (own.reshape(inputs[0].shape[2], -1, *own.shape[1:]).sum(1) for own in (of_queries, of_keys))
    parts = *shared, of_targets * passage.betas, of_betas[..., None], of_log_decays[..., None]
    return [_by_call(part, own.shape[1:]) for part, own in zip(parts, inputs, strict=True)]


class _Passage:
    """The rule as matrices over the tokens of one passage, for each head. A loop over them would be far slower."""

    def __init__(self, *inputs: np.ndarray) -> None:
        queries, keys, self.values, self.betas, log_decays = map(_by_head, inputs)
        self.queries, self.keys = (np.repeat(own, len(self.values) // len(own), 0) for own in (queries, keys))
        so_far = np.cumsum(log_decays, 1, np.float64)
        exponents = np.tril(so_far - _turned(so_far)).astype(keys.dtype)
        # Far smaller decays would be subnormal numbers, on which the products are a hundred times slower.
        self.decays = np.tril(np.exp(exponents, out=np.zeros_like(exponents), where=exponents > -30))
        self.overlaps = self.keys @ _turned(self.keys) * self.decays
        self.system = np.tril(self.betas * self.overlaps, -1) + np.eye(keys.shape[1], dtype=keys.dtype)
        self.changes = np.linalg.solve(self.system, self.betas * self.values)
        self.scores = self.queries @ _turned(self.keys) * self.decays


def _by_head(value: np.ndarray) -> np.ndarray:
    return value.reshape(len(value), value.shape[2], -1).swapaxes(0, 1)


def _by_call(value: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return value.swapaxes(0, 1).reshape(-1, *shape)


def _turned(matrices: np.ndarray) -> np.ndarray:
    return matrices.swapaxes(-1, -2)
