"""The setting `repeats`, which the searches write: what repeated channels may cost, and where they gain most."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ai_quant.base.fields import Fields
from ai_quant.errors import RecipeError
from ai_quant.recipes.declaration import Kind

_LARGEST = 1e12
_AMOUNT = {"type": "number", "minimum": 0, "maximum": _LARGEST}
_KEYS = {"bytes": _AMOUNT, "ram": _AMOUNT, "noise": {"type": "object", "additionalProperties": _AMOUNT}}


@dataclass(frozen=True)
class Repeats:
    """The limits on copies of channels, and the noise that they are to lessen."""

    bytes: float  # that the file may grow by
    ram: float | None = None  # the bytes that the activations of the largest op may grow by
    # From rounding each op's result, by its name in the file. Without any, the noise is estimated from the weights.
    noise: Mapping[str, float] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}


def _read(settings: Fields, key: str, _: Path | None) -> Repeats:
    fields = settings.child(key)
    fields.allow_only(_KEYS)
    noise = fields.child("noise", {})
    ram = None if fields.values.get("ram") is None else _amount(fields, "ram")
    return Repeats(_amount(fields, "bytes"), ram, {name: _amount(noise, name) for name in noise.values})


def _amount(fields: Fields, key: str) -> float:
    amount = fields.get(key, float)
    if not 0 <= amount <= _LARGEST:
        raise RecipeError(f"{fields.where(key)}: {amount} is not valid; give a number from 0 to {_LARGEST:g}")
    return amount


REPEATS = Kind(_read, {"type": "object", "properties": _KEYS, "required": ["bytes"], "additionalProperties": False})
