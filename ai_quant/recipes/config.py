"""The `op_config` of a rule. Class and field names are litert-quantizer's."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ai_quant.base.enums import StrEnum
from ai_quant.base.fields import Fields, member, resembles
from ai_quant.errors import RecipeError

BLOCK_SIZES = (32, 64, 128, 256)
BIT_WIDTHS = (2, 4, 8, 16, 32)
RANGE_KEYS = ("range_method", "percentile")  # the algorithm_params of activations
DEFAULT_PERCENTILE = 99.99
# Keys that litert-quantizer's recipes carry beside the tensor config's own.
_OLD_KEYS = ("block_size", "channel_wise")
_FLOAT8_NAMES = {"float8": "float8_e4m3fn", "float_e5m28": "float8_e5m2"}


class ComputePrecision(StrEnum):
    """Whether an op computes on integers, or on floats that are dequantized for it."""

    INTEGER = "INTEGER"
    FLOAT = "FLOAT"


class TensorDataType(StrEnum):
    """The family of a tensor's type. The number of bits completes it."""

    INT = "INT"
    UINT = "UINT"
    FLOAT = "FLOAT"  # at 8 bits, E4M3FN
    FLOAT_E5M2 = "FLOAT_E5M2"


class QuantGranularity(StrEnum):
    """How many values share one scale."""

    TENSORWISE = "TENSORWISE"
    CHANNELWISE = "CHANNELWISE"
    BLOCKWISE_32 = "BLOCKWISE_32"
    BLOCKWISE_64 = "BLOCKWISE_64"
    BLOCKWISE_128 = "BLOCKWISE_128"
    BLOCKWISE_256 = "BLOCKWISE_256"


class RangeMethod(StrEnum):
    """How an activation's range is taken from its statistics."""

    MIN_MAX = "min_max"
    PERCENTILE = "percentile"
    MSE = "mse"
    ENTROPY = "entropy"
    MOVING_AVERAGE = "moving_average"


class Mode(StrEnum):
    """What happens to an op."""

    FLOAT = "float"
    FLOAT16 = "float16"
    WEIGHT_ONLY = "weight-only"
    DYNAMIC = "dynamic"
    STATIC = "static"


@dataclass(frozen=True)
class TensorQuantizationConfig:
    """How the weights or the activations of an op are quantized."""

    num_bits: int
    symmetric: bool = True
    granularity: QuantGranularity = QuantGranularity.TENSORWISE
    dtype: TensorDataType = TensorDataType.INT
    algorithm_params: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "granularity", member(QuantGranularity, self.granularity, "granularity"))
        object.__setattr__(self, "dtype", member(TensorDataType, self.dtype, "dtype"))

    @property
    def storage(self) -> str:
        """The tensor type, such as "int8"."""
        name = f"{self.dtype.lower()}{self.num_bits}"
        return _FLOAT8_NAMES.get(name, name)

    def as_type(self, storage: str) -> "TensorQuantizationConfig":
        """Return this config for another tensor type, such as "int4"."""
        name = next((own for own, other in _FLOAT8_NAMES.items() if other == storage), storage)
        family = max((member for member in TensorDataType if name.startswith(member.lower())), key=len)
        return dataclasses.replace(self, dtype=family, num_bits=int(name[len(family) :]))

    @property
    def block(self) -> int:
        """The number of weights in a block, or 0 unless they are blockwise."""
        return int(self.granularity.partition("_")[2] or 0)

    @property
    def range_method(self) -> RangeMethod:
        return _parse_range_method(Fields(self.algorithm_params, "algorithm_params"))[0]

    @property
    def percentile(self) -> float:
        return _parse_range_method(Fields(self.algorithm_params, "algorithm_params"))[1]

    def to_dict(self) -> dict[str, Any]:
        values: dict[str, Any] = vars(self) | {"granularity": self.granularity.value, "dtype": self.dtype.value}
        params = dict(values.pop("algorithm_params"))
        if params:
            values["algorithm_params"] = params
        return values

    @classmethod
    def from_dict(cls, params: Mapping[str, Any]) -> "TensorQuantizationConfig":
        return _tensor_config(Fields(params, "the tensor config"))


@dataclass(frozen=True)
class OpQuantizationConfig:
    """How an op is quantized. Its fields together decide its `mode`."""

    activation_tensor_config: TensorQuantizationConfig | None = None
    weight_tensor_config: TensorQuantizationConfig | None = None
    compute_precision: ComputePrecision = ComputePrecision.FLOAT
    explicit_dequantize: bool = False
    skip_checks: bool = False
    min_weight_elements: int = 0

    def __post_init__(self) -> None:
        precision = member(ComputePrecision, self.compute_precision, "compute_precision")
        object.__setattr__(self, "compute_precision", precision)

    @property
    def mode(self) -> Mode:
        if self.weight_tensor_config is None:
            return Mode.FLOAT
        if self.compute_precision is ComputePrecision.INTEGER:
            return Mode.STATIC if self.activation_tensor_config else Mode.DYNAMIC
        is_cast = self.weights.dtype is TensorDataType.FLOAT and self.weights.num_bits != 8
        return Mode.FLOAT16 if is_cast else Mode.WEIGHT_ONLY

    def as_weight_only(self) -> "OpQuantizationConfig":
        """Return the config that stores the same weights, and computes in float."""
        weights = self.weights
        if weights.block:  # DEQUANTIZE takes no blocks
            weights = dataclasses.replace(weights, granularity=QuantGranularity.CHANNELWISE)
        return OpQuantizationConfig(None, weights, ComputePrecision.FLOAT, True, False, self.min_weight_elements)

    @property
    def weights(self) -> TensorQuantizationConfig:
        assert self.weight_tensor_config, "only configs that quantize have weights"
        return self.weight_tensor_config

    @property
    def activations(self) -> TensorQuantizationConfig:
        assert self.activation_tensor_config, "only static configs have activations"
        return self.activation_tensor_config

    def to_dict(self) -> dict[str, Any]:
        values = {key: value for key, value in vars(self).items() if value is not None}
        tensors = {key: value.to_dict() for key, value in values.items() if key.endswith("_tensor_config")}
        return values | tensors | {"compute_precision": self.compute_precision.value}

    @classmethod
    def from_dict(cls, params: Mapping[str, Any]) -> "OpQuantizationConfig":
        return parse_op_config(Fields(params, "the op config"))


def parse_op_config(fields: Fields) -> OpQuantizationConfig:
    """Read and check the `op_config` of a rule."""
    fields.allow_only([item.name for item in dataclasses.fields(OpQuantizationConfig)])
    is_static = fields.get("activation_tensor_config", default=None) is not None
    smallest = fields.get("min_weight_elements", int, 0)
    if smallest < 0:
        raise RecipeError(f"{fields.where('min_weight_elements')}: {smallest} is negative; give 0 or more")
    if is_static:
        # The method is checked now, while its place is known. It may stand in either object.
        activations = fields.child("activation_tensor_config")
        _parse_range_method(activations)
        _parse_range_method(activations.child("algorithm_params", {}))
    return OpQuantizationConfig(
        _tensor_config(fields.child("activation_tensor_config")) if is_static else None,
        _tensor_config(fields.child("weight_tensor_config")),
        fields.member("compute_precision", ComputePrecision.FLOAT),
        fields.get("explicit_dequantize", bool, False),
        fields.get("skip_checks", bool, False),
        smallest,
    )


def _parse_range_method(fields: Fields) -> tuple[RangeMethod, float]:
    """Return the range method and the percentile. A percentile alone implies its method."""
    percentile = fields.get("percentile", float, None)
    if percentile is not None and not 50 < percentile <= 100:
        raise RecipeError(f"{fields.where('percentile')}: {percentile} is not valid; give a number such as 99.99")
    default = RangeMethod.MIN_MAX if percentile is None else RangeMethod.PERCENTILE
    return fields.member("range_method", default), percentile or DEFAULT_PERCENTILE


def _tensor_config(fields: Fields) -> TensorQuantizationConfig:
    own_keys = [item.name for item in dataclasses.fields(TensorQuantizationConfig)]
    # Other keys are parameters of the algorithm, as in litert-quantizer, unless they look like a misspelling.
    known_keys = [*own_keys, *_OLD_KEYS]
    loose = {key: value for key, value in fields.values.items() if not resembles(key, known_keys)}
    fields.allow_only([*known_keys, *loose], known_keys)
    bits = fields.get("num_bits", int)
    block = fields.get("block_size", int, 0)
    for key, value, known in (("num_bits", bits, BIT_WIDTHS), ("block_size", block, (0, *BLOCK_SIZES))):
        if value not in known:
            raise RecipeError(f"{fields.where(key)}: {value} is not valid; use one of {str(known)[1:-1]}")
    return TensorQuantizationConfig(
        bits,
        fields.get("symmetric", bool, True),
        QuantGranularity(f"BLOCKWISE_{block}") if block else fields.member("granularity", QuantGranularity.TENSORWISE),
        fields.member("dtype", TensorDataType.INT),
        {**fields.get("algorithm_params", dict, {}), **loose},
    )


def dynamic_config(bits: int = 8, granularity: str = "CHANNELWISE") -> OpQuantizationConfig:
    """Return the config for integer weights, with activations that are quantized at run time."""
    weights = TensorQuantizationConfig(bits, granularity=member(QuantGranularity, granularity, "granularity"))
    return OpQuantizationConfig(None, weights, ComputePrecision.INTEGER)


def weight_only_config(bits: int = 8, granularity: str = "CHANNELWISE") -> OpQuantizationConfig:
    """Return the config for integer weights that are dequantized for a float op."""
    return OpQuantizationConfig(None, dynamic_config(bits, granularity).weights, explicit_dequantize=True)


def static_config(
    activation_bits: int = 8, weight_bits: int = 8, granularity: str = "CHANNELWISE"
) -> OpQuantizationConfig:
    """Return the config for integer weights and calibrated integer activations."""
    activations = TensorQuantizationConfig(activation_bits, symmetric=activation_bits == 16)
    return dataclasses.replace(dynamic_config(weight_bits, granularity), activation_tensor_config=activations)
