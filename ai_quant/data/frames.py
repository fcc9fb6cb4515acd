"""Read a data frame, of pandas or of Polars, as a table is read. Neither library is imported."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ai_quant.data import coercion
from ai_quant.data.labels import LABEL, LABEL_COLUMNS
from ai_quant.data.row_numbers import is_row_name, numbers_the_rows
from ai_quant.errors import DataError, listing
from ai_quant.litert.model.graph import Tensor


def with_frames_read(arrays: Mapping[Any, Any], inputs: Mapping[str, Tensor], where: str) -> Mapping[Any, Any]:
    """Return the arrays with a leading frame's features and labels in its place."""
    key, frame = next(iter(arrays.items()), (None, None))
    if frame is None or not hasattr(frame, "columns") or key not in ("", *inputs):
        return arrays
    others = {other: value for other, value in arrays.items() if other != key}
    if len(inputs) != 1:  # its columns are named after the inputs, unless it is itself one of them
        return arrays if others.keys() - {LABEL} else {**{name: frame[name] for name in frame.columns}, **others}
    (tensor,) = inputs.values()
    size = math.prod(coercion.row_shape(tensor))
    names = {name: str(name).strip().lower() for name in frame.columns}
    label = next((name for name, plain in names.items() if plain in LABEL_COLUMNS), None)
    if label is not None and (names[label] != "y" or len(names) != size):
        del names[label]
        others.setdefault(LABEL, frame[label])
    if len(names) > size:
        names = {name: plain for name, plain in names.items() if not is_row_name(plain)}
    for place, (name, plain) in enumerate(names.items()):
        if len(names) == size > 1 and numbers_the_rows(plain, map(str, frame[name]), is_first=not place):
            raise DataError(
                f'{where}: its column "{name}" seems to number the rows, and without it a feature is missing; '
                "add that feature, or pass frame.to_numpy() if the model does take this one"
            )
    try:
        return {key: np.asarray(frame[list(names)], float), **others}
    except (TypeError, ValueError):
        columns = listing(f'"{name}"' for name in names if np.asarray(frame[name]).dtype.kind not in "biuf")
        raise DataError(f"{where}: not every value is a number in {columns}; drop or encode those") from None
