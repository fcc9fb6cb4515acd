"""Read targets: the built-in JSON files of this folder, and those of users."""

import functools
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from ai_quant.base.fields import Fields, listed, pick, plain
from ai_quant.base.jsonc import read_json, read_packaged_json
from ai_quant.errors import RecipeError, suggest
from ai_quant.litert.model.schema import OP_NAMES
from ai_quant.litert.targets.compilers import COMPILERS
from ai_quant.litert.targets.limits import LIMIT_KEYS, Limits, parse_limits
from ai_quant.litert.targets.micro.op_memory import KERNEL_LIBRARIES
from ai_quant.litert.targets.rules import parse_rule
from ai_quant.litert.targets.runtimes import Release
from ai_quant.litert.targets.target import REWRITE_MODES, Device, Target
from ai_quant.litert.targets.workarounds import WORKAROUNDS

FORMAT_VERSION = 1
FLAGS = ("integer_only", "static_shapes", "all_delegated", "adjust_convolutions", "cpu_fallback", "one_partition")
KEYS = (
    *("$schema", "version", "name", "description", "extends", "rewrites", "ops", "custom_ops"),
    *("rules", "workarounds", "compiler", "arena", *FLAGS, *LIMIT_KEYS),
)
_FOLDER = Path(__file__).parent


def builtin_targets() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.json"))


def builtin_target_json(name: str) -> Any:
    return read_packaged_json(_FOLDER / f"{name}.json")


@functools.cache
def builtin_device(name: str) -> Device:
    return _device(Fields(builtin_target_json(name), name))


def parse_target(settings: Fields, key: str, folder: Path | None) -> Target:
    """Read one device or several: each a built-in name, the path of a file, or the JSON object itself."""
    where = settings.where(key)
    folder = folder or Path()
    entries = [part for entry in listed(settings.get(key)) for part in _split(entry, folder)]
    if not entries:
        raise RecipeError(f"{where}: no target is named; {suggest('', builtin_targets())}")
    devices = []
    given = []
    for entry in entries:
        device, form = _read_entry(entry, folder, where)
        if device not in devices:
            devices.append(device)
            given.append(form)
    return Target(tuple(devices), given if len(given) > 1 else given[0])


def with_runtime(target: Target, runtime: Release | None) -> Target:
    """Return the target with its oldest runtime. Before LiteRT 2, the GPU is reached through another delegate."""
    is_earlier = runtime is not None and runtime.litert < (2, 0) and builtin_device("gpu") in target.devices
    older = [builtin_device("tflite-gpu")] if is_earlier else []
    return replace(target, runtime=runtime, predecessors=tuple(d for d in older if d not in target.devices))


def _split(entry: Any, folder: Path) -> list[Any]:
    """Split a text at its commas, unless it is the path of a file."""
    if not isinstance(entry, str) or os.path.isfile(folder / entry):
        return [entry]
    return [part.strip() for part in entry.split(",") if part.strip()]


def _read_entry(entry: Any, folder: Path, where: str) -> tuple[Device, Any]:
    """Return a device, and the JSON value by which a saved recipe names it."""
    if isinstance(entry, str | os.PathLike):
        text = os.fspath(entry)
        name = text.strip().lower().replace("_", "-")
        if name in builtin_targets():
            return builtin_device(name), name
        path = folder / text
        if not os.path.isfile(path):
            raise RecipeError(f'{where}: "{text}" is neither a file nor a target; {suggest(text, builtin_targets())}')
        entry = read_json(path)
        where = str(path)
    return _device(Fields(entry, where)), plain(entry)


def _device(fields: Fields) -> Device:
    fields.allow_only(KEYS)
    fields.check_version(FORMAT_VERSION)
    parent = fields.choice("extends", builtin_targets(), None)
    base = builtin_device(parent) if parent else Device()
    defaults = parse_limits(fields, base.defaults)
    own_rules = enumerate(fields.get("rules", list, ()), 1)
    rules = [parse_rule(Fields(rule, f"{fields.where('rules')}, rule {number}")) for number, rule in own_rules]
    workarounds = base.workarounds
    if fields.values.get("workarounds") is not None:
        workarounds = tuple(
            pick(name, WORKAROUNDS, fields.where("workarounds")) for name in fields.texts("workarounds")
        )
    # A built-in's compiler is set to its chip, so a file that extends it must ask for the compiler itself.
    compiler = fields.choice("compiler", COMPILERS, None)
    return Device(
        fields.get("name", str),
        fields.get("description", str, ""),
        defaults,
        _ops(fields, base, defaults),
        base.takes_unlisted_ops if parent else fields.values.get("ops") is None,
        (*base.rules, *rules),
        **{flag: fields.get(flag, bool, getattr(base, flag)) for flag in FLAGS},
        rewrites=fields.choice("rewrites", REWRITE_MODES, base.rewrites),
        workarounds=workarounds,
        compiler=compiler,
        arena=fields.choice("arena", KERNEL_LIBRARIES, base.arena),
    )


def _ops(fields: Fields, base: Device, defaults: Limits) -> dict[str, Limits | None]:
    """Return the limits of each op that the file or its parent lists."""
    builtin = fields.child("ops", {})
    custom = fields.child("custom_ops", {})
    ops = {kind: parse_limits(fields, old) if old else None for kind, old in base.ops.items()}
    for name in builtin.values:
        kind = pick(name, OP_NAMES.values(), builtin.where())
        ops[kind] = _op_limits(builtin, name, ops.get(kind) or defaults)
    for name in custom.values:
        ops[name] = _op_limits(custom, name, ops.get(name) or defaults)
    return ops


def _op_limits(entries: Fields, name: str, base: Limits) -> Limits | None:
    """Read one op's entry: false removes the op, true takes it as it is, and a list gives its types."""
    value = entries.values[name]
    if isinstance(value, bool):
        return base if value else None
    fields = Fields({"types": value} if isinstance(value, list | tuple) else value, entries.where(name))
    fields.allow_only(LIMIT_KEYS)
    return parse_limits(fields, base)
