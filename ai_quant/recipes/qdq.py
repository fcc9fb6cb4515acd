"""The options of the QDQ form."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from dataclasses import fields as dataclass_fields
from pathlib import Path
from typing import Any

from ai_quant.base.fields import Fields, pick, plain
from ai_quant.litert.model.schema import OP_NAMES
from ai_quant.litert.ops.table import OPS
from ai_quant.recipes.support import op_kind, operation_name

CHOICES = {
    "weights": ("quantized", "float"),
    "pairs": ("shared", "per_consumer"),
    "biases": ("float", "rounded", "int32"),
    "activations": ("keep", "fold"),
}


@dataclass(frozen=True)
class QdqOptions:
    """Where the QDQ form puts its QUANTIZE and DEQUANTIZE ops, and what it stores as integers."""

    weights: str = "quantized"
    pairs: str = "shared"
    biases: str = "float"
    activations: str = "keep"  # what becomes of a RELU or a clip that the range makes needless
    no_output_pair: tuple[str, ...] = ()  # kinds of ops
    axes: Mapping[str, int] = field(default_factory=dict)  # of the channels of weights, by kind of op

    def to_json(self) -> dict[str, Any]:
        defaults = vars(QdqOptions())
        return {key: plain(value) for key, value in vars(self).items() if value != defaults[key]}


def parse_qdq(settings: Fields, key: str, _: Path | None) -> QdqOptions:
    """Read the setting `qdq`."""
    fields = settings.child(key)
    fields.allow_only([item.name for item in dataclass_fields(QdqOptions)])
    axes = fields.child("axes", {})
    weighted = [kind for kind, spec in OPS.items() if spec.weight]

    def kind(name: str, among: list[str], where: str) -> str:
        return op_kind(pick(name, dict.fromkeys([*among, *map(operation_name, among)]), fields.where(where)))

    return QdqOptions(
        **{name: fields.choice(name, choices, choices[0]) for name, choices in CHOICES.items()},
        no_output_pair=tuple(
            kind(n, list(OP_NAMES.values()), "no_output_pair") for n in fields.texts("no_output_pair")
        ),
        axes={kind(name, weighted, "axes"): axes.get(name, int) for name in axes.values},
    )
