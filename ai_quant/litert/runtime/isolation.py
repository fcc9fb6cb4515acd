"""Run a step of the pipeline that calls the interpreter, so that a crash or an endless loop is an error."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from ai_quant.base.children import can_fork
from ai_quant.base.scratch import scratch_folder
from ai_quant.errors import InterpreterError
from ai_quant.litert.model.calls import Sample
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.model.writer import save_model
from ai_quant.litert.runtime.limits import run_seconds
from ai_quant.litert.runtime.model_process import ModelHost, RunRequest
from ai_quant.litert.runtime.ports import signature_specs
from ai_quant.litert.runtime.worker import in_child, worker

Result = TypeVar("Result")


def run_isolated(graph: Graph, work: Callable[[Iterator[Sample]], Result], samples: Iterable[Sample]) -> Result:
    """Return `work(samples)`, computed in a child process. `work` runs `graph`, or a form of it, on each sample."""
    try:
        return in_child(work, ending_in_time(graph, samples), _seconds(graph))
    except InterpreterError as cause:
        raise cannot_calibrate(graph, cause) from None


def ending_in_time(graph: Graph, samples: Iterable[Sample]) -> Iterable[Sample]:
    """Return the samples, for work that must not hang in a loop of the model.

    Without forks that work runs in this process, where nothing can stop it. So a spawned child tries each sample first.
    """
    if can_fork() or not any(graph.ops("WHILE")):
        return samples
    return _tried_in_child(graph, samples)


def _tried_in_child(graph: Graph, samples: Iterable[Sample]) -> Iterator[Sample]:
    with scratch_folder() as folder:
        save_model(graph, folder / "model.tflite")
        with worker(ModelHost, _seconds(graph), RunRequest(folder / "model.tflite", signature_specs(graph))) as child:
            for sample in samples:
                try:
                    child.call("run", *sample)
                except InterpreterError as cause:
                    raise cannot_calibrate(graph, cause) from None
                yield sample


def _seconds(graph: Graph) -> float:
    weight_bytes = sum(tensor.data.nbytes for tensor in graph.tensors.values() if tensor.data)
    return run_seconds(any(graph.ops("WHILE")), weight_bytes)


def cannot_calibrate(graph: Graph, cause: InterpreterError) -> InterpreterError:
    fix = "check the model and the samples, or use a recipe that needs no data, such as dynamic_wi8_afp32"
    return cause.reworded(f"{graph.source}: LiteRT cannot run it to calibrate ({cause.reason}); {fix}")
