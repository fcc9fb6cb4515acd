"""Load, save and align statistics, as litert-quantizer's module of this name does."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ai_quant.base.files import PathLike
from ai_quant.errors import DataError, suggest
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.source import ModelLike, ModelSource
from ai_quant.litert.ops.table import OPS
from ai_quant.litert.runtime.session import make_interpreter
from ai_quant.pipeline.calibration.statistics import Statistics

SignatureData = Mapping[str, Sequence[str]]  # the names of inputs and outputs, by signature key


class NumpyEncoder(json.JSONEncoder):
    """An encoder for `json.dump` that takes arrays and NumPy's scalars."""

    def default(self, o: Any) -> Any:
        return o.tolist() if isinstance(o, np.ndarray | np.generic) else super().default(o)


def load_calibration_results(file_path: PathLike) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the statistics in a file by tensor name, and its metadata."""
    statistics = Statistics.load(file_path)
    return dict(statistics), dict(statistics.metadata)


class CalibrationQsvAlignmentUtils:
    """Gives one range to inputs and outputs that must share a scale, such as a KV cache in several signatures."""

    def __init__(self, model_path: ModelLike) -> None:
        self._source = ModelSource.open(model_path)
        self._graph = read_model(self._source)

    def align_quant_stats(self, qsv: dict[str, Any], signature_data: SignatureData) -> tuple[np.ndarray, np.ndarray]:
        """Give the named tensors the range that covers them all, and return that range."""
        entries = [qsv[label] for label in self._labels(signature_data) if label in qsv]
        if not entries:
            raise DataError(f"{self._graph.source}: the statistics have none of those tensors; calibrate them first")
        low = np.array([min(np.min(entry["min"]) for entry in entries)])
        high = np.array([max(np.max(entry["max"]) for entry in entries)])
        self.update_quant_stats(qsv, signature_data, low, high)
        return low, high

    def update_quant_stats(
        self, qsv: dict[str, Any], signature_data: SignatureData, min_value: np.ndarray, max_value: np.ndarray
    ) -> None:
        """Give the named tensors this range."""
        for label in self._labels(signature_data):
            qsv[label] = {**qsv.get(label, {}), "min": min_value, "max": max_value}

    @cached_property
    def _signature_runners(self) -> dict[str, Any]:
        """The interpreter's runner of each signature, in which litert-torch looks for the names of a KV cache."""
        interpreter = make_interpreter(self._source.runnable, False, 1, False)
        return {key: interpreter.get_signature_runner(key) for key in interpreter.get_signature_list()}

    def _labels(self, signature_data: SignatureData) -> Iterator[str]:
        signatures = {signature.key: signature for signature in self._graph.entry_points}
        for key, names in signature_data.items():
            if key not in signatures:
                raise DataError(f'{self._graph.source}: it has no signature "{key}"; {suggest(key, signatures)}')
            sides = signatures[key].inputs, signatures[key].outputs
            for name in names:
                tensors = [side[name] for side in sides if name in side]
                if not tensors:
                    fix = suggest(name, [*sides[0], *sides[1]])
                    raise DataError(f'{self._graph.source}: "{key}" has no input or output "{name}"; {fix}')
                for tensor in tensors:
                    yield from (self._graph.tensors[i].label for i in self._with_sources(tensor))

    def _with_sources(self, tensor: int) -> Iterator[int]:
        """Yield a tensor, and those whose values reach it unchanged through ops of one input, as in a RESHAPE."""
        while True:
            yield tensor
            producer = self._graph.producers.get(tensor)
            spec = OPS.get(producer.kind) if producer else None
            sources = spec.shared_inputs(producer) if producer and spec and spec.keeps_values else []
            if len(sources) != 1:
                return
            (tensor,) = sources
