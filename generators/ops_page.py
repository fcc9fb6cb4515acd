"""Make docs/ops.md from the op table and the built-in targets."""

from collections.abc import Iterator

from ai_quant.litert.model.graph import INPUT, OUTPUT
from ai_quant.litert.ops.roles import Fixed, OpSpec, Shared, Weight
from ai_quant.litert.ops.table import OPS
from ai_quant.litert.targets.files import builtin_device, builtin_targets
from ai_quant.recipes.support import kernel_bits
from generators.markdown import grouped, page, table

_STATIC = ("int8", "int16")
_INTRODUCTION = """
# Ops

These ops have a correct quantized kernel in LiteRT. Any other op stays float between conversions, and
`ai-quant explain` says so. An op's own operands can rule a kernel out: see [fallbacks](pipeline.md#fallbacks).
"""
_WEIGHTED = """
## Ops with weights

The columns give the bits of the weights in each mode. All of these ops also take weight-only and float16 rules. The
scales are the finest that the op takes. Recipes may call TRANSPOSE_CONV `CONV_2D_TRANSPOSE`.

Every rule gives CONV_3D and CONV_3D_TRANSPOSE weight-only or float16 filters. So it is with a table of at least 1,024
values that GATHER or GATHER_ND reads, unless the rule is static.
"""
_ACTIVATIONS = """
## Integer activations

An output has its `own` scale, one that it `shares` with the inputs, or one that is `fixed` in the kernel.
"""
_TARGETS = """
## By target

Each [target](targets.md) takes those ops in those types, with the exceptions below. `ai-quant targets NAME` prints its
float ops and its further limits.
"""


def ops_page() -> str:
    specs = sorted((spec for spec in OPS.values() if spec.name not in (INPUT, OUTPUT)), key=lambda spec: spec.name)
    static = [spec for spec in specs if _types(spec)]
    weighted = grouped((_weight_cells(spec, spec.weight), spec.name) for spec in specs if spec.weight)
    by_types = grouped(((", ".join(_types(spec)), _output_scale(spec)), spec.name) for spec in static)
    return page(
        _INTRODUCTION,
        _WEIGHTED,
        table(
            ("ops", "dynamic", "dynamic, blockwise", "static int8", "static int16", "scales"),
            ((", ".join(names), *cells) for cells, names in weighted.items()),
        ),
        _ACTIVATIONS,
        table(("types", "output scale", "ops"), ((*key, ", ".join(by_types[key])) for key in sorted(by_types))),
        _TARGETS,
        table(
            ("target", "takes", "ops"),
            (row for name in builtin_targets() if name != "cpu" for row in _exceptions(name, static)),
        ),
    )


def _types(spec: OpSpec) -> list[str]:
    return [dtype for dtype in _STATIC if dtype in spec.versions]


def _weight_cells(spec: OpSpec, weight: Weight) -> tuple[str, ...]:
    dynamic, *static = (kernel_bits(weight, k) if k in spec.versions else () for k in ("dynamic", *_STATIC))
    scales = "per channel" if weight.static_per_channel else "per channel; per tensor if static"
    widths = (", ".join(map(str, bits)) for bits in (dynamic, weight.blockwise, *static))
    return (*widths, "per tensor" if weight.axis is None else scales)


def _exceptions(name: str, specs: list[OpSpec]) -> Iterator[tuple[str, str, str]]:
    """Yield the rows of the ops that a target takes in fewer types than LiteRT does."""
    device = builtin_device(name)

    def taken(spec: OpSpec) -> tuple[str, ...]:
        limits = device.limits(spec.name)
        return tuple(dtype for dtype in _types(spec) if limits and dtype in limits.types)

    groups = grouped((taken(spec), spec.name) for spec in specs if list(taken(spec)) != _types(spec))
    for types in sorted(groups):
        yield f"`{name}`", f"only {types[0]}" if types else "no integers", ", ".join(groups[types])


def _output_scale(spec: OpSpec) -> str:
    role = next(iter(spec.outputs), None)
    if role is None:
        return "none"
    if isinstance(role, Fixed):
        return "fixed"
    if isinstance(role, Shared) or spec.variadic:  # a call hands its operands over as they are
        return "shares"
    return "own"
