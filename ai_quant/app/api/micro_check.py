"""Run a written model in TFLite Micro, for its values and its true arena."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ai_quant.base.scratch import scratch_folder
from ai_quant.errors import TargetError
from ai_quant.evaluation.evaluator import Original
from ai_quant.litert.model.calls import Feed, Sample
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.runtime.model_process import RunRequest
from ai_quant.litert.runtime.ports import Port
from ai_quant.litert.runtime.recording import record_all
from ai_quant.litert.targets.compilers import Compilation, CompilerUnavailableError
from ai_quant.litert.targets.micro.arena import arena_bytes
from ai_quant.litert.targets.micro.op_memory import CMSIS_NN, REFERENCE
from ai_quant.litert.targets.micro_runner import TITLE, run_in_micro
from ai_quant.litert.targets.target import Target

_MOST_SAMPLES = 8
# The runtimes round differently, so a fault is an error of this many times LiteRT's, and this share of the signal.
_WORST_RATIO = 10.0
_WORST_SHARE = 0.1


def check_in_micro(
    target: Target, original: Original, request: RunRequest, graph: Graph, path: Path, samples: Sequence[Sample]
) -> dict[str, Compilation | str]:
    """Return, by device, the true arena or why the interpreter did not run. Raise if the model fails there."""
    devices = [device for device in target.devices if device.arena in (REFERENCE, CMSIS_NN)]
    if not devices:
        return {}
    main = graph.subgraphs[0]
    spec = request.signatures[0]
    ports = {main.tensors[port.index]: (name, port) for name, port in spec.inputs.items()}
    can_feed = graph.entry_points[0].subgraph == 0 and ports.keys() == set(main.inputs) and not spec.state
    feeds = [feed for key, feed in samples if can_feed and key == spec.key and _fits(spec.inputs, feed)][:_MOST_SAMPLES]
    inputs = [
        np.stack([port.to_stored(feed[name]).reshape(port.shape) for feed in feeds])
        for name, port in (ports[i] for i in main.inputs if feeds)
    ]
    try:
        with scratch_folder() as folder:
            ran = run_in_micro(path, inputs, len(main.outputs), folder)
    except CompilerUnavailableError as cause:
        return {device.name: f"{TITLE} {cause}" for device in devices}
    fault = ran.error and f"fails on the result ({ran.error})"
    if ran.outputs and (name := _wrong_output(original, request, graph, [(spec.key, f) for f in feeds], ran.outputs)):
        fault = f'gives other values than LiteRT for the output "{name}"'
    if fault:
        raise TargetError(
            f"{original.source.name}: {TITLE} {fault}, although the rules of {devices[0].name} allow it, so nothing "
            "was written; change the recipe, or leave the op float with a no_quantize rule"
        )
    # The package has the reference kernels, so what others need beyond those is estimated.
    plain = arena_bytes(graph, REFERENCE) or 0
    return {
        device.name: Compilation(arena_bytes=ran.arena_bytes + (arena_bytes(graph, device.arena or "") or 0) - plain)
        for device in devices
    }


def _fits(ports: Mapping[str, Port], feed: Feed) -> bool:
    """Tell whether a sample has the shapes in the file, as TFLite Micro resizes nothing."""
    return all(name in feed and feed[name].size == np.prod(port.shape) for name, port in ports.items())


def _wrong_output(
    original: Original, request: RunRequest, graph: Graph, samples: Sequence[Sample], stored: Sequence[np.ndarray]
) -> str | None:
    """Return the name of an output that is far further from float in TFLite Micro than in LiteRT."""
    recordings = record_all([original.request(False), replace(request, xnnpack=False)], samples)
    if any(recording.error for recording in recordings):
        return None
    main = graph.subgraphs[0]
    for name, port in request.signatures[0].outputs.items():
        if main.tensors[port.index] not in main.outputs or not (port.scale or port.dtype == "float32"):
            continue
        rows = [dict(zip(map(main.tensors.index, main.outputs), row, strict=True)) for row in zip(*stored, strict=True)]
        actual = np.concatenate([port.to_real(port.read(row.__getitem__)).ravel() for row in rows])
        expected, in_litert = (
            np.concatenate([outputs[name].ravel() for _, outputs in own.outputs()], dtype=np.float64)
            for own in recordings
        )
        if expected.shape != actual.shape:
            return name
        error, litert_error = (np.sum((values - expected) ** 2) for values in (actual, in_litert))
        if error > max(_WORST_RATIO * litert_error, _WORST_SHARE * np.sum(expected**2)):
            return name
    return None
