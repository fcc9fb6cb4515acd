"""Tell, from the keys and the shapes of a user's arrays, which input of which signature each one feeds."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ai_quant.data import coercion, items
from ai_quant.data.items import keys_of, names_an_input
from ai_quant.data.labels import split_labels
from ai_quant.data.sources.base import SPLITS, Wanted
from ai_quant.errors import DataError, listing, suggest
from ai_quant.litert.model.graph import Signature, Tensor

Arrays = Mapping[Any, Any]

_USUAL_NAMES = ("x", "data", "features", "image", "images", "input", "inputs", "samples")
_SPLIT = "|".join(sorted(SPLITS))
_SPLIT_IN_KEY = re.compile(rf"^({_SPLIT})(?:[_. -]|(?=[xy]?$))|(?:[_. -]|(?<=^[xy]))({_SPLIT})$", re.IGNORECASE)


class Keys:
    """The keys under which a model takes arrays. `where` names the data in messages."""

    def __init__(self, wanted: Wanted, where: str) -> None:
        self._wanted = wanted
        self._graph = wanted.graph
        self._where = where

    def is_one_item(self, data: Any) -> bool:
        """Return whether a list holds all the samples side by side, as (X, y) does, and not batch after batch."""
        most = max(len(signature.inputs) for signature in self._wanted.signatures) + 1
        if not isinstance(data, list | tuple) or not 1 < len(data) <= most or not _is_array(data[-1]):
            return False
        inputs = [list(self._wanted.inputs(signature).values()) for signature in self._wanted.signatures]
        lone = [own[0] for own in inputs if len(own) == 1]
        if not lone:
            return True  # as no bare array is a sample
        first, last = _shape_of(data[0]), _shape_of(data[-1])
        could_be_samples = any(coercion.holds_samples(last, tensor) for tensor in lone)
        if not hasattr(data[0], "shape"):
            return isinstance(data[0], Mapping) and not could_be_samples
        if first[:1] != last[:1] or any(coercion.coerced_shape(first, tensor) is not None for tensor in lone):
            return False
        if isinstance(data, list):
            return len(last) == 1 and not could_be_samples
        if could_be_samples:
            self._wanted.warn("its second array is taken for targets; if it holds samples too, pass a list of the two")
        return True

    def parts(self, arrays: Arrays) -> list[Arrays]:
        """Return the sets of samples among the arrays: usually one, but x_train and x_test are two."""
        if not arrays or any(names_an_input(key, self._graph) for key in arrays):
            return [arrays]
        has_one_input = all(len(self._wanted.inputs(signature)) == 1 for signature in self._wanted.signatures)
        shapes = {_shape_of(value) for value in arrays.values()}
        if _is_positional(arrays) and has_one_input and len(arrays) > 2 and len(shapes) == 1:
            return [{"": value} for value in arrays.values()]  # as from numpy.savez(file, *samples)
        largest = max(arrays, key=lambda key: math.prod(_shape_of(arrays[key])))
        if not _SPLIT_IN_KEY.search(str(largest)):
            return [arrays]
        by_split: dict[str, dict[str, Any]] = {}
        for key, value in arrays.items():
            if found := _SPLIT_IN_KEY.search(str(key)):
                by_split.setdefault(found[1] or found[2], {})[_SPLIT_IN_KEY.sub("", key, count=1)] = value
        if len(by_split) > 1:
            names = listing(f'"{name}"' for name in by_split)
            self._wanted.warn(f"{names} are read as parts of one data set; to use only one, save it alone")
        return list(by_split.values())

    def by_input(self, arrays: Arrays, signature: Signature) -> tuple[dict[str, Any], Any]:
        """Return a signature's arrays under the names of its inputs, and their labels or None."""
        arrays, labels = split_labels(arrays, [key for key in arrays if names_an_input(key, self._graph)])
        needed = self._wanted.inputs(signature)
        found = {}
        for name in signature.inputs:
            present = [key for key in keys_of(self._graph, signature, name) if key in arrays]
            if present:
                found[name] = arrays[present[0]]
        if len(needed) == 1 and not found and signature.key and signature.key in arrays:
            return dict.fromkeys(needed, arrays[signature.key]), labels
        # Data that names any input says whose each array is, so no other signature may take one by its shape.
        if arrays and not any(names_an_input(key, self._graph) for key in arrays):
            if len(needed) == 1:
                ((name, tensor),) = needed.items()
                key, unnamed_labels = self._choose(arrays, name, tensor)
                return {name: arrays[key]}, unnamed_labels if labels is None else labels
            if _is_positional(arrays) and len(arrays) - len(needed) in (0, 1):
                return self.by_input(self.listed(list(arrays.values()), signature), signature)
        missing = [name for name in needed if name not in found]
        if missing:
            has = listing((f'"{key}"' for key in arrays if key), 8) or ("one unnamed array" if arrays else "none")
            raise DataError(
                f'{self._where}: no array for the input "{missing[0]}" (it has {has}); key them by input name'
            )
        return found, labels

    def listed(self, item: Any, signature: Signature) -> Arrays:
        """Key an item, which may list its arrays in the order of the inputs."""
        order = items.input_order(self._graph, signature)
        if len(self._wanted.inputs(signature)) > 1 and items.could_be_swapped(item):
            self._wanted.warn(
                f"its unnamed arrays feed the inputs in the model's order ({listing(order, 8)}); "
                "to be sure, key them by input name"
            )
        return items.named(item, order)

    def refuse_unknown_signatures(self, arrays: Arrays) -> None:
        """Raise for a key SIGNATURE/INPUT whose signature the model lacks, as it might pass for any name."""
        signatures = self._graph.entry_points
        for key in arrays if len(signatures) > 1 else ():
            prefix, slash, name = str(key).partition("/")
            is_input = any(name in signature.inputs for signature in signatures)
            if slash and is_input and not names_an_input(key, self._graph):
                fix = suggest(key, (f"{s.key}/{own}" for s in signatures for own in s.inputs))
                raise DataError(f'{self._where}: the model has no signature "{prefix}" with an input "{name}"; {fix}')

    def _choose(self, arrays: Arrays, name: str, tensor: Tensor) -> tuple[Any, Any]:
        """Return the key of the array for a lone input, and the labels if they came beside it without a name."""
        if len(arrays) == 1:
            return next(iter(arrays)), None
        is_pair = _is_positional(arrays) and len(arrays) == 2
        fitting = [key for key, value in arrays.items() if coercion.holds_samples(_shape_of(value), tensor)]
        chosen = fitting or list(arrays)
        if len(chosen) > 1:
            chosen = chosen[:1] if is_pair else [key for key in chosen if str(key).lower() in _USUAL_NAMES]
        if len(chosen) != 1:
            shown = listing((f'"{key}" {list(_shape_of(arrays[key]))}' for key in fitting or arrays), 8)
            problem = "several arrays could feed" if fitting else "no array has the shape of"
            raise DataError(f'{self._where}: {problem} the input "{name}" ({shown}); give the right one that name')
        (key,) = chosen
        if len(fitting) > 1:
            others = listing(f'"{other}"' for other in fitting if other != key)
            self._wanted.warn(f'"{key}" feeds the input, though {others} could too; name the right one "{name}"')
        return key, next(value for other, value in arrays.items() if other != key) if is_pair else None


def is_addressed_to(arrays: Any, signature: Signature) -> bool:
    """Return whether some array is for this signature alone."""
    own = {signature.key, *(f"{signature.key}/{name}" for name in signature.inputs)}
    return isinstance(arrays, Mapping) and bool(signature.key) and not own.isdisjoint(arrays)


def _is_positional(arrays: Arrays) -> bool:
    """Return whether the keys are those that `numpy.savez` gives to arrays without a name."""
    return list(arrays) == [f"arr_{number}" for number in range(len(arrays))]


def _is_array(value: Any) -> bool:
    """Return whether a value is one array, or a flat list of numbers or names."""
    return hasattr(value, "shape") or (isinstance(value, list) and bool(value) and np.isscalar(value[0]))


def _shape_of(value: Any) -> tuple[int, ...]:
    if hasattr(value, "shape"):
        return tuple(value.shape)
    return (len(value), *_shape_of(value[0])) if isinstance(value, list | tuple) and value else ()
