"""Name a language model's weights by layer and role, from the module paths that exporters leave in tensor names."""

import re
from collections.abc import Hashable
from typing import NamedTuple

from ai_quant.litert.model.graph import Graph, Op

EMBEDDING, OUTPUT_LAYER = "embedding", "output layer"
_MAX_NAME = 4000  # characters that are searched
# As in "LlamaDecoderLayer_12", "TransformerBlock_3", "layers.12" or "h/3".
_LAYER = re.compile(r"(?:layers?|blocks?|\bh)[_./](\d{1,4})\b", re.IGNORECASE)
_MODULE = re.compile(r"(?:[a-z_0-9]{1,40}\.){0,9}[A-Z][A-Za-z0-9]{0,60}_")  # the class before an attribute's name


class WeightRole(NamedTuple):
    """The place of one weight matrix."""

    layer: int | None
    role: str  # such as "q_proj"

    def __str__(self) -> str:
        return self.role if self.layer is None else f"layer {self.layer} {self.role}"


def weight_roles(graph: Graph) -> dict[int, WeightRole]:
    """Return the role of each layer's and lookup's weights, by op id. Ops that share a buffer get one role."""
    readers: dict[Hashable, list[Op]] = {}
    for op in graph.ops("FULLY_CONNECTED", "EMBEDDING_LOOKUP"):
        weights = graph.constant(op.input(1))
        if weights and op.outputs:
            readers.setdefault(weights.key, []).append(op)
    candidates = [(ops, _candidates(graph, ops)) for ops in readers.values()]
    taken = {found[0] for _, found in candidates if len(found) == 1}
    roles: dict[int, WeightRole] = {}
    for ops, found in candidates:
        if found:
            role = next((candidate for candidate in found if candidate not in taken), found[0])
            roles |= dict.fromkeys((op.id for op in ops), role)
    return roles


def _candidates(graph: Graph, ops: list[Op]) -> list[WeightRole]:
    """Return the roles that a matrix may have. A converter joins the paths of neighbouring ops, in any order."""
    layers = [op for op in ops if op.kind == "FULLY_CONNECTED"]
    if len(layers) < len(ops):
        return [WeightRole(None, f"{EMBEDDING} and {OUTPUT_LAYER}" if layers else EMBEDDING)]
    paths = graph.tensors[layers[0].outputs[0]].name[:_MAX_NAME].split(";")
    depth = max(path.count("/") for path in paths)
    found = []
    for path in dict.fromkeys(paths):
        layer = _LAYER.search(path) if path.count("/") == depth else None
        within = path[layer.end() :].strip("/.") if layer else ""
        if layer and within:
            found.append(WeightRole(int(layer[1]), _MODULE.sub("", within.rpartition("/")[2], count=1)))
    if not found and any(reader.is_boundary for op in layers for reader in graph.consumers(op.outputs[0])):
        return [WeightRole(None, OUTPUT_LAYER)]
    return list(dict.fromkeys(found))
