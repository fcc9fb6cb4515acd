"""A model as a program calls it: by signature and in real values, while LiteRT runs it in a child process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ai_quant.data import coercion
from ai_quant.errors import DataError, suggest
from ai_quant.evaluation.evaluator import Original
from ai_quant.litert.model.calls import Feed
from ai_quant.litert.model.graph import Tensor
from ai_quant.litert.runtime.model_process import ModelProcess, RunRequest, running


class Model:
    """An input that a call leaves out keeps its last value, and state gets the output that feeds it.

    `observe` sees all the inputs of each call. An input that has not changed is the same array again.
    """

    def __init__(self, original: Original, process: ModelProcess) -> None:
        self.observe: Callable[[str, Feed], None] | None = None
        self._original = original
        self._process = process
        self._specs = {spec.key: spec for spec in process.request.signatures}
        self._inputs: dict[str, Feed] = {key: {} for key in self._specs}
        self._state: Feed = {}

    def reset(self) -> None:
        """Start the state from zeros again."""
        self._state = {}

    def __call__(self, signature: str, /, **inputs: Any) -> Feed:
        return self._call(signature, inputs, None)

    def output(self, signature: str, name: str, inputs: Feed) -> np.ndarray:
        """Return one output of a call. Unless the call is observed, its caches stay in the child process."""
        return self._call(signature, inputs, None if self.observe else [name])[name]

    def _call(self, signature: str, inputs: Feed, wanted: list[str] | None) -> Feed:
        graph = self._original.graph
        if signature not in self._specs:
            raise DataError(f'{graph.source}: it has no signature "{signature}"; {suggest(signature, self._specs)}')
        spec, last = self._specs[signature], self._inputs[signature]
        ids = next(own.inputs for own in graph.entry_points if own.key == signature)
        where = f'{graph.source}, signature "{signature}"'
        changed = {name: spec.inputs[name].zeros() for name in spec.state if name not in self._state}
        for name, value in inputs.items():
            if name not in ids:
                raise DataError(f'{where}: it has no input "{name}"; {suggest(name, ids)}')
            if name in spec.state or name not in last or not np.array_equal(value, last[name]):
                changed[name] = _coerced(value, graph.tensors[ids[name]], f'{where}, input "{name}"')
        feed = last | {name: self._state[name] for name in spec.state if name not in changed} | changed
        if missing := [name for name in ids if name not in feed]:
            raise DataError(f'{where}: the call has no input "{missing[0]}"; pass it')
        self._inputs[signature] = feed
        if self.observe:
            self.observe(signature, feed)
        outputs: Feed = self._process.start("run_changed", signature, changed, wanted)()
        self._state |= {name: feed[name] if wanted else outputs[output].copy() for name, output in spec.state.items()}
        return outputs


@contextmanager
def loaded(original: Original, request: RunRequest | None = None) -> Iterator[Model]:
    """Hold the float model within a block, or the form of it that `request` runs."""
    with running(request or original.request(), original.source.size) as process:
        yield Model(original, process)


def _coerced(value: Any, tensor: Tensor, where: str) -> np.ndarray:
    array = coercion.as_array(value, where)
    shape = coercion.coerced_shape(array.shape, tensor)
    if shape is None:
        raise coercion.shape_error(array.shape, tensor, where)
    return coercion.coerced_values(array, tensor, where).reshape(shape)
