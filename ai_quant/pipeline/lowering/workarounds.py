"""The last step of lowering: work around what the target does not take, and write forms that are right everywhere."""

from collections.abc import Iterator
from dataclasses import replace

from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.graph import Graph, Note, Op
from ai_quant.litert.ops.kernel import unpacking_op
from ai_quant.litert.targets.hazards import COSTLY_FORMS, Hazards
from ai_quant.litert.targets.legalizer import Legalizer, severity
from ai_quant.litert.targets.placement import Kernels
from ai_quant.litert.targets.rules import Refusal
from ai_quant.litert.targets.target import Target
from ai_quant.litert.targets.workarounds import WORKAROUNDS
from ai_quant.pipeline.passes.dead_ops import drop_dead_ops

_SAFE_FORM = "written in a safe form, as "


def work_around(graph: Graph, target: Target) -> Graph:
    """Return the graph with a workaround in the place of each op for which one does better on the target."""
    if target.is_open or not target.workarounds:
        return graph
    # Workarounds keep ops off the CPU, so only a second round can tell where partitions start.
    for knows_partitions in (False, True):
        kernels = Kernels(graph)
        refusals = kernels.refusals(target.refusals)
        if not refusals:
            break
        starts = set(kernels.partition_starts(refusals)) if knows_partitions else set()
        legalizer = Legalizer(graph, target.refusals)
        for op in _suspects(graph, refusals):
            best = legalizer.best(op, target.workarounds, op in starts)
            if best.workarounds:
                legalizer.edit.replace_op(op, best.ops)
        graph = _finished(legalizer)
    return graph


def with_safe_forms(graph: Graph, hazards: Hazards, target: Target) -> Graph:
    """Return the graph with a workaround for each hazard that has one, unless the target would fare worse with it."""
    forms = hazards.safe_forms
    refusals = Kernels(graph).refusals(hazards.refusals) if forms else {}
    if not refusals:
        return graph
    legalizer = Legalizer(graph, hazards.refusals)

    def on_target(ops: list[Op]) -> tuple[int, int]:
        return severity(found for op in ops for found in legalizer.refusals(op, target.refusals))

    for op in _suspects(graph, refusals):
        best = legalizer.best(op, forms)
        is_in_vain = best.refusals and any(name in COSTLY_FORMS for name in best.workarounds)
        if best.workarounds and not is_in_vain and (target.is_open or on_target(best.ops) <= on_target([op])):
            mended = dict.fromkeys(r.device for r in legalizer.refusals(op, hazards.refusals) if r not in best.refusals)
            written = " and as ".join(WORKAROUNDS[name].result for name in best.workarounds)
            legalizer.edit.replace_op(op, best.ops, f"{_SAFE_FORM}{written}, for {' and '.join(mended)}")
    return _finished(legalizer)


def safe_form_notes(lowered: Graph) -> tuple[Note, ...]:
    """Return a note for each op that `with_safe_forms` has replaced."""
    return tuple(note for note in lowered.notes if note.why.startswith(_SAFE_FORM))


def _suspects(graph: Graph, refusals: dict[Op, Refusal]) -> Iterator[Op]:
    """Yield the refused ops in running order, but in the place of a constant's DEQUANTIZE the ops that read it."""
    for op in graph.ops():
        is_refused = op in refusals or any(unpacking_op(graph, i) in refusals for i in op.inputs)
        if is_refused and op.outputs and not unpacking_op(graph, op.outputs[0]):
            yield op


def _finished(legalizer: Legalizer) -> Graph:
    edited = legalizer.edit.finish_if_changed()
    if edited is legalizer.edit.graph:
        return edited
    before = legalizer.edit.graph
    graph = drop_dead_ops(_reshaped_once(_unpacked_once(edited, before), before))
    return replace(legalizer.with_names_restored(graph), notes=edited.notes)


def _unpacked_once(graph: Graph, before: Graph) -> Graph:
    """Let the ops that share a new constant share its DEQUANTIZE too."""
    edit = Edit(graph)
    first: dict[int, Op] = {}
    for op in graph.ops("DEQUANTIZE"):
        if op.inputs[0] not in before.tensors and first.setdefault(op.inputs[0], op) is not op:
            edit.remove_op(op)
            edit.redirect(op.outputs[0], first[op.inputs[0]].outputs[0])
    return edit.finish_if_changed()


def _reshaped_once(graph: Graph, before: Graph) -> Graph:
    """Join a new RESHAPE with one beside it, as between two layers, and drop what then changes nothing."""
    edit = Edit(graph)
    sources: dict[int, int] = {}  # for the result of each RESHAPE, the first tensor that holds its values
    for op in graph.ops("RESHAPE"):
        (result,) = op.outputs
        middle = op.inputs[0]
        source = sources[result] = sources.get(middle, middle)
        if source == middle or all(i in before.tensors for i in (source, middle, result)):
            continue
        first, between, last = (edit.tensors[i] for i in (source, middle, result))
        if result not in before.tensors and (first.shape, first.shape_signature) == (last.shape, last.shape_signature):
            edit.remove_op(op)
            edit.redirect(result, source)
        else:
            edit.replace_op(op, [replace(op, inputs=(source, *op.inputs[1:]))])
        if middle in before.tensors and source not in before.tensors and graph.sole_consumer(middle):
            edit.change_tensor(source, name=between.name, label=between.label)  # so that `compare` finds the layer
    return edit.finish_if_changed()
