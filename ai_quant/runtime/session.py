"""One loaded model, fed and read in real values."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, InterpreterWithCustomOps, OpResolverType

from ai_quant.errors import InterpreterError, one_line
from ai_quant.model.calls import Feed
from ai_quant.runtime.kernels import interpreter_options
from ai_quant.runtime.ports import SignatureSpec

_STDERR = 2
_stderr_lock = threading.RLock()


class Session:
    def __init__(
        self,
        model: Path | bytes,
        entries: Sequence[SignatureSpec],
        xnnpack: bool = True,
        threads: int = 1,
        keep_activations: bool = False,
    ) -> None:
        self.entries = {entry.key: entry for entry in entries}
        self._calls: dict[str, Callable[..., Feed]] = {}
        self._state: Feed = {}
        self._shapes: list[tuple[int, ...]] | None = None
        self.interpreter = make_interpreter(model, xnnpack, threads, keep_activations)

    def allocate(self) -> None:
        """Prepare every kernel at the model's own shapes, without running it."""
        with native_errors(), quiet():
            self.interpreter.allocate_tensors()

    def run(self, key: str, feed: Feed) -> Feed:
        """Run one sample. A state input that it leaves out gets the last call's output, or zeros."""
        entry = self.entries[key]
        outputs = self.run_stored(key, self.to_stored(key, feed))
        real = {name: port.to_real(outputs[name]) for name, port in entry.outputs.items()}
        self._state |= {name: real[output] for name, output in entry.state.items()}
        return real

    def to_stored(self, key: str, feed: Feed) -> Feed:
        stored = {}
        for name, port in self.entries[key].inputs.items():
            value = feed.get(name, self._state.get(name))
            is_usable = value is not None and (name in feed or value.shape == port.shape)
            stored[name] = port.to_stored(value if value is not None and is_usable else port.zeros())
        return stored

    def run_stored(self, key: str, feed: Feed) -> Feed:
        with native_errors():
            if key in self._calls:
                return self._calls[key](**feed)
            with quiet():
                entry = self.entries[key]
                signature = key if entry.key_in_file is None else entry.key_in_file
                self._calls[key] = self._runner(entry, signature) if signature else partial(self._call_main, entry)
                return self._calls[key](**feed)

    def activation(self, subgraph: int, index: int) -> np.ndarray | None:
        """A tensor of the last run, or None if it has no data. Drop it before the next run: it may be a view."""
        try:
            if subgraph == 0:
                return self.interpreter.tensor(index)()
            return self.interpreter.get_tensor(index, subgraph)
        except ValueError:
            return None

    def undelegated_ops(self) -> list[int]:
        """The indices of the first subgraph's ops that XNNPACK did not take."""
        # The interpreter lists the file's ops, then one node for each part that a delegate took.
        nodes = self.interpreter._interpreter  # the public details cost ten times as much
        count = op_count = nodes.NumNodes()
        while op_count and nodes.NodeName(op_count - 1) == "DELEGATE":
            op_count -= 1
        producers = {tensor: op for op in range(op_count) for tensor in nodes.NodeOutputs(op).tolist()}
        taken = set()
        for part in range(op_count, count):
            pending, borders = nodes.NodeOutputs(part).tolist(), set(nodes.NodeInputs(part).tolist())
            while pending:
                op = None if (tensor := pending.pop()) in borders else producers.get(tensor)
                if op is not None and op not in taken:
                    taken.add(op)
                    pending += nodes.NodeInputs(op).tolist()
        return [op for op in range(op_count) if op not in taken]

    def _runner(self, entry: SignatureSpec, signature: str) -> Callable[..., Feed]:
        runner = self.interpreter.get_signature_runner(signature)
        sides = runner.get_input_details(), runner.get_output_details()
        inputs, outputs = ({details["index"]: name for name, details in side.items()} for side in sides)

        def call(**feed: np.ndarray) -> Feed:
            results = runner(**{inputs[entry.inputs[name].index]: value for name, value in feed.items()})
            return {name: results[outputs[port.index]] for name, port in entry.outputs.items()}

        return call

    def _call_main(self, entry: SignatureSpec, /, **feed: np.ndarray) -> Feed:
        interpreter = self.interpreter
        shapes = [value.shape for value in feed.values()]
        if shapes != self._shapes:
            for name, value in feed.items():
                if self._shapes is not None or value.shape != entry.inputs[name].shape:
                    interpreter.resize_tensor_input(entry.inputs[name].index, value.shape)
            interpreter.allocate_tensors()
            self._shapes = shapes
        for name, value in feed.items():
            interpreter.set_tensor(entry.inputs[name].index, value)
        interpreter.invoke()
        return {name: interpreter.get_tensor(port.index) for name, port in entry.outputs.items()}


def make_interpreter(model: Path | bytes, xnnpack: bool, threads: int, keep_activations: bool) -> Any:
    resolver = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    kernels = interpreter_options()
    with native_errors(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*experimental_preserve_all_tensors")
        return (InterpreterWithCustomOps if kernels else Interpreter)(
            **kernels,
            **{"model_path": str(model)} if isinstance(model, Path) else {"model_content": model},
            num_threads=threads,
            experimental_op_resolver_type=resolver,
            experimental_preserve_all_tensors=keep_activations,
        )


@contextmanager
def native_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, LookupError, MemoryError) as cause:
        raise InterpreterError(one_line(cause) or "the interpreter gave no reason") from None


@contextmanager
def quiet() -> Iterator[None]:
    """Hide what LiteRT logs to the process's standard error. Its exceptions repeat what matters."""
    with _stderr_lock, open(os.devnull, "wb") as nowhere:
        saved = os.dup(_STDERR)
        try:
            os.dup2(nowhere.fileno(), _STDERR)
            yield
        finally:
            os.dup2(saved, _STDERR)
            os.close(saved)


def _renew_lock() -> None:
    """A fork made within `quiet` never leaves it, and its other threads would wait for ever."""
    global _stderr_lock
    _stderr_lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
