"""Make sense of what iterables, datasets and loaders yield. No framework is imported to tell them apart."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ai_quant.data.labels import LABEL
from ai_quant.errors import DataError
from ai_quant.litert.model.graph import Graph, Signature

_ENDLESS = -1  # as the cardinality of a tf.data.Dataset


def items_of(data: Any, name: str) -> Iterable[Any]:
    """Return a dataset as an iterable, or raise if it is none or has no end."""
    if callable(getattr(data, "input_gen", None)):  # a tf.lite.RepresentativeDataset
        data = data.input_gen()
    if callable(getattr(data, "cardinality", None)) and int(data.cardinality()) == _ENDLESS:
        raise DataError(f"{name}: the dataset repeats without end; limit it, as with dataset.take(200)")
    if isinstance(data, Iterable) and not isinstance(data, str | bytes):
        return data
    if not isinstance(data, Iterable) and hasattr(data, "__getitem__") and hasattr(data, "__len__"):  # as in PyTorch
        return (data[index] for index in range(len(data)))
    raise DataError(f"{name}: a {type(data).__name__} holds no samples; give arrays, a path or an iterable")


def is_path(item: Any, graph: Graph) -> bool:
    """Return whether an item names a file. For a model that takes text, text is a sample."""
    inputs = (graph.tensors[tensor] for signature in graph.entry_points for tensor in signature.inputs.values())
    return isinstance(item, os.PathLike) or (isinstance(item, str) and all(t.dtype != "string" for t in inputs))


def names_its_signature(item: Any) -> bool:
    """Return whether an item is `(signature key, {input name: array})`, as a representative dataset may yield."""
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str) and isinstance(item[1], Mapping)


def keys_of(graph: Graph, signature: Signature, name: str) -> tuple[str, ...]:
    """Return the keys that stand for one input, the most exact first."""
    return f"{signature.key}/{name}", name, graph.tensors[signature.inputs[name]].label


def names_an_input(key: Any, graph: Graph) -> bool:
    """Return whether a key stands for an input of any signature, or for a signature as a whole."""
    return bool(key) and any(
        key == signature.key or any(key in keys_of(graph, signature, name) for name in signature.inputs)
        for signature in graph.entry_points
    )


def input_order(graph: Graph, signature: Signature) -> list[str]:
    """Return the inputs in the graph's order, by which TensorFlow's converter feeds a list."""
    places = {tensor: place for place, tensor in enumerate(graph.subgraphs[signature.subgraph].inputs)}
    return sorted(signature.inputs, key=lambda name: places.get(signature.inputs[name], len(places)))


def named(item: Any, inputs: Sequence[str]) -> Mapping[Any, Any]:
    """Key an item by input: a mapping, a list in the order of the inputs, or a lone array.

    What follows the inputs in a list is a loader's labels.
    """
    if isinstance(item, Mapping):
        return item
    if _is_list_of_arrays(item):
        return dict(zip((*inputs, LABEL), item, strict=False))
    if _is_nested(item):
        values = named(item[0], inputs)
        return {**values, LABEL: item[1]} if len(item) > 1 else values
    return {"": item}


def could_be_swapped(item: Any) -> bool:
    """Return whether an item lists two arrays of one shape, so that a wrong order would raise no error."""
    if _is_nested(item):
        return could_be_swapped(item[0])
    if not _is_list_of_arrays(item):
        return False
    shapes = [tuple(part.shape) for part in item if hasattr(part, "shape")]
    return len(set(shapes)) < len(shapes)


def _is_nested(item: Any) -> bool:
    is_list = isinstance(item, list | tuple) and len(item) > 0
    return is_list and (isinstance(item[0], Mapping) or _is_list_of_arrays(item[0]))


def _is_list_of_arrays(item: Any) -> bool:
    return isinstance(item, list | tuple) and len(item) > 0 and len(getattr(item[0], "shape", ())) > 0
