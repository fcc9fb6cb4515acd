"""Multiply many batches of rows by one matrix, in XNNPACK.

BLAS packs the matrix anew for each product, and has no int8. The model of one op that this builds is known to run,
so it needs no child process.
"""

import contextlib
import queue
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from ai_quant.litert.model.builder import Builder
from ai_quant.litert.model.constants import Constant
from ai_quant.litert.model.qparams import QParams
from ai_quant.litert.model.writer import model_bytes
from ai_quant.litert.runtime.session import native_errors, quiet
from ai_quant.numerics import kernels

# Of the weights, in one interpreter. They are read for every few rows, so they must stay in the cache.
_STRIP_BYTES = 1 << 21
_has_greeted = False


class PackedMatrix:
    """Gives `rows @ weights.T`, `height` rows at a time. With `is_int8` it rounds both as a dynamic layer does.

    Threads may call it at once. `share` runs a function on the strips of the matrix, perhaps on several cores.
    """

    def __init__(
        self,
        weights: Constant,
        height: int,
        is_int8: bool,
        share: Callable[[Callable[[Any], object], Iterable[Any]], None],
    ) -> None:
        self._outputs = weights.row_count
        self._share = share
        self._strips = []
        for start, stop in weights.row_runs(_STRIP_BYTES if is_int8 else _STRIP_BYTES // 4):
            self._strips.append(_Strip(weights.rows(start, stop), slice(start, stop), height, is_int8))
            weights.release(start, stop)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        result = np.empty((len(rows), self._outputs), np.float32)
        self._share(lambda strip: strip.multiply(rows, result), self._strips)
        return result


class _Strip:
    def __init__(self, weights: np.ndarray, outputs: slice, height: int, is_int8: bool) -> None:
        builder = Builder()
        self._source = builder.input("rows", (height, weights.shape[1]))
        self._result = builder.tensor("result", (height, len(weights)))
        qparams = None
        if is_int8:
            packed, scales = kernels.encode_channels(weights, "int8")
            weights = packed.view(np.int8).reshape(weights.shape)
            qparams = QParams(scales, np.zeros(len(scales), np.int64))
        operands = [self._source, builder.constant("weights", weights, qparams=qparams), None]
        builder.add_op("FULLY_CONNECTED", operands, [self._result])
        builder.end_subgraph({"result": self._result})
        self._model = model_bytes(builder.graph())
        self._outputs = outputs
        self._height = height
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def multiply(self, rows: np.ndarray, result: np.ndarray) -> None:
        try:
            interpreter = self._idle.get_nowait()
        except queue.Empty:
            interpreter = _loaded(self._model)
        for start in range(0, len(rows), self._height):
            part = rows[start : start + self._height]
            interpreter.tensor(self._source)()[: len(part)] = part  # no row depends on those that are left over
            interpreter.invoke()
            result[start : start + len(part), self._outputs] = interpreter.tensor(self._result)()[: len(part)]
        self._idle.put(interpreter)


def _loaded(model: bytes) -> Any:
    """Return an interpreter with packed weights. Only a process's first prints a greeting, so no other waits a turn."""
    global _has_greeted
    with native_errors(), contextlib.nullcontext() if _has_greeted else quiet():
        interpreter = Interpreter(model_content=model, num_threads=1)
        interpreter.allocate_tensors()
    _has_greeted = True
    return interpreter
