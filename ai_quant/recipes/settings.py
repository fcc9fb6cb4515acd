"""What the object form of a recipe holds beside its rules."""

from collections.abc import Callable, Mapping
from dataclasses import field, replace
from pathlib import Path
from typing import Any

from ai_quant.algorithms.base import DEFAULT_MEMORY
from ai_quant.base.fields import Fields, pick, plain
from ai_quant.base.frozen import frozen
from ai_quant.base.sizes import parse_size
from ai_quant.errors import RecipeError
from ai_quant.recipes.custom_ops import CustomOp, parse_custom_ops
from ai_quant.recipes.overrides import Override, parse_overrides
from ai_quant.recipes.qdq import QdqOptions, parse_qdq
from ai_quant.targets.target import REWRITE_MODES, Target, parse_target

FORMAT_VERSION = 1
MASK_MODES = ("softmax", "everywhere", "off")
FORMATS = ("fused", "qdq")
EQUALIZATION_STEPS = ("restructure", "equalize", "ranges")  # quick: they read statistics alone
RECONSTRUCTION_STEPS = ("rounding", "bias")  # slow: they run the model, layer by layer
RECOVERY_STEPS = (*EQUALIZATION_STEPS, *RECONSTRUCTION_STEPS)  # in the order in which they run
BEST = "best"
EFFORTS = ("quick", "normal", "thorough")
CPUS = ("avx2", "dot-product")  # x86 without VNNI, where int8 is at its slowest; and VNNI, or Arm since Cortex-A55
MIN_MEMORY = 10**6
_OTHER_KEYS = ("version", "rules", "description", "$schema")


@frozen
class Settings:
    """Each field is a key of the object form, and a keyword of `ai_quant.quantize`."""

    masks: str = "softmax"
    mask_floor: float | None = None
    rewrites: str | None = None  # which int8 ops give way to equivalents that XNNPACK accelerates
    state: Mapping[str, str] = field(default_factory=dict)  # from an input to the output that feeds it
    target: Target = field(default_factory=Target)
    cpu: str | None = None  # the kind whose latency `auto`, `tune` and the warnings go by
    hold_out: bool = False  # calibration skips a quarter of the samples, on which `tune` checks its result
    adjust_convolutions: bool | None = None
    format: str = "fused"
    qdq: QdqOptions = field(default_factory=QdqOptions)
    overrides: Mapping[str, Override] = field(default_factory=dict)
    custom_ops: Mapping[str, CustomOp] = field(default_factory=dict)
    export_only: bool = False  # allow forms that LiteRT cannot run
    bias_scale_factor: float = 1.0
    recovery: tuple[str, ...] | str | None = None  # steps, or BEST to choose them; None leaves it to `auto` or `tune`
    memory: int = DEFAULT_MEMORY  # bytes that data-aware algorithms may work in
    effort: str = "normal"

    @property
    def takes_any_type(self) -> bool:
        """Whether types are free of the fused kernels."""
        return self.format == "qdq" or self.export_only

    @property
    def steps(self) -> tuple[str, ...]:
        """The recovery steps that are listed. It is empty while a search has still to choose them."""
        return self.recovery if isinstance(self.recovery, tuple) else ()

    def to_json(self) -> dict[str, Any]:
        defaults = vars(Settings())
        return {key: plain(value) for key, value in vars(self).items() if value != defaults[key]}

    def updated(self, options: Mapping[str, Any]) -> "Settings":
        """These settings with the options that are not None in their place."""
        given = {key: value for key, value in options.items() if value is not None}
        return self._merged(Fields(given, "the options"), None)

    def with_recipe(self, fields: Fields, folder: Path | None) -> "Settings":
        """These settings with those of a recipe's object form in their place. Paths are relative to `folder`."""
        fields.check_version(FORMAT_VERSION)
        return self._merged(fields, folder, *_OTHER_KEYS)

    def _merged(self, fields: Fields, folder: Path | None, *other_keys: str) -> "Settings":
        fields.allow_only([*other_keys, *_READERS])
        given = (key for key in _READERS if fields.values.get(key) is not None)
        return replace(self, **{key: _READERS[key](fields, key, folder) for key in given})


def _mask_floor(fields: Fields, key: str, _: Path | None) -> float:
    floor = fields.get(key, float)
    if not -1e9 <= floor < 0:
        raise RecipeError(f"{fields.where(key)}: {floor} is not valid; give a negative number such as -255")
    return floor


def _state(fields: Fields, key: str, _: Path | None) -> dict[str, str]:
    state = fields.child(key)
    return {name: state.get(name, str) for name in state.values}


def _factor(fields: Fields, key: str, _: Path | None) -> float:
    factor = fields.get(key, float)
    if not 2.0**-16 <= factor <= 2.0**16:
        raise RecipeError(f"{fields.where(key)}: {factor} is not valid; give a number from 2^-16 to 2^16")
    return factor


def _recovery(fields: Fields, key: str, _: Path | None) -> tuple[str, ...] | str:
    names = {pick(name, (*RECOVERY_STEPS, BEST, "none"), fields.where(key)) for name in fields.texts(key)}
    if len(names) > 1 and not names <= set(RECOVERY_STEPS):
        raise RecipeError(f'{fields.where(key)}: "{BEST}" and "none" stand alone; give one of them, or list steps')
    return BEST if BEST in names else tuple(step for step in RECOVERY_STEPS if step in names)


def _flag(fields: Fields, key: str, _: Path | None) -> bool:
    return fields.get(key, bool)


def _one_of(*choices: str) -> Callable[[Fields, str, Path | None], str]:
    return lambda fields, key, _: fields.choice(key, choices)


_READERS: dict[str, Callable[[Fields, str, Path | None], Any]] = {
    "masks": _one_of(*MASK_MODES),
    "mask_floor": _mask_floor,
    "rewrites": _one_of(*REWRITE_MODES),
    "state": _state,
    "recovery": _recovery,
    "memory": lambda fields, key, _: parse_size(fields.get(key), fields.where(key), MIN_MEMORY),
    "target": parse_target,
    "cpu": _one_of(*CPUS),
    "hold_out": _flag,
    "adjust_convolutions": _flag,
    "format": _one_of(*FORMATS),
    "effort": _one_of(*EFFORTS),
    "qdq": parse_qdq,
    "overrides": parse_overrides,
    "custom_ops": parse_custom_ops,
    "export_only": _flag,
    "bias_scale_factor": _factor,
}
