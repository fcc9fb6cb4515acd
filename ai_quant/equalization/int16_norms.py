"""Write a norm in int16, for rows whose sizes differ too much for int8.

Squares span twice the bits of their values, so even int16 rounds those of ordinary rows to zero beside a huge row.
A norm ignores any positive gain on a row. So each row is first divided by roughly its own spread, and squared then.
"""

from collections.abc import Callable

import numpy as np

from ai_quant.calibration.channel_statistics import ChannelStatistics
from ai_quant.equalization.calibrated_graph import CalibratedEdit, CalibratedGraph
from ai_quant.equalization.norm_matching import Norm
from ai_quant.model.edit import Emitter
from ai_quant.model.schema import schema

_ROOM = 1.5  # over the values of the kept rows; a bit or two of 16 are cheap
_WHY = "its norm scales each row before it squares it, so that int16 holds the squares of small rows too"
_REDUCTIONS: dict[str, Callable[..., np.ndarray]] = {"MEAN": np.mean, "REDUCE_MAX": np.max, "REDUCE_MIN": np.min}
_OPTIONS: dict[str, Callable[[], object]] = {
    "ADD": schema.AddOptionsT,
    "SUB": schema.SubOptionsT,
    "MUL": schema.MulOptionsT,
    "RSQRT": lambda: None,
}


class _Writer:
    """Emits ops, and works out each result's range and statistics from the kept rows of the norm's input."""

    def __init__(self, edit: CalibratedEdit, norm: Norm, stats: ChannelStatistics) -> None:
        self.emitter = Emitter(edit, norm.last)
        self.rows = {norm.source: stats.rows.astype(np.float64)}
        self._edit = edit
        self._like = norm.source
        self._stats = stats

    def op(self, kind: str, inputs: list[int | np.ndarray], rows: np.ndarray, options: object = None) -> int:
        """Emit an op whose result has these rows, and return that tensor."""
        low = (np.minimum(rows.min(0), 0) * _ROOM).astype(np.float32)
        high = (np.maximum(rows.max(0), 0) * _ROOM).astype(np.float32)
        stats = ChannelStatistics(low, high, rows.astype(np.float32), self._stats.weights, self._stats.margin)
        # The planner judges an RSQRT by how near zero its input comes.
        bottom = float(low.min()) or float(rows.min()) / _ROOM
        result = self._edit.add_activation(self._like, (bottom, float(high.max())), stats)
        self.emitter.emit(kind, inputs, result, options=options or _OPTIONS[kind]())
        self.rows[result] = rows
        return result

    def reduce(self, kind: str, tensor: int) -> int:
        rows = _REDUCTIONS[kind](self.rows[tensor], axis=1, keepdims=True)
        return self.op(kind, [tensor, np.array([-1], np.int32)], rows, schema.ReducerOptionsT(keepDims=True))

    def subtract(self, left: int, right: int) -> int:
        return self.op("SUB", [left, right], self.rows[left] - self.rows[right])

    def multiply(self, left: int, right: int) -> int:
        return self.op("MUL", [left, right], self.rows[left] * self.rows[right])

    def inverse_root(self, tensor: int) -> int:
        return self.op("RSQRT", [tensor], self.rows[tensor] ** -0.5)


def write_int16_norm(calibrated: CalibratedGraph, edit: CalibratedEdit, norm: Norm) -> None:
    """Replace the norm's last op with int16 ops that compute the whole norm."""
    result = norm.last.outputs[0]
    stats = calibrated.statistics_of(norm.source)
    after = calibrated.statistics_of(result)
    if not (stats and after and np.ptp(stats.rows, axis=1).all()):
        return
    writer = _Writer(edit, norm, stats)
    values = norm.source
    spread = writer.subtract(writer.reduce("REDUCE_MAX", values), writer.reduce("REDUCE_MIN", values))
    root = writer.inverse_root(spread)
    if norm.mean:
        values = writer.subtract(values, writer.reduce("MEAN", values))
    scaled = writer.multiply(values, writer.multiply(root, root))
    gain = writer.inverse_root(writer.reduce("MEAN", writer.multiply(scaled, scaled)))
    unit = writer.multiply(scaled, gain)
    if norm.beta.any():
        product = writer.op("MUL", [unit, norm.gamma], writer.rows[unit] * norm.gamma)
        writer.emitter.emit("ADD", [product, norm.beta], result, options=schema.AddOptionsT())
    else:
        # Even a gamma of ones stays, since equalization can put its factors there.
        writer.emitter.emit("MUL", [unit, norm.gamma], result, options=schema.MulOptionsT())
    edit.substitute(writer.emitter, _WHY)
