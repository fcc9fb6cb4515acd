"""The registry that tells how the operands of custom ops are quantized."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ai_quant.base.fields import Fields, plain, shown
from ai_quant.errors import RecipeError
from ai_quant.recipes.quant_spec import QuantSpec, parse_quant_spec

SIDES = ("inputs", "outputs")
Place = tuple[bool, int]  # whether it is an output, and its index
OperandSpecs = Mapping[int, Mapping[str, Any]]


@dataclass(frozen=True)
class Operand:
    """How one operand of a custom op is quantized: by a spec of its own, as another, or as a bias."""

    quant_spec: QuantSpec
    same_as: Place | None = None
    bias_of: tuple[int, int] | None = None  # its scale is the product of those of two inputs


@dataclass(frozen=True)
class CustomOp:
    """The operands of one custom op, with the JSON that they were read from."""

    given: Mapping[str, Any]
    operands: Mapping[Place, Operand] = field(compare=False)

    def to_json(self) -> Any:
        return plain(self.given)

    def leader(self, place: Place) -> Place:
        """Return the operand whose spec this one shares, at the end of any chain."""
        while target := self.operands[place].same_as:
            place = target
        return place


class CustomOps:
    """A registry to pass to `ai_quant.quantize` as `custom_ops`. A spec has the keys of an override, or `same_as`.

    >>> ops = CustomOps().register("Halve", inputs={0: {}}, outputs={0: {"same_as": {"input": 0}}})
    """

    def __init__(self) -> None:
        self._ops: dict[str, CustomOp] = {}

    def register(
        self, name: str, inputs: OperandSpecs | None = None, outputs: OperandSpecs | None = None
    ) -> "CustomOps":
        """Give the custom op `name` a spec per operand index, and return this registry."""
        given = plain({"inputs": inputs or {}, "outputs": outputs or {}})
        self._ops[name] = _custom_op(Fields(given, f"the custom op {shown(name)}"))
        return self

    def to_json(self) -> dict[str, Any]:
        return plain(self._ops)


def parse_custom_ops(fields: Fields, key: str, _: Path | None) -> dict[str, CustomOp]:
    """Read the setting `custom_ops`."""
    ops = Fields(plain(fields.get(key)), fields.where(key))
    return {name: _custom_op(Fields(value, f"{ops.where()}, {shown(name)}")) for name, value in ops.values.items()}


def _custom_op(fields: Fields) -> CustomOp:
    fields.allow_only(SIDES)
    operands: dict[Place, Operand] = {}
    for side in SIDES:
        specs = fields.child(side, {})
        for index in specs.values:
            if not (index.isascii() and index.isdigit() and len(index) < 6):
                raise RecipeError(f"{specs.where()}: the index {shown(index)} is out of range; count from 0")
            operands[side == "outputs", int(index)] = _operand(specs.child(index))
    if not operands:
        raise RecipeError(f"{fields.where()}: it lists no operand; add inputs or outputs")
    for place, operand in operands.items():
        _check_references(place, operand, operands)
    return CustomOp(fields.values, operands)


def _operand(fields: Fields) -> Operand:
    spec = parse_quant_spec(fields, "same_as", "bias_of")
    if len(fields.values) > 1 and not fields.values.keys().isdisjoint(("same_as", "bias_of")):
        raise spec.error("same_as and bias_of settle everything, so other keys contradict them; drop those")
    if "same_as" in fields.values:
        target = fields.child("same_as")
        target.allow_only(("input", "output"))
        if len(target.values) != 1:
            raise spec.error('same_as names one operand; write {"input": 0} or {"output": 0}')
        (side,) = target.values
        return Operand(spec, same_as=(side == "output", target.get(side, int)))
    factors = fields.get("bias_of", list, None)
    if factors is not None and [type(index) for index in factors] != [int, int]:
        raise spec.error("bias_of lists the indices of two inputs; write it as [0, 1]")
    return Operand(spec, bias_of=None if factors is None else (factors[0], factors[1]))


def _check_references(place: Place, operand: Operand, operands: Mapping[Place, Operand]) -> None:
    """Refuse a `same_as` or `bias_of` that names an operand without a scale, or leads in a circle."""
    targets = [(False, index) for index in operand.bias_of or ()]
    if operand.same_as:
        targets.append(operand.same_as)
    for is_output, index in targets:
        if (is_output, index) not in operands or operands[is_output, index].bias_of:
            raise operand.quant_spec.error(
                f"it refers to {SIDES[is_output][:-1]} {index}, which has no scale; give it a spec"
            )
    seen = {place}
    while operand.same_as and operand.same_as in operands:
        if operand.same_as in seen:
            raise operand.quant_spec.error(
                "same_as goes round in a circle; give one of those operands a spec of its own"
            )
        seen.add(operand.same_as)
        operand = operands[operand.same_as]
