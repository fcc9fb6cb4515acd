"""Targets: what a runtime or an accelerator takes, as data."""

import os
from collections.abc import Mapping
from dataclasses import field, replace
from pathlib import Path
from typing import Any

from ai_quant.base.fields import Fields, pick
from ai_quant.base.frozen import frozen
from ai_quant.base.jsonc import read_json
from ai_quant.errors import RecipeError, suggest
from ai_quant.model.schema import OP_NAMES
from ai_quant.numerics import quantized_types
from ai_quant.recipes.overrides import plain

FORMAT_VERSION = 1
REWRITE_MODES = ("large", "all", "off")
KERNELS = ("float32", "dynamic", *quantized_types.TYPES)
WEIGHT_TYPES = ("float16", *quantized_types.TYPES)
GRANULARITIES = ("tensor", "channel", "block")
_FOLDER = Path(__file__).parent
_LIMIT_KEYS = ("types", "weights", "granularities", "max_version", "max_rank", "max_options", "resize_factors")
FLAGS = ("integer_only", "static_shapes", "all_delegated", "adjust_convolutions")
KEYS = ("$schema", "version", "name", "description", "extends", "rewrites", "ops", "custom_ops", *FLAGS, *_LIMIT_KEYS)


@frozen
class Limits:
    """What one kind of op may be."""

    types: tuple[str, ...] = KERNELS  # of its activations; "dynamic" is float32 ones beside integer weights
    weights: tuple[str, ...] = WEIGHT_TYPES
    granularities: tuple[str, ...] = GRANULARITIES
    max_version: int | None = None
    max_rank: int | None = None
    max_options: Mapping[str, float] = field(default_factory=dict)  # by the schema's field, such as "strideW"
    resize_factors: tuple[int, ...] = ()  # by which an op may enlarge height and width alike; any if empty


@frozen
class Target:
    name: str = "cpu"
    given: Any = "cpu"  # as a recipe would name it
    description: str = field(default="", compare=False)
    defaults: Limits = field(default_factory=Limits)
    ops: Mapping[str, Limits | None] | None = None  # None takes every op
    integer_only: bool = False
    static_shapes: bool = False
    all_delegated: bool = False  # the check must find no op that XNNPACK leaves
    adjust_convolutions: bool = False
    rewrites: str = "large"

    @property
    def is_open(self) -> bool:
        return self.ops is None and self.defaults == Limits() and not (self.integer_only or self.static_shapes)

    def limits(self, title: str) -> Limits | None:
        """For a kind of op or the name of a custom op. None if the target does not have it."""
        return self.defaults if self.ops is None else self.ops.get(title)

    def to_json(self) -> Any:
        return self.given


def builtin_targets() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.json"))


def builtin_target_json(name: str) -> Any:
    return read_json(_FOLDER / f"{name}.json")


def parse_target(settings: Fields, key: str, folder: Path | None) -> Target:
    """A built-in name, the path of a file, or the object itself."""
    given, where = settings.get(key), settings.where(key)
    if isinstance(given, str | os.PathLike):
        text = os.fspath(given)
        if (name := text.strip().lower().replace("_", "-")) in builtin_targets():
            return _builtin(name)
        if not (path := (folder or Path()) / text).is_file():
            raise RecipeError(f'{where}: "{text}" is neither a file nor a target; {suggest(text, builtin_targets())}')
        given, where = read_json(path), str(path)
    return _target(Fields(given, where), plain(given))


def _builtin(name: str) -> Target:
    return _target(Fields(builtin_target_json(name), name), name)


def _target(fields: Fields, given: Any) -> Target:
    fields.allow_only(KEYS)
    fields.check_version(FORMAT_VERSION)
    parent = fields.choice("extends", builtin_targets(), None)
    base = _builtin(parent) if parent else Target()
    defaults = _limits(fields, base.defaults)
    ops = None if base.ops is None else {name: old and _limits(fields, old) for name, old in base.ops.items()}
    if ops is None and fields.values.get("ops") is not None:
        ops = {}
    for key in ("ops", "custom_ops"):
        listed = fields.child(key, {})
        for name in listed.values if ops is not None else ():
            title = pick(name, OP_NAMES.values(), listed.where()) if key == "ops" else name
            assert ops is not None
            ops[title] = _op_limits(listed, name, ops.get(title) or defaults)
    return Target(
        fields.get("name", str),
        given,
        fields.get("description", str, ""),
        defaults,
        ops,
        **{flag: fields.get(flag, bool, getattr(base, flag)) for flag in FLAGS},
        rewrites=fields.choice("rewrites", REWRITE_MODES, base.rewrites),
    )


def _op_limits(listed: Fields, name: str, base: Limits) -> Limits | None:
    """false removes an op, true takes it as it is, and a list gives its types."""
    value = listed.values[name]
    if isinstance(value, bool):
        return base if value else None
    fields = Fields({"types": value} if isinstance(value, list | tuple) else value, listed.where(name))
    fields.allow_only(_LIMIT_KEYS)
    return _limits(fields, base)


def _limits(fields: Fields, base: Limits) -> Limits:
    changes: dict[str, Any] = {}
    for key, choices in (("types", KERNELS), ("weights", WEIGHT_TYPES), ("granularities", GRANULARITIES)):
        if fields.values.get(key) is not None:
            changes[key] = tuple(pick(value, choices, fields.where(key)) for value in fields.texts(key))
    options, factors = fields.child("max_options", {}), fields.get("resize_factors", list, base.resize_factors)
    if not all(type(factor) is int for factor in factors):
        raise RecipeError(f"{fields.where('resize_factors')}: not valid; give a list of whole numbers")
    return replace(
        base,
        max_version=fields.get("max_version", int, base.max_version),
        max_rank=fields.get("max_rank", int, base.max_rank),
        max_options={**base.max_options, **{name: options.get(name, float) for name in options.values}},
        resize_factors=tuple(factors),
        **changes,
    )
