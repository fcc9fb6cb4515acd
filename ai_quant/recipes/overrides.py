"""Read per-tensor overrides from JSON: inline, or from files such as the one that `export_scales` writes."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ai_quant.base.fields import Fields, listed, plain, shown
from ai_quant.base.jsonc import read_json
from ai_quant.errors import RecipeError
from ai_quant.recipes.quant_spec import QuantSpec, parse_quant_spec

SCALES_FORMAT = "ai_quant.scales"
SCALES_VERSION = 1
MAX_SCALES_BYTES = 1 << 30


@dataclass(frozen=True, eq=False)
class Conversion:
    """A second quantization of a tensor, for some of its consumers."""

    quant_spec: QuantSpec
    consumers: tuple[str, ...]  # each named by one of its outputs, or "OUTPUT"; none stands for all


@dataclass(frozen=True)
class Override:
    """What a user has set for one tensor, with the JSON that it was read from."""

    given: Mapping[str, Any]
    quant_spec: QuantSpec = field(compare=False)
    conversions: tuple[Conversion, ...] = field(compare=False)

    def to_json(self) -> Any:
        return plain(self.given)


def parse_overrides(fields: Fields, key: str, folder: Path | None) -> dict[str, Override]:
    """Read the setting `overrides`: an object keyed by tensor name, the path of a file with one, or a list of those."""
    given = fields.get(key)
    overrides: dict[str, Override] = {}
    for part in listed(given):
        tensors = _tensors(part, fields.where(key), folder)
        for name in tensors.values:
            override = _override(Fields(tensors.values[name], f"{tensors.where()}, {shown(name)}"))
            earlier = overrides.setdefault(str(name), override)
            if earlier.to_json() != override.to_json():
                raise override.quant_spec.error(f"it contradicts {earlier.quant_spec.where}; keep one")
    return overrides


def _tensors(part: Any, where: str, folder: Path | None) -> Fields:
    """Return the object that is keyed by tensor name, from inline JSON, a file, or exported scales."""
    if isinstance(part, str | os.PathLike):
        path = (folder or Path()) / part
        part = read_json(path, MAX_SCALES_BYTES)
        where = str(path)
    fields = Fields(part, where)
    if fields.values.get("format") != SCALES_FORMAT:
        return fields
    fields.check_version(SCALES_VERSION)
    if fields.get("equalized", bool, False):
        raise RecipeError(
            f"{where}: its scales are for weights that recovery has equalized, so they do not fit the float model; "
            "export them under --recovery none, or quantize with the samples again"
        )
    return Fields(fields.get("tensors"), where)


def _override(fields: Fields) -> Override:
    spec = parse_quant_spec(fields, "convert")
    conversions = []
    for value in listed(fields.get("convert", default=[])):
        part = Fields(value, f"{fields.where()}, convert")
        conversions.append(Conversion(parse_quant_spec(part, "consumers"), part.texts("consumers")))
        if not conversions[-1].quant_spec.type:
            raise RecipeError(f'{part.where()}: "type" is missing; add the type to convert to')
    named = [name for conversion in conversions for name in conversion.consumers or ("",)]
    if len(set(named)) < len(named):
        raise spec.error("two conversions are for the same consumers, and contradict each other; keep one")
    return Override(fields.values, spec, tuple(conversions))
