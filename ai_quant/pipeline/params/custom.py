"""A row of the op table for one custom op, from its entry in the registry."""

from ai_quant.errors import RecipeError
from ai_quant.litert.model.graph import ABSENT, Graph, Op
from ai_quant.litert.ops.roles import Act, Bias, OpSpec, Role, Shared, Slot
from ai_quant.numerics import quantized_types
from ai_quant.recipes.custom_ops import SIDES, CustomOp, Place
from ai_quant.recipes.quant_spec import QuantSpec


def custom_spec(graph: Graph, op: Op, entry: CustomOp) -> tuple[OpSpec, dict[Slot, QuantSpec]]:
    """Return the op's row and its operands' specs. Operands that are unlisted, or not float, get no role."""
    sides = op.inputs, op.outputs
    for is_output, index in entry.operands:
        if index >= len(sides[is_output]):
            raise RecipeError(
                f"{graph.source}: the custom op {graph.describe(op)} has {len(sides[is_output])} {SIDES[is_output]}, "
                f"so the index {index} of its spec is out of range; count from 0"
            )

    def is_float(place: Place) -> bool:
        is_output, index = place
        tensor = sides[is_output][index]
        return tensor != ABSENT and graph.tensors[tensor].is_float

    places = list(filter(is_float, entry.operands))
    leaders = [entry.leader(place) for place in places]
    roles: tuple[list[Role], ...] = tuple([None] * len(side) for side in sides)
    quant_specs = {}
    for place, leader in zip(places, leaders, strict=True):
        is_output, index = place
        operand = entry.operands[leader]
        if operand.bias_of:
            has_scales = all(is_float((False, position)) for position in operand.bias_of)
            roles[is_output][index] = Bias(*operand.bias_of) if has_scales else None
            continue
        is_shared = leaders.count(leader) > 1
        roles[is_output][index] = Shared(group=leaders.index(leader)) if is_shared else Act()
        quant_specs[Slot(op.id, *place)] = operand.quant_spec
    versions = dict.fromkeys(quantized_types.TYPES, op.version)
    return OpSpec(op.title, tuple(roles[0]), tuple(roles[1]), versions), quant_specs
