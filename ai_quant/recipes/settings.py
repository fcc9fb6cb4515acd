"""The settings, which the object form of a recipe holds beside its rules."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ai_quant.algorithms.base import DEFAULT_MEMORY
from ai_quant.base.fields import Fields, listed, pick, plain, shown
from ai_quant.base.parallel import machine_memory
from ai_quant.base.sizes import parse_size
from ai_quant.errors import RecipeError
from ai_quant.litert.ops.output_kinds import KINDS, OutputKind
from ai_quant.litert.targets.files import parse_target, with_runtime
from ai_quant.litert.targets.hazards import Hazards
from ai_quant.litert.targets.latency import CPUS, CostModel, host_cpu
from ai_quant.litert.targets.runtimes import Release, parse_release
from ai_quant.litert.targets.target import REWRITE_MODES, Target
from ai_quant.recipes.custom_ops import CustomOp, parse_custom_ops
from ai_quant.recipes.declaration import (
    ALL_COMMANDS,
    QUANTIZE,
    QUANTIZE_AND_TUNE,
    SWITCH,
    WITH_COMPARE,
    YES_OR_NO,
    Calibration,
    Declaration,
    Kind,
    defined_in_schema,
    one_of,
    setting,
)
from ai_quant.recipes.migration import migrated
from ai_quant.recipes.overrides import Override, parse_overrides
from ai_quant.recipes.qdq import QdqOptions, parse_qdq
from ai_quant.recipes.repeats import REPEATS, Repeats

FORMAT_VERSION = 1
MASK_MODES = ("softmax", "everywhere", "off")
FORMATS = ("fused", "qdq")
IO_TYPES = ("float", "int8", "uint8", "int16")
CACHE_TYPES = ("float", "int8")
EQUALIZATION_STEPS = ("restructure", "equalize", "ranges")  # quick: they read statistics alone
SMOOTH = "smooth"  # only for dynamic layers
RECONSTRUCTION_STEPS = (SMOOTH, "rounding", "bias")  # slow: they run the model, layer by layer
RECOVERY_STEPS = (*EQUALIZATION_STEPS, *RECONSTRUCTION_STEPS)  # in the order in which they run
BEST = "best"
EFFORTS = ("quick", "normal", "thorough")
MIN_MEMORY = 10**6  # less is a size that lacks its unit
_ONE_TARGET = {"anyOf": [{"type": "string"}, defined_in_schema("target")]}
_OTHER_KEYS = ("version", "rules", "description", "$schema")


def _read_mask_floor(fields: Fields, key: str, _: Path | None) -> float:
    floor = fields.get(key, float)
    if not -1e9 <= floor < 0:
        raise RecipeError(f"{fields.where(key)}: {floor} is not valid; give a negative number such as -255")
    return floor


def _read_pairs(fields: Fields, key: str, _: Path | None) -> dict[str, str]:
    pairs = fields.child(key)
    return {name: pairs.get(name, str) for name in pairs.values}


def _read_tokens(fields: Fields, key: str, _: Path | None) -> tuple[int, ...]:
    words = [word.strip() for item in listed(plain(fields.get(key))) for word in str(item).split(",")]
    if not all(word.isdecimal() and len(word) < 10 for word in words):
        raise RecipeError(f"{fields.where(key)}: {shown(words)} is not valid; give the ids of tokens, such as 0,17")
    return tuple(map(int, words))


def _read_path(fields: Fields, key: str, folder: Path | None) -> str:
    path = fields.get(key) if isinstance(fields.get(key), os.PathLike) else fields.get(key, str)
    return os.path.abspath(Path(folder or "", path))


def _read_factor(fields: Fields, key: str, _: Path | None) -> float:
    factor = fields.get(key, float)
    if not 2.0**-16 <= factor <= 2.0**16:
        raise RecipeError(f"{fields.where(key)}: {factor} is not valid; give a number from 2^-16 to 2^16")
    return factor


def _read_recovery(fields: Fields, key: str, _: Path | None) -> tuple[str, ...] | str:
    names = {pick(name, (*RECOVERY_STEPS, BEST, "none"), fields.where(key)) for name in fields.texts(key)}
    if len(names) > 1 and not names <= set(RECOVERY_STEPS):
        raise RecipeError(f'{fields.where(key)}: "{BEST}" and "none" stand alone; give one of them, or list steps')
    if BEST in names:
        return BEST
    return tuple(step for step in RECOVERY_STEPS if step in names)


def _read_io(fields: Fields, key: str, _: Path | None) -> tuple[str, ...]:
    types = tuple(pick(word, IO_TYPES, fields.where(key)) for text in fields.texts(key) for word in text.split(","))
    if len(types) > 2:
        fix = "give one for all, or the inputs' and then the outputs', as in uint8,float"
        raise RecipeError(f"{fields.where(key)}: it names {len(types)} types; {fix}")
    return types


def _read_memory(fields: Fields, key: str, _: Path | None) -> int:
    return parse_size(fields.get(key), fields.where(key), MIN_MEMORY)


def _read_task(fields: Fields, key: str, _: Path | None) -> dict[str, OutputKind]:
    task = fields.child(key)
    return {name: kind if callable(kind) else task.choice(name, KINDS) for name, kind in task.values.items()}


def _read_seconds(fields: Fields, key: str, _: Path | None) -> float:
    seconds = fields.get(key, float)
    if not 0 < seconds < 1e9:
        raise RecipeError(f"{fields.where(key)}: {seconds} is not valid; give seconds, such as 600")
    return seconds


def _count_from(least: int) -> Kind:
    def read(fields: Fields, key: str, _: Path | None) -> int:
        count = fields.get(key, int)
        if not least <= count <= 10**6:
            raise RecipeError(f"{fields.where(key)}: {count} is not valid; give a whole number from {least} to 1000000")
        return count

    return Kind(read, {"type": "integer", "minimum": least, "maximum": 10**6})


def _read_share(fields: Fields, key: str, _: Path | None) -> float:
    share = fields.get(key, float)
    if not 0 <= share <= 1:
        raise RecipeError(f"{fields.where(key)}: {share} is not valid; give a number from 0 to 1, such as 0.25")
    return share


_PAIRS = Kind(_read_pairs, {"type": "object", "additionalProperties": {"type": "string"}}, "INPUT=OUTPUT", "pairs")
_TOKENS = Kind(_read_tokens, {"type": ["integer", "array"], "items": {"type": "integer", "minimum": 0}}, "ID,...")
_SHARE = Kind(_read_share, {"type": "number", "minimum": 0, "maximum": 1}, "SHARE", "number")


@dataclass(frozen=True)
class Settings:
    """Each field is a key of a recipe's object form, and a keyword of `ai_quant.quantize`.

    A field is the whole declaration of its setting: the parser, the flags, the schema and batches derive from it.
    """

    # It holds one type for both sides, or the inputs' and the outputs'. Empty leaves them to the rules.
    io: tuple[str, ...] = setting(
        (),
        Kind(_read_io, defined_in_schema("io"), "TYPE[,TYPE]"),
        f"the type of the inputs and outputs, or of each in turn, as in uint8,float: {', '.join(IO_TYPES)}",
        QUANTIZE_AND_TUNE,
    )
    masks: str = setting(
        "softmax",
        one_of(MASK_MODES),
        "where to bound huge negative constants",
        ALL_COMMANDS,
        Calibration.CHANGES_RANGES,
    )
    mask_floor: float | None = setting(
        None,
        Kind(_read_mask_floor, {"type": "number", "minimum": -1e9, "exclusiveMaximum": 0}, "VALUE", "number"),
        "the value that replaces huge negative constants",
        ALL_COMMANDS,
        Calibration.CHANGES_RANGES,
    )
    rewrites: str | None = setting(
        None,
        one_of(REWRITE_MODES),
        "which slow int8 ops to replace with equivalents",
        QUANTIZE,
    )
    float_prelu: bool = setting(True, YES_OR_NO, "let a static PRELU run in float where that is faster")
    state: Mapping[str, str] = setting(
        dict,
        _PAIRS,
        "an input, and the output that feeds it in the next call",
        ALL_COMMANDS,
        Calibration.CHANGES_RANGES,
    )
    prompt: tuple[int, ...] = setting(
        (),
        _TOKENS,
        "the tokens that start an encoder-decoder's output; the samples are then the encoder's inputs",
        WITH_COMPARE,
        Calibration.CHANGES_RANGES,
    )
    stop: tuple[int, ...] = setting((), _TOKENS, "the tokens that end it", WITH_COMPARE, Calibration.CHANGES_RANGES)
    link: Mapping[str, str] = setting(
        dict,
        _PAIRS,
        "an input of the decoder, and the encoder's output that feeds it",
        WITH_COMPARE,
        Calibration.CHANGES_RANGES,
    )
    companion: str | None = setting(
        None,
        Kind(_read_path, {"type": "string"}, "FILE"),
        "the encoder or the decoder, if it is in another file",
        WITH_COMPARE,
        Calibration.CHANGES_RANGES,
    )
    target: Target = setting(
        Target,
        Kind(parse_target, {"anyOf": [_ONE_TARGET, {"type": "array", "items": _ONE_TARGET, "minItems": 1}]}),
        "the devices to quantize for, with commas between: names that `ai-quant targets` lists, or JSON files",
        QUANTIZE_AND_TUNE,
    )
    runtime: Release | None = setting(
        None,
        Kind(parse_release, {"type": "string"}, "VERSION"),
        "the oldest release that must run the result: TFLite's, such as 2.14, or LiteRT's, such as 1.2",
        QUANTIZE_AND_TUNE,
    )
    cpu: str | None = setting(
        None,
        one_of(CPUS),
        "the kind of CPU whose latency counts (default: this one's)",
        QUANTIZE_AND_TUNE,
    )
    trust_data: bool = setting(
        False,
        SWITCH,
        "the samples or statistics are right, though they look wrongly scaled or made for other weights",
        ALL_COMMANDS,
        Calibration.CHANGES_RANGES,  # or rather whether there are any, and what is on record about them
    )
    # None leaves the choice to the searches, which hold samples out if they fit to them.
    hold_out: bool | None = setting(
        None,
        YES_OR_NO,
        "keep a quarter of the samples out of calibration and recovery, and measure the result on those",
        QUANTIZE,
        calibration=Calibration.CHANGES_RANGES,
    )
    adjust_convolutions: bool | None = setting(
        None,
        YES_OR_NO,
        "cut off the rows and columns that strided windows never reach",
        QUANTIZE,
    )
    format: str = setting(
        "fused",
        one_of(FORMATS),
        "integer ops, or float ops between pairs of conversions",
        QUANTIZE,
    )
    qdq: QdqOptions = setting(
        QdqOptions,
        Kind(parse_qdq, defined_in_schema("qdq")),
        "the options of the QDQ form",
    )
    overrides: Mapping[str, Override] = setting(
        dict,
        Kind(parse_overrides, defined_in_schema("override_sources"), "FILE", "repeated"),
        "scales and types per tensor, as JSON",
        QUANTIZE,
        Calibration.READS,  # without samples, they give the ranges
    )
    custom_ops: Mapping[str, CustomOp] = setting(
        dict,
        Kind(parse_custom_ops, defined_in_schema("custom_ops")),
        "for each custom op by name, a spec per operand index",
    )
    export_only: bool = setting(
        False,
        SWITCH,
        "allow forms that LiteRT cannot run, and leave the result unverified",
        QUANTIZE,
    )
    bias_scale_factor: float = setting(
        1.0,
        Kind(_read_factor, {"type": "number", "minimum": 2**-16, "maximum": 2**16}),
        "a factor on the scales of biases, for export",
    )
    # It holds steps, or BEST to choose them by measuring. None leaves the choice to `auto` or `tune`.
    recovery: tuple[str, ...] | str | None = setting(
        None,
        Kind(_read_recovery, defined_in_schema("recovery"), "STEP,...", "comma_list"),
        f"win back accuracy: {BEST}, none, or some of {', '.join(RECOVERY_STEPS)}",
        QUANTIZE_AND_TUNE,
    )
    time_budget: float | None = setting(
        None,
        Kind(_read_seconds, {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1e9}, "SECONDS", "number"),
        "the time after which a search or a recovery ends with its best so far",
        QUANTIZE_AND_TUNE,
    )
    fit_rounds: int | None = setting(
        None,
        _count_from(0),
        "how many layers recovery fits; a result that a time budget has cut short records it",
    )
    synthetic_fit: int | None = setting(
        None,
        _count_from(1),
        "fit the layers to so many synthetic samples, and not to given ones; `auto` without data records it",
    )
    task: Mapping[str, OutputKind] = setting(
        dict,
        Kind(_read_task, {"type": "object", "additionalProperties": {"enum": list(KINDS)}}, "OUTPUT=KIND", "pairs"),
        f"what an output is, for the summary and the searches: {', '.join(KINDS)}",
        QUANTIZE_AND_TUNE,
    )
    channels_last: bool = setting(
        False,
        SWITCH,
        "give the result [N, H, W, C] inputs in the place of [N, C, H, W] ones",
        QUANTIZE_AND_TUNE,
    )
    kv_cache: str = setting(
        "float",
        one_of(CACHE_TYPES),
        "the type of a language model's KV cache; int8 takes a quarter of the memory",
        QUANTIZE_AND_TUNE,
    )
    split_outputs: bool = setting(
        False,
        SWITCH,
        "write an output that packs unlike ranges, such as boxes and scores, as one output for each",
        QUANTIZE_AND_TUNE,
    )
    int8_share: float | None = setting(
        None,
        _SHARE,
        "the share of 4-bit weights that may be promoted to 8 bits, in the most sensitive layers",
        QUANTIZE,
    )
    int16_share: float | None = setting(
        None,
        _SHARE,
        "the share of the int8 activations that may be promoted to int16, in the most sensitive ops",
        QUANTIZE,
    )
    repeats: Repeats | None = setting(
        None,
        REPEATS,
        "what recovery may spend on repeating sensitive int8 channels; auto and tune write it",
    )
    memory: int | None = setting(
        None,
        Kind(_read_memory, {"type": ["number", "string"]}, "SIZE"),
        "the memory that llm_wi4, GPTQ and OSCAR may work in (default: up to half of the machine's)",
        ALL_COMMANDS,
        Calibration.READS,
    )
    effort: str = setting(
        "normal",
        one_of(EFFORTS),
        "how long a search for a recipe goes on (default: normal)",
        QUANTIZE_AND_TUNE,
    )

    @property
    def takes_any_type(self) -> bool:
        """Whether types are free of the fused kernels."""
        return self.format == "qdq" or self.export_only

    @property
    def has_integer_io(self) -> bool:
        """Whether `io` asks for integer inputs or outputs."""
        return any(dtype != "float" for dtype in self.io)

    @property
    def decodes(self) -> bool:
        """Whether the samples are an encoder's inputs, from which a decoder is to generate tokens."""
        return bool(self.prompt or self.stop or self.link or self.companion)

    @property
    def promotes(self) -> bool:
        """Whether a search has still to give sensitive ops wider types."""
        return bool(self.int8_share or self.int16_share)

    @property
    def steps(self) -> tuple[str, ...]:
        """The recovery steps that are listed. It is empty while a search has still to choose them."""
        return self.recovery if isinstance(self.recovery, tuple) else ()

    @property
    def cost(self) -> CostModel | None:
        """The model of the target's latency, or None if it has none for this format."""
        return self.target.cost(self.cpu) if self.format == "fused" else None

    @property
    def hazards(self) -> Hazards:
        """What a result must steer clear of, though no setting asks for it."""
        return Hazards.beside(self.target, self.takes_any_type)

    @property
    def cpu_kind(self) -> str:
        """The kind of CPU whose latency counts: the one that is named, or else this machine's."""
        return self.cpu or host_cpu()

    @property
    def fit_memory(self) -> int:
        """The most bytes that a fit may take to be at its best."""
        return self.memory or machine_memory() // 2

    @property
    def working_memory(self) -> int:
        """The bytes for work that goes piece by piece, and takes all that it is given."""
        return self.memory or DEFAULT_MEMORY

    def for_calibration(self) -> "Settings":
        """Return the settings that calibration reads, with all others at their defaults."""
        return self._only(Calibration.READS, Calibration.CHANGES_RANGES)

    def for_observed_ranges(self) -> "Settings":
        """Return the settings that change the ranges observed on samples, with all others at their defaults."""
        return self._only(Calibration.CHANGES_RANGES)

    def to_json(self) -> dict[str, Any]:
        """Return the settings that differ from their defaults, as JSON values."""
        defaults = vars(Settings())
        # A user's function cannot be saved, and the rules that a search has written no longer need it.
        values = vars(self) | {"task": {name: kind for name, kind in self.task.items() if isinstance(kind, str)}}
        return {key: plain(value) for key, value in values.items() if value != defaults[key]}

    def updated(self, options: Mapping[str, Any]) -> "Settings":
        """Return these settings, with the options that are not None in their place."""
        given = {key: value for key, value in options.items() if value is not None}
        return self._merged(Fields(given, "the options"), None)

    def with_recipe(self, fields: Fields, folder: Path | None) -> "Settings":
        """Return these settings, with those of a recipe's object form in their place. Paths start at `folder`."""
        fields.check_version(FORMAT_VERSION)
        return self._merged(Fields(migrated(fields.values), fields.place), folder, *_OTHER_KEYS)

    def _merged(self, fields: Fields, folder: Path | None, *other_keys: str) -> "Settings":
        fields.allow_only([*other_keys, *DECLARATIONS])
        changes = {}
        for key, declaration in DECLARATIONS.items():
            if fields.values.get(key) is not None:
                changes[key] = declaration.kind.read(fields, key, folder)
        merged = dataclasses.replace(self, **changes)
        # The target carries the runtime, so that every step has one thing to ask.
        return dataclasses.replace(merged, target=with_runtime(merged.target, merged.runtime))

    def _only(self, *uses: Calibration) -> "Settings":
        return Settings(**{key: value for key, value in vars(self).items() if DECLARATIONS[key].calibration in uses})


DECLARATIONS: dict[str, Declaration] = {
    field.name: field.metadata["declaration"] for field in dataclasses.fields(Settings)
}
