"""Targets: what a runtime or an accelerator takes, as data."""

import os
from collections.abc import Mapping
from dataclasses import field, replace
from pathlib import Path
from typing import Any

from ai_quant.base.fields import Fields, pick, plain
from ai_quant.base.frozen import frozen
from ai_quant.base.jsonc import read_json
from ai_quant.errors import RecipeError, suggest
from ai_quant.model.schema import OP_NAMES
from ai_quant.numerics import quantized_types
from ai_quant.targets.kernel import DYNAMIC, Kernel
from ai_quant.targets.latency import CostModel, host_cpu

FORMAT_VERSION = 1
REWRITE_MODES = ("large", "all", "off")
KERNELS = ("float32", DYNAMIC, *quantized_types.TYPES)
WEIGHT_TYPES = ("float16", *quantized_types.TYPES)
GRANULARITIES = ("tensor", "channel", "block")
_FOLDER = Path(__file__).parent
_LIMIT_KEYS = ("types", "weights", "granularities", "max_version", "max_rank", "max_options", "resize_factors")
FLAGS = ("integer_only", "static_shapes", "all_delegated", "adjust_convolutions")
KEYS = ("$schema", "version", "name", "description", "extends", "rewrites", "ops", "custom_ops", *FLAGS, *_LIMIT_KEYS)


@frozen
class Limits:
    """The kernels that a target has for one kind of op."""

    types: tuple[str, ...] = KERNELS  # of its activations; "dynamic" is float32 ones beside integer weights
    weights: tuple[str, ...] = WEIGHT_TYPES
    granularities: tuple[str, ...] = GRANULARITIES
    max_version: int | None = None
    max_rank: int | None = None
    max_options: Mapping[str, float] = field(default_factory=dict)  # by the schema's field, such as "strideW"
    resize_factors: tuple[int, ...] = ()  # by which an op may enlarge height and width alike; any if empty


@frozen
class Target:
    """A runtime or an accelerator: the kernels that it has, their cost, and the rewrites that it wants."""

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
        """Whether the target accepts every op, so that nothing needs checking."""
        return self.ops is None and self.defaults == Limits() and not (self.integer_only or self.static_shapes)

    def limits(self, kind: str) -> Limits | None:
        """Return the limits on a kind of op or a named custom op, or None if the target does not have it."""
        return self.defaults if self.ops is None else self.ops.get(kind)

    def why_not(self, kernel: Kernel) -> str | None:
        """Return the reason why the target cannot run `kernel`, or None if it can."""
        limits = self.limits(kernel.kind)
        if limits is None:
            return "the target does not have this op"
        for dtype in kernel.types:
            if dtype not in limits.types:
                return f"the target has no {dtype} kernel for it"
        for dtype in kernel.weight_types:
            if dtype not in limits.weights:
                return f"the target has no {dtype} weights for it"
        for granularity in kernel.granularities:
            if granularity not in limits.granularities:
                return f"the target has no scales per {granularity} for it"
        if kernel.version is not None and limits.max_version is not None and kernel.version > limits.max_version:
            return f"it needs version {kernel.version}, and the target has {limits.max_version}"
        if limits.max_rank is not None and any(len(shape) > limits.max_rank for shape in kernel.shapes):
            return f"it has a tensor of more than {limits.max_rank} axes"
        if self.static_shapes and kernel.has_dynamic_shape:
            return "its shape is only known at run time"
        if kernel.shapes and limits.resize_factors and not any(map(kernel.resizes_by, limits.resize_factors)):
            return f"it resizes by a factor other than {', '.join(map(str, limits.resize_factors))}"
        for name, most in limits.max_options.items():
            if kernel.option(name) > most:
                return f"its {name} is over {most:g}"
        return None

    def accepts(self, kernel: Kernel) -> bool:
        return self.why_not(kernel) is None

    def cost(self, cpu: str | None = None) -> CostModel | None:
        """Return the cost model of fused ops on this target, or None if it has none. `cpu` defaults to the host's.

        Only XNNPACK was timed. A target that takes floats and XNNPACK's rewrites is taken to run on it.
        """
        if self.integer_only or self.rewrites == "off":
            return None
        return CostModel(cpu or host_cpu())

    def to_json(self) -> Any:
        return self.given


def builtin_targets() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.json"))


def builtin_target_json(name: str) -> Any:
    return read_json(_FOLDER / f"{name}.json")


def parse_target(settings: Fields, key: str, folder: Path | None) -> Target:
    """Read a target from a built-in name, the path of a file, or the JSON object itself."""
    given = settings.get(key)
    where = settings.where(key)
    if isinstance(given, str | os.PathLike):
        text = os.fspath(given)
        name = text.strip().lower().replace("_", "-")
        if name in builtin_targets():
            return _builtin(name)
        path = (folder or Path()) / text
        if not path.is_file():
            raise RecipeError(f'{where}: "{text}" is neither a file nor a target; {suggest(text, builtin_targets())}')
        given = read_json(path)
        where = str(path)
    return _target(Fields(given, where), plain(given))


def _builtin(name: str) -> Target:
    return _target(Fields(builtin_target_json(name), name), name)


def _target(fields: Fields, given: Any) -> Target:
    fields.allow_only(KEYS)
    fields.check_version(FORMAT_VERSION)
    parent = fields.choice("extends", builtin_targets(), None)
    base = _builtin(parent) if parent else Target()
    defaults = _limits(fields, base.defaults)
    ops = _ops(fields, base, defaults)
    return Target(
        fields.get("name", str),
        given,
        fields.get("description", str, ""),
        defaults,
        ops,
        **{flag: fields.get(flag, bool, getattr(base, flag)) for flag in FLAGS},
        rewrites=fields.choice("rewrites", REWRITE_MODES, base.rewrites),
    )


def _ops(fields: Fields, base: Target, defaults: Limits) -> dict[str, Limits | None] | None:
    """Return the limits of each op that the file or its parent lists, or None if the target takes every op."""
    builtin = fields.child("ops", {})
    custom = fields.child("custom_ops", {})
    if base.ops is None and fields.values.get("ops") is None:
        return None
    ops = {kind: _limits(fields, old) if old else None for kind, old in (base.ops or {}).items()}
    for name in builtin.values:
        kind = pick(name, OP_NAMES.values(), builtin.where())
        ops[kind] = _op_limits(builtin, name, ops.get(kind) or defaults)
    for name in custom.values:
        ops[name] = _op_limits(custom, name, ops.get(name) or defaults)
    return ops


def _op_limits(listed: Fields, name: str, base: Limits) -> Limits | None:
    """Read one op's entry: false removes the op, true takes it as it is, and a list gives its types."""
    value = listed.values[name]
    if isinstance(value, bool):
        return base if value else None
    fields = Fields({"types": value} if isinstance(value, list | tuple) else value, listed.where(name))
    fields.allow_only(_LIMIT_KEYS)
    return _limits(fields, base)


def _limits(fields: Fields, base: Limits) -> Limits:
    """Return `base` with the limits that `fields` gives in their place."""
    changes: dict[str, Any] = {}
    for key, choices in (("types", KERNELS), ("weights", WEIGHT_TYPES), ("granularities", GRANULARITIES)):
        if fields.values.get(key) is not None:
            changes[key] = tuple(pick(value, choices, fields.where(key)) for value in fields.texts(key))
    options = fields.child("max_options", {})
    factors = fields.get("resize_factors", list, base.resize_factors)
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
