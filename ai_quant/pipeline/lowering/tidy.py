"""Keep a rewritten model's names and metadata true."""

from dataclasses import replace

import numpy as np

from ai_quant.litert.model.constants import InMemory
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.targets.placement import Kernels, runtime_need

# These hold op indices, or one entry per tensor.
STALE_METADATA = ("model_control_dependencies", "OfflineMemoryAllocation")
MIN_RUNTIME_VERSION = "min_runtime_version"
_VERSION_BYTES = 16  # LiteRT's converter pads the entry with NULs to this length


def make_names_unique(graph: Graph) -> Graph:
    """Return the graph with each repeated tensor name replaced by the tensor's unique label."""
    repeated = {t.id: replace(t, name=t.label) for t in graph.tensors.values() if t.name and t.name != t.label}
    return replace(graph, tensors={**graph.tensors, **repeated}) if repeated else graph


def drop_stale_metadata(graph: Graph) -> Graph:
    """Return the graph without the metadata that a rewrite makes wrong."""
    return replace(graph, metadata=tuple(entry for entry in graph.metadata if entry[0] not in STALE_METADATA))


def with_min_runtime_version(graph: Graph, always: bool) -> Graph:
    """Return the graph with the TFLite number that it needs in its metadata. Only `always` adds a missing entry."""
    has_entry = any(name == MIN_RUNTIME_VERSION for name, _ in graph.metadata)
    release = runtime_need(Kernels(graph)).release if has_entry or always else None
    if release is None:
        return graph
    major, minor = release.first_tflite
    data = InMemory(np.frombuffer(f"{major}.{minor}.0".encode().ljust(_VERSION_BYTES, b"\0"), np.uint8))
    entries = tuple((name, data if name == MIN_RUNTIME_VERSION else old) for name, old in graph.metadata)
    return replace(graph, metadata=entries if has_entry else (*entries, (MIN_RUNTIME_VERSION, data)))


def stale_metadata_warnings(original: Graph) -> list[str]:
    """Return a warning for each entry that `drop_stale_metadata` takes from this model."""
    return [
        f'the metadata "{name}" refers to the old ops and tensors, so it is dropped; make it again if you need it'
        for name, _ in original.metadata
        if name in STALE_METADATA
    ]
