"""One loaded model, fed and read in real values."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, InterpreterWithCustomOps, OpResolverType

from ai_quant.errors import InterpreterError, one_line
from ai_quant.litert.model.calls import Feed
from ai_quant.litert.runtime.kernels import interpreter_options
from ai_quant.litert.runtime.limits import has_allocation_failed, out_of_memory
from ai_quant.litert.runtime.ports import SignatureSpec

_STDERR = 2
_stderr_lock = threading.RLock()


class Session:
    """An interpreter in this process. It carries state from one call to the next."""

    def __init__(
        self,
        model: Path | bytes,
        signatures: Sequence[SignatureSpec],
        xnnpack: bool = True,
        threads: int = 1,
        keep_activations: bool = False,
    ) -> None:
        self.entry_points = {spec.key: spec for spec in signatures}
        # None of these refers to the session, so its memory is freed as soon as it is dropped.
        self._runners: dict[str, Callable[..., Feed] | None] = {}
        self._state: Feed = {}
        self._shapes: list[tuple[int, ...]] | None = None
        self.interpreter = make_interpreter(model, xnnpack, threads, keep_activations)

    def allocate(self) -> None:
        """Prepare every kernel at the model's own shapes, without running it."""
        with native_errors(), quiet():
            self.interpreter.allocate_tensors()

    def run(self, key: str, feed: Feed) -> Feed:
        """Run one sample. A state input that it leaves out gets the last call's output, or zeros."""
        spec = self.entry_points[key]
        outputs = self.run_stored(key, self.to_stored(key, feed))
        real = {name: port.to_real(outputs[name]) for name, port in spec.outputs.items()}
        self._state |= {name: real[output] for name, output in spec.state.items()}
        return real

    def to_stored(self, key: str, feed: Feed) -> Feed:
        """Return every input in its stored type, with the state or zeros for those that `feed` leaves out."""
        stored = {}
        for name, port in self.entry_points[key].inputs.items():
            if name in feed:
                value = feed[name]
            elif name in self._state and self._state[name].shape == port.shape:
                value = self._state[name]
            else:
                value = port.zeros()
            stored[name] = port.to_stored(value)
        return stored

    def run_stored(self, key: str, feed: Feed) -> Feed:
        """Run on stored values, and return stored values."""
        spec = self.entry_points[key]
        # LiteRT logs as it prepares the kernels, in the first call.
        with native_errors(), nullcontext() if key in self._runners else quiet():
            if key not in self._runners:
                signature = key if spec.key_in_file is None else spec.key_in_file
                self._runners[key] = self._runner(spec, signature) if signature else None
            runner = self._runners[key]
            return runner(**feed) if runner else self._call_main(spec, feed)

    def activation(self, subgraph: int, index: int) -> np.ndarray | None:
        """Return a tensor of the last run, or None if it has no data. It may be a view: drop it before the next."""
        try:
            if subgraph == 0:
                return self.interpreter.tensor(index)()
            return self.interpreter.get_tensor(index, subgraph)
        except ValueError:
            return None

    def undelegated_ops(self) -> list[int]:
        """Return the indices of the first subgraph's ops that XNNPACK did not take."""
        # The interpreter lists the file's ops, then one node for each part that a delegate took.
        nodes = self.interpreter._interpreter  # the public details cost ten times as much
        count = op_count = nodes.NumNodes()
        while op_count and nodes.NodeName(op_count - 1) == "DELEGATE":
            op_count -= 1
        producers = {tensor: op for op in range(op_count) for tensor in nodes.NodeOutputs(op).tolist()}
        taken = set()
        for part in range(op_count, count):
            pending = nodes.NodeOutputs(part).tolist()
            borders = set(nodes.NodeInputs(part).tolist())
            while pending:
                tensor = pending.pop()
                op = None if tensor in borders else producers.get(tensor)
                if op is not None and op not in taken:
                    taken.add(op)
                    pending += nodes.NodeInputs(op).tolist()
        return [op for op in range(op_count) if op not in taken]

    def _runner(self, spec: SignatureSpec, signature: str) -> Callable[..., Feed]:
        runner = self.interpreter.get_signature_runner(signature)
        inputs = {details["index"]: name for name, details in runner.get_input_details().items()}
        outputs = {details["index"]: name for name, details in runner.get_output_details().items()}

        def call(**feed: np.ndarray) -> Feed:
            results = runner(**{inputs[spec.inputs[name].index]: value for name, value in feed.items()})
            return {name: port.read(lambda index: results[outputs[index]]) for name, port in spec.outputs.items()}

        return call

    def _call_main(self, spec: SignatureSpec, feed: Feed) -> Feed:
        """Call a model that has no signature, resizing its inputs when their shapes change."""
        interpreter = self.interpreter
        shapes = [value.shape for value in feed.values()]
        if shapes != self._shapes:
            for name, value in feed.items():
                if self._shapes is not None or value.shape != spec.inputs[name].shape:
                    interpreter.resize_tensor_input(spec.inputs[name].index, value.shape)
            interpreter.allocate_tensors()
            self._shapes = shapes
        for name, value in feed.items():
            interpreter.set_tensor(spec.inputs[name].index, value)
        interpreter.invoke()
        return {name: port.read(interpreter.get_tensor) for name, port in spec.outputs.items()}


def make_interpreter(model: Path | bytes, xnnpack: bool, threads: int, keep_activations: bool, **options: Any) -> Any:
    resolver = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    kernels = interpreter_options()
    interpreter_class = InterpreterWithCustomOps if kernels else Interpreter
    source = {"model_path": str(model)} if isinstance(model, Path) else {"model_content": model}
    with native_errors(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*experimental_preserve_all_tensors")
        return interpreter_class(
            **kernels,
            **source,
            **options,
            num_threads=threads,
            experimental_op_resolver_type=resolver,
            experimental_preserve_all_tensors=keep_activations,
        )


@contextmanager
def native_errors() -> Iterator[None]:
    """Turn what LiteRT's bindings raise into an `InterpreterError` of one line."""
    try:
        yield
    except (RuntimeError, ValueError, LookupError, MemoryError) as cause:
        if isinstance(cause, MemoryError) or has_allocation_failed():
            raise out_of_memory() from None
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
    """Give a fork a new lock. One made within `quiet` never leaves it, so its other threads would wait for ever."""
    global _stderr_lock
    _stderr_lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
