"""The parts from which `Settings` declares a setting: how it is read, its schema, its help and its flag."""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ai_quant.base.fields import Fields

# A reader takes the object that holds the setting, its key, and the folder that paths are relative to.
Reader = Callable[[Fields, str, Path | None], Any]
FlagStyle = Literal["value", "number", "switch", "yes_or_no", "repeated", "comma_list", "pairs"]

# The commands that have a setting's flag. `explain` and `batch` have those of `quantize`.
QUANTIZE = ("quantize",)
QUANTIZE_AND_TUNE = ("quantize", "tune")
ALL_COMMANDS = ("quantize", "tune", "calibrate")
WITH_COMPARE = (*ALL_COMMANDS, "compare")


class Kind(NamedTuple):
    """A kind of value: how it is read and checked, its JSON Schema, and how a flag takes it."""

    read: Reader
    schema: Mapping[str, Any]
    metavar: str | None = None
    flag_style: FlagStyle = "value"


class Calibration(enum.Enum):
    """How calibration depends on a setting."""

    IGNORES = enum.auto()
    READS = enum.auto()  # but the ranges that it observes on samples stay the same
    CHANGES_RANGES = enum.auto()


class Declaration(NamedTuple):
    """All that the parser, the command line, the schema and a batch need to know of one setting."""

    kind: Kind
    help: str
    commands: tuple[str, ...]
    calibration: Calibration


def setting(
    default: Any,
    kind: Kind,
    help: str,
    commands: tuple[str, ...] = (),
    calibration: Calibration = Calibration.IGNORES,
) -> Any:
    """Return the dataclass field for a setting. A callable `default` makes the default value."""
    metadata = {"declaration": Declaration(kind, help, commands, calibration)}
    if callable(default):
        return dataclasses.field(default_factory=default, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def one_of(choices: tuple[str, ...]) -> Kind:
    """Return the kind of a setting whose value is one of some words."""
    return Kind(lambda fields, key, _: fields.choice(key, choices), {"enum": list(choices)}, "|".join(choices))


def defined_in_schema(name: str) -> dict[str, str]:
    """Return a reference to the schema of a nested value, which generators/recipe_schema.py defines."""
    return {"$ref": f"#/$defs/{name}"}


def _read_boolean(fields: Fields, key: str, _: Path | None) -> bool:
    return fields.get(key, bool)


SWITCH = Kind(_read_boolean, {"type": "boolean"}, flag_style="switch")
YES_OR_NO = Kind(_read_boolean, {"type": "boolean"}, flag_style="yes_or_no")
