"""Pair labels that come apart from a folder with its files, whose subfolders take turns in the stream."""

import os
from typing import Any

import numpy as np

from ai_quant.data.samples import Samples
from ai_quant.errors import DataError
from ai_quant.evaluation.accuracy import read_labels


def paired_labels(samples: Samples, labels: Any) -> Any:
    """Return labels that follow the sorted paths of the files, in the order of the samples. Others stay as they are."""
    places = None if labels is None else samples.file_places()
    if places is None:
        return labels
    if isinstance(labels, str | os.PathLike):
        labels = read_labels(labels)
    elif not isinstance(labels, np.ndarray):
        labels = list(labels)
    if len(labels) != len(places):
        raise DataError(
            f"{samples.name}: it has {len(places):,} files in subfolders, but there are {len(labels):,} labels; "
            "give one for each file, in the order of their paths"
        )
    return labels[places] if isinstance(labels, np.ndarray) else [labels[place] for place in places]
