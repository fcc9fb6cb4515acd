"""A row of the op table for one custom op, from its entry in the registry."""

from ai_quant.errors import RecipeError
from ai_quant.model.graph import ABSENT, Graph, Op
from ai_quant.numerics import quantized_types
from ai_quant.ops.roles import Act, Bias, OpSpec, Role, Shared, Slot
from ai_quant.recipes.custom_ops import SIDES, CustomOp, Place
from ai_quant.recipes.quant_spec import QuantSpec


def custom_spec(graph: Graph, op: Op, entry: CustomOp) -> tuple[OpSpec, dict[Slot, QuantSpec]]:
    """Operands that the entry does not list, and those that are not float, get no role."""
    sides = op.inputs, op.outputs
    for is_output, index in entry.operands:
        if index >= len(sides[is_output]):
            raise RecipeError(
                f"{graph.source}: the custom op {graph.describe(op)} has {len(sides[is_output])} {SIDES[is_output]}, "
                f"so the index {index} of its spec is out of range; count from 0"
            )

    def is_float(place: Place) -> bool:
        tensor = sides[place[0]][place[1]]
        return tensor != ABSENT and graph.tensors[tensor].is_float

    places = list(filter(is_float, entry.operands))
    leaders = [entry.leader(place) for place in places]
    roles: tuple[list[Role], ...] = tuple([None] * len(side) for side in sides)
    forms = {}
    for place, leader in zip(places, leaders, strict=True):
        operand = entry.operands[leader]
        if operand.bias_of:
            has_scales = all(is_float((False, index)) for index in operand.bias_of)
            roles[place[0]][place[1]] = Bias(*operand.bias_of) if has_scales else None
            continue
        is_shared = leaders.count(leader) > 1
        roles[place[0]][place[1]] = Shared(group=leaders.index(leader)) if is_shared else Act()
        forms[Slot(op.id, *place)] = operand.form
    versions = dict.fromkeys(quantized_types.TYPES, op.version)
    return OpSpec(op.title, tuple(roles[0]), tuple(roles[1]), versions), forms
