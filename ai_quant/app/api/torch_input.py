"""Convert a PyTorch module for the inputs that its first sample shows."""

import inspect
import itertools
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from ai_quant.data import items
from ai_quant.data.coercion import as_array
from ai_quant.data.labels import LABEL_NAMES
from ai_quant.errors import DataError, QuantizationWarning, listing, one_line
from ai_quant.litert.model import from_torch
from ai_quant.litert.model.source import ModelSource

Inputs = dict[str | int, Any]  # by the name of a parameter of `forward`, or by its position


def converted_with(model: Any, data: Any) -> tuple[Any, Any]:
    """Return a module as a .tflite model with a batch of 1, and data that still starts at its first sample.

    Any other model comes back as it is. So does a module whose data shows no shapes, which `ModelSource` refuses.
    """
    if not from_torch.is_module(model) or data is None or isinstance(data, str | os.PathLike):
        return model, data
    first, data = _first_item(data)
    with from_torch.for_inference(model) as module:
        example = _one_sample(module, _inputs(module, first), is_batch=not _is_dataset(data))
        return ModelSource(from_torch.convert_module(module, *_split(example)), title=from_torch.NAME), data


def _first_item(data: Any) -> tuple[Any, Any]:
    """Return the first item of the data, and the data with that item put back."""
    if hasattr(data, "shape") or isinstance(data, Mapping):
        return data, data
    source = data() if callable(data) else data
    stream = iter(items.items_of(source, "the data"))
    for first in stream:
        return first, itertools.chain([first], stream) if isinstance(data, Iterator) else data
    raise DataError("the data: it holds no sample; give at least one")


def _is_dataset(data: Any) -> bool:
    """Return whether this is a `torch.utils.data.Dataset`, whose items have no batch axis."""
    return any(kind.__name__ == "Dataset" for kind in type(data).__mro__)


def _inputs(module: Any, item: Any) -> Inputs:
    """Return the parts of an item that `forward` takes. The rest are labels."""
    parameters = inspect.signature(module.forward).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [p.name for p in named if p.default is p.empty]
    is_list = isinstance(item, list | tuple) and len(item) > 0
    if is_list and isinstance(item[0], Mapping | list | tuple):  # the inputs, and then the labels
        return _inputs(module, item[0]) if isinstance(item[0], Mapping) else dict(enumerate(item[0]))
    if isinstance(item, Mapping):
        return _by_name(item, [p.name for p in named], required)
    parts = list(item) if is_list else [item]
    count = max(len(required), 1)
    if len(parts) < count:
        raise DataError(f"the data: an item has too few tensors for {listing(required)}; yield one for each")
    if len(named) > count and any(len(getattr(part, "shape", ())) > 1 for part in parts[count:]):
        message = f'the data: "{named[count].name}" is optional, so it is not fed; to feed it, yield dictionaries'
        warnings.warn(message, QuantizationWarning, stacklevel=4)
    return dict(enumerate(parts[:count]))


def _by_name(item: Mapping[Any, Any], parameters: list[str], required: list[str]) -> Inputs:
    found: Inputs = {n: item[n] for n in parameters if n in item and (n in required or n not in LABEL_NAMES)}
    unlabelled = [value for key, value in item.items() if key not in LABEL_NAMES]
    if not found and len(unlabelled) == 1 and len(required) <= 1:
        return {0: unlabelled[0]}
    if not found or not found.keys() >= set(required):
        wanted = listing(required or parameters)
        raise DataError(f"the data: it has {listing(map(str, item))}, but the module takes {wanted}; use those keys")
    return found


def _one_sample(module: Any, inputs: Inputs, is_batch: bool) -> Inputs:
    """Return a batch of one sample on which the module runs. `is_batch` says which reading to try first."""
    import torch

    tensors = {}
    for key, value in inputs.items():
        array = as_array(value, "the data")
        if array.dtype.kind not in "biuf":
            raise DataError(f"the data: its values are {array.dtype}, but a module takes numbers; convert them")
        tensors[key] = array.astype("float32", copy=False) if array.dtype.kind == "f" else array
    causes = []
    for has_batch_axis in (is_batch, not is_batch):
        example = {key: torch.tensor(a[:1] if has_batch_axis and a.ndim else a[None]) for key, a in tensors.items()}
        arguments, keywords = _split(example)
        try:
            module(*arguments, **keywords)
        except Exception as cause:
            causes.append(cause)
        else:
            return example
    message = f"the data: the module fails on its first sample ({one_line(causes[0], 200)}); check its shapes and types"
    raise DataError(message) from causes[0]


def _split(inputs: Inputs) -> tuple[list[Any], dict[str, Any]]:
    arguments = [value for key, value in inputs.items() if isinstance(key, int)]
    return arguments, {key: value for key, value in inputs.items() if isinstance(key, str)}
