"""Run a step of the pipeline that calls the interpreter, so that a crash is an error like any other."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from ai_quant.errors import InterpreterError
from ai_quant.model.calls import Sample
from ai_quant.model.graph import Graph
from ai_quant.runtime.limits import run_seconds
from ai_quant.runtime.worker import Crash, in_child

Result = TypeVar("Result")


def run_isolated(graph: Graph, work: Callable[[Iterator[Sample]], Result], samples: Iterable[Sample]) -> Result:
    """Return `work(samples)`, computed in a child process. `work` runs `graph`, or a form of it, on each sample."""
    weight_bytes = sum(tensor.data.nbytes for tensor in graph.tensors.values() if tensor.data)
    try:
        return in_child(work, samples, run_seconds(any(graph.ops("WHILE")), weight_bytes))
    except Crash as cause:
        fix = "check the model and the samples, or use a recipe that needs no data, such as dynamic_wi8_afp32"
        raise InterpreterError(f"{graph.source}: LiteRT cannot run it to calibrate ({cause}); {fix}") from None
