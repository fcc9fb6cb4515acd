"""What a user can say about the quantization of one operand, in an override or in a custom op's spec."""

import math
from dataclasses import dataclass, field
from typing import Any

from ai_quant.base.fields import Fields, listed, shown
from ai_quant.errors import RecipeError
from ai_quant.numerics import affine, quantized_types
from ai_quant.recipes.config import BLOCK_SIZES

SPEC_KEYS = (
    *("type", "scale", "zero_point", "min", "max"),
    *("symmetric", "reduced_range", "min_real_range", "axis", "block_size"),
)
BIAS_TYPES = ("int32", "int64")
_NOT_BESIDE_SCALE = ("min", "max", "min_real_range")


@dataclass(frozen=True, eq=False)
class QuantSpec:
    """The quantization of one operand. What is absent follows the rule.

    Numbers are given once for the tensor, or once per slice along `axis`.
    """

    where: str = field(default="", repr=False)
    type: str | None = None
    scale: tuple[float, ...] = ()
    zero_point: tuple[int, ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    symmetric: bool | None = None
    reduced_range: bool = False
    min_real_range: float = 0.0
    axis: int | None = None
    block_size: int = 0

    @property
    def has_numbers(self) -> bool:
        return bool(self.scale or self.low or self.high)

    @property
    def sets_qparams(self) -> bool:
        """Whether it says more than a type."""
        return self.has_numbers or self.symmetric is not None or self.reduced_range or self.min_real_range > 0

    def error(self, problem: str) -> RecipeError:
        return RecipeError(f"{self.where}: {problem}")

    def check_zero_points(self, dtype: str) -> None:
        """Refuse zero points that `dtype` cannot hold, or that contradict `symmetric`."""
        first, last = 0, 0
        if dtype not in quantized_types.FLOAT8:
            first, last = quantized_types.quantized_range(dtype, self.reduced_range)
        outside = [point for point in self.zero_point if not first <= point <= last]
        if outside:
            raise self.error(f"the zero point {outside[0]} is outside {dtype}; give one from {first} to {last}")
        middle = quantized_types.centre(dtype, self.reduced_range)
        if self.symmetric and any(point != middle for point in self.zero_point):
            raise self.error(f"symmetric {dtype} has the zero point {middle}, which contradicts zero_point; drop one")


def parse_quant_spec(fields: Fields, *other_keys: str) -> QuantSpec:
    """Read and check a spec. `other_keys` may stand beside its own."""
    fields.allow_only([*SPEC_KEYS, *other_keys])
    spec = QuantSpec(
        fields.where(),
        fields.choice("type", (*quantized_types.TYPES, *BIAS_TYPES), None),
        _numbers(fields, "scale"),
        tuple(map(int, _numbers(fields, "zero_point", whole=True))),
        _numbers(fields, "min"),
        _numbers(fields, "max"),
        fields.get("symmetric", bool, None),
        fields.get("reduced_range", bool, False),
        fields.get("min_real_range", float, 0.0),
        fields.get("axis", int, None),
        fields.get("block_size", int, 0),
    )
    problem = _contradiction(spec, fields)
    if problem:
        raise spec.error(problem)
    if spec.type:
        spec.check_zero_points(spec.type)
    return spec


def _numbers(fields: Fields, key: str, whole: bool = False) -> tuple[float, ...]:
    given: Any = fields.get(key, default=())
    given = given.tolist() if hasattr(given, "tolist") else given
    values = listed(given)
    for value in values:
        is_number = isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= affine.FLOAT_MAX
        if not is_number or (whole and value != math.floor(value)):
            kind = "whole" if whole else "finite"
            raise RecipeError(f"{fields.where(key)}: {shown(value)} is not valid; give a {kind} number, or a list")
    return tuple(map(float, values))


def _contradiction(spec: QuantSpec, fields: Fields) -> str | None:
    """Return what is wrong with a spec as a whole, and the fix, or None."""
    lengths = {len(values) for values in (spec.scale, spec.zero_point, spec.low, spec.high) if len(values) > 1}
    rivals = [key for key in _NOT_BESIDE_SCALE if fields.values.get(key) is not None]
    if spec.scale and rivals:
        return f"scale and {rivals[0]} contradict each other; keep one"
    if spec.zero_point and not spec.scale:
        return "a zero_point needs a scale; add one, or give min and max"
    if spec.scale and min(spec.scale) < 2.0**-126:
        return f"the scale {min(spec.scale):g} is too small; give a positive, normal float32"
    if spec.min_real_range < 0:
        return "min_real_range is negative; give 0 or more"
    if len(lengths) > 1:
        return "its lists differ in length; give one value per channel in each"
    if spec.block_size and not (spec.block_size in BLOCK_SIZES and spec.scale and spec.axis is None):
        return f"block_size must be one of {str(BLOCK_SIZES)[1:-1]}, with one scale per block and no axis; correct it"
    if lengths and spec.axis is None and not spec.block_size:
        return "it has several values but no axis; add the axis of the channels"
    if spec.low and spec.high and any(a > b for a, b in _pairs(spec.low, spec.high)):
        return "min is above max; swap them"
    if spec.type in quantized_types.FLOAT8 and (spec.symmetric is False or spec.reduced_range):
        return "float8 is always symmetric, over its full range; drop that key"
    return None


def _pairs(first: tuple[float, ...], second: tuple[float, ...]) -> list[tuple[float, float]]:
    """Pair two lists, of which one may be a single value for all."""
    return [(first[i % len(first)], second[i % len(second)]) for i in range(max(len(first), len(second)))]
