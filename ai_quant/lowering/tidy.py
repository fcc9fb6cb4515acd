"""Keep a rewritten model's names and metadata true."""

from dataclasses import replace

from ai_quant.model.graph import Graph

# These hold op indices, or one entry per tensor.
STALE_METADATA = ("model_control_dependencies", "OfflineMemoryAllocation")


def make_names_unique(graph: Graph) -> Graph:
    """Return the graph with each repeated tensor name replaced by the tensor's unique label."""
    repeated = {t.id: replace(t, name=t.label) for t in graph.tensors.values() if t.name and t.name != t.label}
    return replace(graph, tensors={**graph.tensors, **repeated}) if repeated else graph


def drop_stale_metadata(graph: Graph) -> Graph:
    """Return the graph without the metadata that a rewrite makes wrong."""
    return replace(graph, metadata=tuple(entry for entry in graph.metadata if entry[0] not in STALE_METADATA))


def stale_metadata_warnings(original: Graph) -> list[str]:
    """Return a warning for each entry that `drop_stale_metadata` takes from this model."""
    return [
        f'the metadata "{name}" refers to the old ops and tensors, so it is dropped; make it again if you need it'
        for name, _ in original.metadata
        if name in STALE_METADATA
    ]
