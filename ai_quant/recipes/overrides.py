"""Per-tensor overrides from JSON: inline, or from files such as the one that `export_scales` writes."""

import os
from collections.abc import Mapping
from dataclasses import field
from pathlib import Path
from typing import Any

from ai_quant.base.fields import Fields, shown
from ai_quant.base.fields import plain as plain
from ai_quant.base.frozen import frozen
from ai_quant.base.jsonc import read_json
from ai_quant.errors import RecipeError
from ai_quant.recipes.quant_spec import QuantSpec, parse_quant_spec

SCALES_FORMAT, SCALES_VERSION = "ai_quant.scales", 1
MAX_SCALES_BYTES = 1 << 30


@frozen(eq=False)
class Conversion:
    form: QuantSpec
    consumers: tuple[str, ...]  # each named by one of its outputs, or "OUTPUT"; none stands for all


@frozen
class Override:
    given: Mapping[str, Any]
    form: QuantSpec = field(compare=False)
    conversions: tuple[Conversion, ...] = field(compare=False)

    def to_json(self) -> Any:
        return plain(self.given)


def parse_overrides(fields: Fields, key: str, folder: Path | None) -> dict[str, Override]:
    """An object keyed by tensor name, the path of a file with one, or a list of those."""
    given = fields.get(key)
    overrides: dict[str, Override] = {}
    for part in given if isinstance(given, list | tuple) else [given]:
        tensors = _tensors(part, fields.where(key), folder)
        for name in tensors.values:
            override = _override(Fields(tensors.values[name], f"{tensors.where()}, {shown(name)}"))
            if (earlier := overrides.setdefault(str(name), override)).to_json() != override.to_json():
                raise override.form.error(f"it contradicts {earlier.form.where}; keep one")
    return overrides


def _tensors(part: Any, where: str, folder: Path | None) -> Fields:
    if isinstance(part, str | os.PathLike):
        path = (folder or Path()) / part
        part, where = read_json(path, MAX_SCALES_BYTES), str(path)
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
    form, given = parse_quant_spec(fields, "convert"), fields.get("convert", default=[])
    conversions = []
    for value in given if isinstance(given, list | tuple) else [given]:
        part = Fields(value, f"{fields.where()}, convert")
        conversions.append(Conversion(parse_quant_spec(part, "consumers"), part.texts("consumers")))
        if not conversions[-1].form.type:
            raise RecipeError(f'{part.where()}: "type" is missing; add the type to convert to')
    named = [name for conversion in conversions for name in conversion.consumers or ("",)]
    if len(set(named)) < len(named):
        raise form.error("two conversions are for the same consumers, and contradict each other; keep one")
    return Override(fields.values, form, tuple(conversions))
