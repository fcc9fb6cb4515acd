"""Repeat sensitive channels under dithered biases, for finer steps from plain int8 ops.

    y = round(x / s)  ->  y = mean(round(x / s + (i + 1/2) / n - 1/2) for i in range(n))

The mean of n such roundings has steps n times as fine (subtractive dither; Hermite's identity), and the next layer
takes it by its weights. Copies go where they save most noise at the outputs for their bytes and their work. Only
`rounding` keeps the rounding errors of a column's copies from adding up, so the step needs that one.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from ai_quant.litert.model.graph import EQUALIZED, Graph, Op
from ai_quant.litert.ops.table import OPS
from ai_quant.pipeline.equalization.calibrated_graph import CalibratedEdit, CalibratedGraph
from ai_quant.pipeline.equalization.channel_sets import FIXED, ChannelSets
from ai_quant.pipeline.equalization.importance import TINY, channel_importance
from ai_quant.recipes.repeats import Repeats

_MOST_COPIES = 8
_ROUNDS = 60  # in each, a share of the bytes goes to the best copies, and then their prices are worked out anew
_BYTES_PER_CHANNEL = 14  # of a layer: a bias, its scales, and a share of its zero points
_WORK_PRICE = 0.15  # doubling the multiplications counts like this share of the bytes
_DITHERED, _INDEPENDENT = 2.0, 1.0  # the power of the count by which noise falls: in a writer's result, and further on
_INT8_STEPS = 255

Noises = Iterator[tuple[Op, np.ndarray]]  # for each op, by the channel of its result


def with_repeated_channels(calibrated: CalibratedGraph, repeats: Repeats, original: Graph) -> CalibratedGraph:
    """Return the graph with copies of channels. The names in `repeats` are those of the ops of `original`."""
    graph = calibrated.graph
    unmeasured = (i for op in graph.ops() for i in op.outputs if not calibrated.statistics_of(i))
    sets = ChannelSets(calibrated, lambda op: calibrated.is_int8(op) and calibrated.is_open(op), unmeasured)
    measured = {op.id: repeats.noise.get(original.label_of(op), 0) for op in original.ops() if repeats.noise}
    copies = _Allocation(graph, sets, repeats, _channel_noises(calibrated, measured)).run()
    if (copies == 1).all():
        return calibrated
    offsets = {}
    sign = 1
    for op, layer in sets.layers.items():
        sign *= 1 if layer.is_depthwise else -1  # or the offsets of a copy would add up along a residual stream
        counts = copies[sets.of[layer.result]]
        dither = np.concatenate([(np.arange(count) + 0.5) / count - 0.5 for count in counts])
        offsets[op] = sign * dither * _step(calibrated, layer.result) if dither.any() else dither
    repeated = sets.with_copies(copies, offsets, "as sensitive ones are repeated")
    edit = CalibratedEdit(repeated)
    for tensor in (repeated.graph.tensors[i] for i, own in sets.of.items() if (copies[own] > 1).any()):
        stats = repeated.statistics_of(tensor.id)
        assert stats
        name, label = (text.removesuffix(EQUALIZED) + EQUALIZED for text in (tensor.name, tensor.label))
        edit.change_tensor(tensor.id, name=name, label=label)
        edit.set_statistics(tensor.id, repeated.ranges[tensor.label], stats)
        edit.replace_op(producer := repeated.graph.producers[tensor.id], [producer])
    return edit.finish_calibrated()


def _step(calibrated: CalibratedGraph, tensor: int) -> float:
    return float(np.ptp(calibrated.range_of(tensor))) / _INT8_STEPS


def _channel_noises(calibrated: CalibratedGraph, measured: Mapping[int, float]) -> Noises:
    """Yield the output noise from each channel of each op's result. An estimate shares out what was measured."""
    graph = calibrated.graph
    by_origin: dict[int, list[tuple[Op, np.ndarray]]] = {}
    for tensor, importance in channel_importance(calibrated).items():
        op = graph.producers.get(tensor)
        if op and op.kind in OPS and len(op.outputs) == 1 and not op.is_boundary and not OPS[op.kind].keeps_values:
            by_origin.setdefault(op.origin, []).append((op, importance * _step(calibrated, tensor) ** 2))
    for origin, parts in by_origin.items():
        total = sum(noise.sum() for _, noise in parts) + TINY
        factor = measured.get(origin, 0) / total if measured else 1
        yield from ((op, noise * factor) for op, noise in parts)


class _Allocation:
    """Chooses the number of copies of each set of channels, greedily."""

    def __init__(self, graph: Graph, sets: ChannelSets, repeats: Repeats, noises: Noises) -> None:
        self._sets = sets
        self._graph = graph
        self._bytes = repeats.bytes
        self._copies = np.ones(sets.count, np.intp)
        self._noises = {power: np.zeros(sets.count) for power in (_DITHERED, _INDEPENDENT)}
        for op, noise in noises:
            power = _DITHERED if op in sets.layers and not sets.layers[op].is_depthwise else _INDEPENDENT
            np.add.at(self._noises[power], sets.of[op.outputs[0]], noise)
        self._most_values = None if repeats.ram is None else repeats.ram + max(map(self._values, self._graph.ops()))

    def run(self) -> np.ndarray:
        (size, work), _ = self._costs()
        is_open = np.arange(self._sets.count) != FIXED
        for _ in range(2 * _ROUNDS):
            (spent, _), (sizes, works) = self._costs()
            left = size + self._bytes - spent
            counts = self._copies.astype(float)
            gains = sum(noise * (counts**-power - (counts + 1) ** -power) for power, noise in self._noises.items())
            is_open &= (self._copies < _MOST_COPIES) & (gains > 0) & (sizes <= left)
            order = np.argsort(-gains / (sizes / size + _WORK_PRICE * works / work + TINY), kind="stable")
            order = order[is_open[order]]
            if not order.size:
                break
            # Copies on both sides of a layer cost a little more than their sum, so a round leaves some room.
            count = np.searchsorted(sizes[order].cumsum(), min(self._bytes / _ROUNDS, left / 2))
            self._add(order[: max(count, 1)], is_open)
        return self._copies

    def _add(self, chosen: np.ndarray, is_open: np.ndarray) -> None:
        """Add a copy of each chosen set. Those at an op that then takes too much RAM lose it, and get no other."""
        self._copies[chosen] += 1
        for op in self._graph.ops() if self._most_values else ():
            if self._most_values and self._values(op) > self._most_values:
                is_here = np.isin(chosen, np.concatenate([self._sets.of.get(i, []) for i in op.operands]))
                self._copies[chosen[is_here]] -= 1
                is_open[chosen[is_here]] = False
                chosen = chosen[~is_here]

    def _values(self, op: Op) -> float:
        """Count the values of an op's activations, with the copies so far."""
        sets = self._sets.of
        return sum(self._graph.tensors[i].size * self._copies[sets[i]].mean() for i in op.operands if i in sets)

    def _costs(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the bytes and the multiplications of the layers, and what one more copy of each set adds to both."""
        totals, margins = np.zeros(2), np.zeros((2, self._sets.count))
        for layer in self._sets.layers.values():
            rows, columns = self._sets.of[layer.result], self._sets.columns(layer)
            positions = self._graph.tensors[layer.result].size / layer.outputs
            per_pair = layer.weights.size / layer.outputs / (1 if layer.is_depthwise else layer.channels)
            prices = per_pair * np.array([1, positions])
            outputs = self._copies[rows].sum()
            per_row = prices * (1 if layer.is_depthwise else self._copies[columns].sum()) + [_BYTES_PER_CHANNEL, 0]
            totals += outputs * per_row
            np.add.at(margins.T, rows, per_row)
            if not layer.is_depthwise:
                np.add.at(margins.T, columns, prices * outputs)
        return np.maximum(totals, 1), margins
