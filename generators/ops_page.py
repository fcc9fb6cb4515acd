"""Make docs/ops.md from the op table and the built-in targets."""

from collections.abc import Iterator

from ai_quant.litert.model.graph import INPUT, OUTPUT
from ai_quant.litert.ops.roles import Fixed, OpSpec, Shared, Weight
from ai_quant.litert.ops.table import OPS
from ai_quant.litert.targets.files import builtin_device, builtin_targets
from ai_quant.recipes.support import kernel_bits
from generators.markdown import page, table

_STATIC = ("int8", "int16")
_INTRODUCTION = """
# Ops

These ops have a correct quantized kernel in LiteRT. Any other op stays float between conversions, and
`ai-quant explain` says so. An op's own operands can rule a kernel out: see [fallbacks](pipeline.md#fallbacks).
"""
_WEIGHTED = """
## Ops with weights

The columns give the bit widths of the weights in each mode. All of these ops also take weight-only and float16
rules. The scales are the finest that the op takes; a rule may ask for one per tensor. Recipes may call
TRANSPOSE_CONV `CONV_2D_TRANSPOSE`.

CONV_3D and CONV_3D_TRANSPOSE have no such kernel, so every rule gives them weight-only or float16 filters. So it is
with a table of at least 1,024 values that GATHER or GATHER_ND reads, unless the rule is static. It has a scale for each
row, or for each column if its rows are shorter than 64. Filters are float again once the model is loaded.
So is a table, but for its [safe form](targets.md#without-a-target), which dequantizes only the rows that are read.
"""
_ACTIVATIONS = """
## Integer activations

An output has its `own` scale, one that it `shares` with the inputs, or one that is `fixed` in the kernel. The
columns of the [targets](targets.md) give the types that each takes. Targets have further limits, and float ops
of their own: `ai-quant targets NAME` prints them all.
"""


def ops_page() -> str:
    specs = sorted((spec for spec in OPS.values() if spec.name not in (INPUT, OUTPUT)), key=lambda spec: spec.name)
    targets = [name for name in builtin_targets() if name != "cpu"]
    return page(
        _INTRODUCTION,
        _WEIGHTED,
        table(
            ("op", "dynamic", "dynamic, blockwise", "static int8", "static int16", "scales"),
            (_weight_row(spec, spec.weight) for spec in specs if spec.weight),
        ),
        _ACTIVATIONS,
        table(("op", "LiteRT", "output scale", *targets), _activation_rows(specs, targets)),
    )


def _weight_row(spec: OpSpec, weight: Weight) -> list[str]:
    dynamic, *static = (kernel_bits(weight, k) if k in spec.versions else () for k in ("dynamic", *_STATIC))
    scales = "per channel" if weight.static_per_channel else "per channel; per tensor if static"
    widths = (", ".join(map(str, bits)) for bits in (dynamic, weight.blockwise, *static))
    return [spec.name, *widths, "per tensor" if weight.axis is None else scales]


def _activation_rows(specs: list[OpSpec], names: list[str]) -> Iterator[list[str]]:
    targets = [builtin_device(name) for name in names]
    for spec in specs:
        types = [dtype for dtype in _STATIC if dtype in spec.versions]
        if types:
            limits = (target.limits(spec.name) for target in targets)
            taken = (", ".join(dtype for dtype in types if limit and dtype in limit.types) for limit in limits)
            yield [spec.name, ", ".join(types), _output_scale(spec), *taken]


def _output_scale(spec: OpSpec) -> str:
    role = next(iter(spec.outputs), None)
    if role is None:
        return ""
    if isinstance(role, Fixed):
        return "fixed"
    if isinstance(role, Shared) or spec.variadic:  # a call hands its operands over as they are
        return "shares"
    return "own"
