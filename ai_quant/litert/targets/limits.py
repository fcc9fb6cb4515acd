"""`Limits`: the kernels that a device has for one kind of op."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from ai_quant.base.fields import Fields, pick
from ai_quant.errors import RecipeError
from ai_quant.litert.ops.kernel import DYNAMIC, Kernel
from ai_quant.numerics import quantized_types

KERNELS = ("float32", DYNAMIC, *quantized_types.TYPES)
WEIGHT_TYPES = ("float16", *quantized_types.TYPES)
GRANULARITIES = ("tensor", "channel", "block")
INTEGER_TYPES = ("bool", *(f"{sign}int{bits}" for bits in (2, 4, 8, 16, 32, 64) for sign in ("", "u")))
CHOICES = {
    "types": KERNELS,
    "weights": WEIGHT_TYPES,
    "granularities": GRANULARITIES,
    "integer_types": INTEGER_TYPES,
    "constant_integer_types": INTEGER_TYPES,
}


@dataclass(frozen=True)
class Limits:
    """The kernels that a target has for one kind of op. Each field is a key of a target's file."""

    types: tuple[str, ...] = KERNELS  # of its activations; "dynamic" is float32 ones beside integer weights
    weights: tuple[str, ...] = WEIGHT_TYPES
    granularities: tuple[str, ...] = GRANULARITIES
    max_version: int | None = None
    max_rank: int | None = None
    max_options: Mapping[str, float] = field(default_factory=dict)  # by the schema's field, such as "strideW"
    resize_factors: tuple[int, ...] = ()  # by which an op may enlarge height and width alike; any if empty
    integer_types: tuple[str, ...] = INTEGER_TYPES  # of computed operands without a scale
    constant_integer_types: tuple[str, ...] = INTEGER_TYPES  # of constants without a scale, such as axes
    constant_inputs: tuple[int, ...] = ()  # the positions of the inputs that must be constant
    max_inputs: int | None = None

    def breaches(self, kernel: Kernel) -> Iterator[str]:
        """Yield a reason for each limit that the kernel breaks."""
        yield from self._type_breaches(kernel)
        if kernel.version is not None and self.max_version is not None and kernel.version > self.max_version:
            yield f"it needs version {kernel.version}, and the target has {self.max_version}"
        if self.max_rank is not None and any(len(shape) > self.max_rank for shape in kernel.shapes):
            yield f"it has a tensor of more than {self.max_rank} axes"
        if kernel.shapes and self.resize_factors and not any(map(kernel.resizes_by, self.resize_factors)):
            yield f"it resizes by a factor other than {', '.join(map(str, self.resize_factors))}"
        for name, most in self.max_options.items():
            if kernel.option(name) > most:
                yield f"its {name} is over {most:g}"
        if self.max_inputs is not None and len(kernel.inputs) > self.max_inputs:
            yield f"it has more than {self.max_inputs} inputs"
        for position in self.constant_inputs:
            if any(tensor and not tensor.is_constant for tensor in kernel.stored[position : position + 1]):
                yield f"its input {position} is not a constant"

    def _type_breaches(self, kernel: Kernel) -> Iterator[str]:
        for dtype in kernel.types:
            if dtype not in self.types:
                yield f"the target has no {dtype} kernel for it"
        for dtype in kernel.weight_types:
            if dtype not in self.weights:
                yield f"the target has no {dtype} weights for it"
        for granularity in kernel.granularities:
            if granularity not in self.granularities:
                yield f"the target has no scales per {granularity} for it"
        if self.integer_types is not INTEGER_TYPES:
            for dtype in sorted(set(kernel.plain_integers(constant=False)) - set(self.integer_types)):
                yield f"the target has no plain {dtype} tensors for it"
        if self.constant_integer_types is not INTEGER_TYPES:
            for dtype in sorted(set(kernel.plain_integers(constant=True)) - set(self.constant_integer_types)):
                yield f"the target has no plain {dtype} constants for it"


LIMIT_KEYS = tuple(limit.name for limit in fields(Limits))


def parse_limits(given: Fields, base: Limits) -> Limits:
    """Return `base` with the limits that are given in their place."""
    changes: dict[str, Any] = {}
    for key in LIMIT_KEYS:
        if given.values.get(key) is None:
            continue
        if key in CHOICES:
            changes[key] = tuple(pick(value, CHOICES[key], given.where(key)) for value in given.texts(key))
        elif key == "max_options":
            options = given.child(key)
            changes[key] = {**base.max_options, **{name: options.get(name, float) for name in options.values}}
        elif key in ("resize_factors", "constant_inputs"):
            changes[key] = tuple(given.get(key, list))
            if not all(type(number) is int and number >= 0 for number in changes[key]):
                raise RecipeError(f"{given.where(key)}: not valid; give a list of whole numbers")
        else:
            changes[key] = given.get(key, int)
    return replace(base, **changes) if changes else base
