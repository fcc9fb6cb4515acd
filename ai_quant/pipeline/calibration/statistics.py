"""The true range of each activation, and its file format."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ai_quant.base.files import PathLike, check_destination, parse_json, read_bytes, write_json
from ai_quant.errors import DataError
from ai_quant.numerics.affine import FLOAT_MAX
from ai_quant.pipeline.calibration import hessians
from ai_quant.pipeline.calibration.channel_statistics import ChannelStatisticsByTensor
from ai_quant.pipeline.calibration.histograms import merged_entries

FORMAT, FORMAT_VERSION = "ai_quant.statistics", 1
_PROVENANCE = "ai_quant.provenance"  # a key of the metadata, whose other keys may be a user's
MAX_FILE_BYTES = 1 << 30
Range = tuple[float, float]
StatisticsLike = Mapping[str, Any] | PathLike


@dataclass(frozen=True)
class Provenance:
    """What statistics were made from. Files of the first release, and of litert-quantizer, do not say."""

    weights_id: str | None = None
    is_synthetic: bool = False
    doubts: tuple[str, ...] = ()  # of the samples


@dataclass(frozen=True, eq=False)
class Statistics(Mapping[str, dict[str, Any]]):
    """What calibration has learnt of a model's activations.

    As a mapping it has litert-quantizer's form, `{tensor name: {"min": array, "max": array}}`.
    """

    ranges: Mapping[str, Range] = field(default_factory=dict)  # by tensor label
    sample_count: int = 0
    model_id: str | None = None  # of the whole file, which decides where the weights are not on record
    extras: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, repr=False)  # other keys, by label
    channels: ChannelStatisticsByTensor = field(default_factory=dict, repr=False)  # for equalization; never saved
    inputs: tuple[Path, ...] = field(default=(), repr=False)  # files that `save` must not replace
    metadata: Mapping[str, Any] = field(default_factory=dict, repr=False)  # as in the file that they came from
    provenance: Provenance = field(default_factory=Provenance, repr=False)

    def __getitem__(self, label: str) -> dict[str, Any]:
        if label not in self.ranges:
            return dict(self.extras[label])
        low, high = (np.array([bound], np.float32) for bound in self.ranges[label])
        return {**self.extras.get(label, {}), "min": low, "max": high}

    def __iter__(self) -> Iterator[str]:
        return iter({**self.ranges, **self.extras})

    def __len__(self) -> int:
        return len(self.ranges.keys() | self.extras.keys())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Statistics) and self.ranges == other.ranges

    def _repr_html_(self) -> str:
        from ai_quant.app.report.ranges import ranges_html

        return ranges_html(self.ranges, self.sample_count)

    def merge(self, other: StatisticsLike) -> "Statistics":
        """Return the statistics that one run over both sets of samples would give."""
        other = Statistics.load(other)
        weights_ids = {side.provenance.weights_id for side in (self, other) if side}
        model_ids = {self.model_id, other.model_id} - {None}
        if len(model_ids if None in weights_ids else weights_ids) > 1:
            raise DataError("the statistics to merge come from two different models; calibrate both on one model")
        ranges = dict(self.ranges)
        for label, (low, high) in other.ranges.items():
            known_low, known_high = ranges.get(label, (low, high))
            ranges[label] = min(low, known_low), max(high, known_high)
        count = self.sample_count + other.sample_count
        extras = dict(hessians.merged(self.extras, other.extras))
        for label in self.extras.keys() & other.extras.keys():
            extras[label] = {**extras[label], **merged_entries(self.extras[label], other.extras[label])}
        inputs = (*self.inputs, *other.inputs)
        metadata = {**other.metadata, **self.metadata}
        provenance = Provenance(
            weights_ids.pop() if len(weights_ids) == 1 else None,
            self.provenance.is_synthetic or other.provenance.is_synthetic,
            tuple(dict.fromkeys(self.provenance.doubts + other.provenance.doubts)),
        )
        model_id = self.model_id or other.model_id
        return Statistics(ranges, count, model_id, extras, inputs=inputs, metadata=metadata, provenance=provenance)

    def with_ranges(self, ranges: Mapping[str, Range]) -> "Statistics":
        """Return a copy in which these ranges replace the known ones."""
        return replace(self, ranges={**self.ranges, **ranges})

    def updated(self, other: "Statistics") -> "Statistics":
        """Return a copy that also has all that `other` knows of further tensors."""
        channels = {**self.channels, **other.channels}
        return replace(self.with_ranges(other.ranges), extras={**self.extras, **other.extras}, channels=channels)

    def with_extras(self, other: "Statistics") -> "Statistics":
        """Return a copy that also has the Hessians and histograms of `other`."""
        return replace(self, extras=hessians.merged(self.extras, other.extras))

    def save(self, path: PathLike, metadata: Mapping[str, Any] | None = None, overwrite: bool = False) -> None:
        """Write JSON that litert-quantizer loads too. Large Hessians go to a file beside it."""
        check_destination(path, overwrite, self.inputs)
        entries = replace(self, extras=hessians.moved_beside(self.extras, path, overwrite)).items()
        tensors = {label: {key: np.asarray(v).tolist() for key, v in entry.items()} for label, entry in entries}
        details = {"num_samples_calibrated": self.sample_count, "model_id": self.model_id, **(metadata or {})}
        details[_PROVENANCE] = asdict(self.provenance)
        write_json(
            path, {"format": FORMAT, "version": FORMAT_VERSION, "model_qsvs": tensors, "metadata": details}, overwrite
        )

    @classmethod
    def load(cls, source: StatisticsLike) -> "Statistics":
        """Read a file that ai_quant or litert-quantizer saved, or take litert-quantizer's dictionary."""
        if isinstance(source, Statistics):
            return source
        if not isinstance(source, str | os.PathLike):
            return _parse(source, "the statistics")
        content = read_bytes(source, DataError, MAX_FILE_BYTES)  # a program wrote it, so `json` can decode it
        return _parse(parse_json(content, source, DataError), str(source))


def _parse(content: Any, where: str) -> Statistics:
    fix = "make them with `ai-quant calibrate`"
    metadata: Any = {}
    if isinstance(content, Mapping) and "model_qsvs" in content:
        if content.get("version", FORMAT_VERSION) != FORMAT_VERSION:
            raise DataError(f"{where}: format version {content['version']} is unknown; upgrade ai_quant")
        metadata = content.get("metadata") or {}
        content = content["model_qsvs"]
    if not isinstance(metadata, Mapping) or not isinstance(content, Mapping):
        raise DataError(f"{where}: not calibration statistics; {fix}")
    ranges = {}
    extras = {}
    for label, entry in content.items():
        if not isinstance(entry, Mapping):
            raise DataError(f'{where}: not calibration statistics, as "{label}" has no min and max; {fix}')
        if others := {key: value for key, value in entry.items() if key not in ("min", "max")}:
            extras[label] = others
        if "min" in entry or "max" in entry:
            bounds = _parse_range(entry)
            if bounds is None:
                raise DataError(f'{where}: the min and max of "{label}" are missing, NaN or reversed; {fix}')
            ranges[label] = bounds
    count = metadata.get("num_samples_calibrated")
    model_id = metadata.get("model_id")
    return Statistics(
        ranges,
        sample_count=count if isinstance(count, int) else 0,
        model_id=str(model_id) if model_id else None,
        extras=hessians.checked(extras, where),
        metadata=metadata,
        provenance=_parse_provenance(metadata.get(_PROVENANCE)),
    )


def _parse_provenance(record: Any) -> Provenance:
    if not isinstance(record, Mapping):
        return Provenance()
    weights_id, doubts = record.get("weights_id"), record.get("doubts")
    return Provenance(
        str(weights_id) if weights_id else None,
        bool(record.get("is_synthetic")),
        tuple(map(str, doubts)) if isinstance(doubts, list) else (),
    )


def _parse_range(entry: Mapping[str, Any]) -> Range | None:
    """Return the range that an entry's min and max span, which may be arrays, or None if they are not valid."""
    try:
        low = float(np.min(np.asarray(entry["min"], float)))
        high = float(np.max(np.asarray(entry["max"], float)))
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    return finite_range(low, high) if low <= high else None


def finite_range(low: float, high: float) -> Range:
    """Return the range with float32's extremes in the place of infinities, which JSON cannot hold."""
    return min(max(low, -FLOAT_MAX), FLOAT_MAX), min(max(high, -FLOAT_MAX), FLOAT_MAX)
