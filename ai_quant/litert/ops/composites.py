"""Composites: ops with a name that a runtime may have a kernel for, and a subgraph that computes the same."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.graph import ABSENT, Graph, Op

COMPOSITE = "STABLEHLO_COMPOSITE"
RMS_NORM = "odml.rms_norm"
# The kernels of the other composites of this family take only float32, as XNNPACK's for attention does.
_KERNEL_FAMILY = "odml."
_TAKE_INTEGERS = ("odml.npu_call", RMS_NORM, "odml.l2_norm")


def composite_name(op: Op) -> str:
    """Return the name of a composite, or "" for any other op."""
    return name_in(op.options) if op.kind == COMPOSITE else ""


def name_in(options: Any) -> str:
    """Return the name that the options of a composite give."""
    name = getattr(options, "name", None)
    return name.decode(errors="replace") if isinstance(name, bytes) else name or ""


def has_kernel(op: Op) -> bool:
    """Tell whether a runtime may implement this composite by name, and so never run its subgraph."""
    return composite_name(op).startswith(_KERNEL_FAMILY)


def has_float_kernel(op: Op) -> bool:
    """Tell whether a runtime implements this composite by name, and only for floats."""
    return has_kernel(op) and composite_name(op) not in _TAKE_INTEGERS


def inline_composites(graph: Graph, is_wanted: Callable[[Op], bool] = lambda op: True) -> Graph:
    """Return the graph with copies of their subgraphs in the place of the signatures' composites, at any depth."""
    edit = Edit(graph)

    def expand(op: Op) -> list[Op]:
        if op.kind != COMPOSITE or not is_wanted(op):
            return [op]
        body = graph.subgraphs[op.called_subgraphs[0]]
        outer = dict(zip(body.inputs + body.outputs, op.inputs + op.outputs, strict=False))
        if len(outer) != len(op.inputs + op.outputs):  # it returns an input, or one tensor twice
            return [op]
        for i in body.tensors:
            if i not in outer:
                outer[i] = edit.copy_tensor(graph.tensors[i], "inlined")
        outer[ABSENT] = ABSENT
        ops = []
        for inner in body.ops:
            copy = edit.emit(inner, inner.kind, [outer[i] for i in inner.inputs], [outer[i] for i in inner.outputs])
            ops += expand(replace(inner, id=copy.id, inputs=copy.inputs, outputs=copy.outputs, made_from=inner.origin))
        return ops

    for index in sorted({signature.subgraph for signature in graph.entry_points}):
        for op in graph.subgraphs[index].ops:
            expanded = expand(op)
            if expanded != [op]:
                edit.replace_op(op, expanded)
    return edit.finish_if_changed()
