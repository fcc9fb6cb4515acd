"""Keep a rewritten model's names and metadata true."""

from dataclasses import replace

from ai_quant.model.graph import Graph

# These hold op indices, or one entry per tensor.
STALE_METADATA = ("model_control_dependencies", "OfflineMemoryAllocation")


def make_names_unique(graph: Graph) -> Graph:
    repeated = {t.id: replace(t, name=t.label) for t in graph.tensors.values() if t.name and t.name != t.label}
    return replace(graph, tensors={**graph.tensors, **repeated}) if repeated else graph


def drop_stale_metadata(graph: Graph) -> tuple[Graph, list[str]]:
    """The graph without the metadata that a rewrite makes wrong, and a warning for each entry dropped."""
    kept = tuple(entry for entry in graph.metadata if entry[0] not in STALE_METADATA)
    warnings = [
        f'the metadata "{name}" refers to the old ops and tensors, so it is dropped; make it again if you need it'
        for name, _ in graph.metadata
        if name in STALE_METADATA
    ]
    return replace(graph, metadata=kept), warnings
