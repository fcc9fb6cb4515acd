"""Show a language model's weights by role, with the layers that each role and form covers."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from ai_quant.app.report.page import Table
from ai_quant.base import text
from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.ops.composites import composite_name
from ai_quant.litert.ops.weight_roles import WeightRole, weight_roles

_HEADER = ("role", "layers", "shape", "form")
TITLE = "weights, by role"


@dataclass(frozen=True)
class WeightGroup:
    """The matrices that have one role, one shape and one form."""

    role: str
    layers: tuple[int, ...]  # none for a matrix outside the layers
    shape: tuple[int, ...]
    form: str


def roles_if_layered(graph: Graph) -> dict[int, WeightRole]:
    """Return the roles of the weights by op id, if the model is a stack of named layers with a KV cache or a table."""
    if not any(graph.ops("EMBEDDING_LOOKUP", "DYNAMIC_UPDATE_SLICE", "STABLEHLO_COMPOSITE")):
        return {}
    roles = weight_roles(graph)
    return roles if any(role.layer is not None for role in roles.values()) else {}


def weight_groups(graph: Graph, roles: Mapping[int, WeightRole], forms: Mapping[int, str]) -> tuple[WeightGroup, ...]:
    """Group the matrices of `graph`. `forms` says by op id how each is stored."""
    layers: dict[tuple[str, tuple[int, ...], str], set[int]] = {}
    for op in graph.ops():
        if op.id in roles and op.id in forms:
            role = roles[op.id]
            own = layers.setdefault((role.role, graph.tensors[op.inputs[1]].shape, forms[op.id]), set())
            if role.layer is not None:
                own.add(role.layer)
    order = list(dict.fromkeys(key[0] for key in layers))
    keys = sorted(layers, key=lambda key: order.index(key[0]))
    return tuple(WeightGroup(key[0], tuple(sorted(layers[key])), key[1], key[2]) for key in keys)


def stored_forms(graph: Graph, roles: Mapping[int, WeightRole]) -> dict[int, str]:
    """Return, by op id, the type in which the file holds each matrix, with its block size if it has one."""
    forms = {}
    for op in graph.ops():
        if op.id in roles:
            weights = graph.tensors[op.inputs[1]]
            block = getattr(weights.qparams and weights.qparams.details, "blockSize", 0)
            forms[op.id] = f"{weights.dtype} in blocks of {block}" if block else weights.dtype
    return forms


def role_names(graph: Graph, roles: Mapping[int, WeightRole]) -> dict[Hashable, str]:
    """Return a name for each buffer of weights that has a role, by the buffer's key."""
    constants = ((graph.constant(op.inputs[1]), roles[op.id]) for op in graph.ops() if op.id in roles)
    return {data.key: str(role) for data, role in constants if data}


def op_title(op: Op) -> str:
    """Return the kind of an op, and for a composite its name."""
    return composite_name(op) or op.title


def group_lines(groups: Sequence[WeightGroup]) -> list[str]:
    """Return the table as text, or nothing if there are no groups."""
    return [TITLE, *text.table([_HEADER, *_rows(groups)], "  ")] if groups else []


def group_table(groups: Sequence[WeightGroup]) -> Table:
    return Table(TITLE.capitalize(), _HEADER, _rows(groups), wrapped=[1])


def _rows(groups: Sequence[WeightGroup]) -> list[tuple[str, ...]]:
    return [(group.role, _runs(group.layers), str(list(group.shape)), group.form) for group in groups]


def _runs(numbers: Iterable[int]) -> str:
    """Write ascending numbers as runs, such as "0-3, 7"."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs) or "-"
