"""Constants that share a buffer keep one if their uses agree, and are otherwise split or refused."""

from collections.abc import Hashable, Iterable
from dataclasses import replace

import numpy as np

from ai_quant.algorithms.base import Encoding
from ai_quant.errors import PlanError
from ai_quant.model.graph import ABSENT, Graph, Tensor
from ai_quant.ops.roles import Slot
from ai_quant.params.plan import OpPlan


def check_shared_buffers(graph: Graph, plans: Iterable[OpPlan], strict: bool) -> list[OpPlan]:
    forms: dict[Hashable, list[tuple[Tensor, Encoding | None]]] = {}
    checked = []
    for plan in plans:
        for position, tensor_id in enumerate(plan.op.inputs):
            if tensor_id == ABSENT or (tensor := graph.tensors[tensor_id]).data is None:
                continue
            slot = Slot(plan.op.id, False, position)
            encoding = plan.encodings.get(slot)
            encoding = encoding if encoding and encoding.data else None  # without data, the op reads floats
            earlier = forms.setdefault(tensor.data.key, [])
            twin = next((form for form in earlier if _compatible(form[1], encoding)), None)
            if twin is None:
                if earlier:
                    plan = _split(graph, plan, tensor, earlier[0][0], strict)
                earlier.append((tensor, encoding))
            elif encoding and twin[1] and twin[1].data and encoding.data and twin[1].data.key != encoding.data.key:
                plan = replace(plan, encodings={**plan.encodings, slot: twin[1]})
        checked.append(plan)
    return checked


def _compatible(first: Encoding | None, second: Encoding | None) -> bool:
    if not (first and first.data and second and second.data):
        return first is second
    if first.data.key == second.data.key:
        return True
    same_parameters = (first.dtype, first.qparams, first.block) == (
        second.dtype,
        second.qparams,
        second.block,
    )
    return same_parameters and not first.block and np.array_equal(first.data.values(), second.data.values())


def _split(graph: Graph, plan: OpPlan, tensor: Tensor, other: Tensor, strict: bool) -> OpPlan:
    if strict:
        raise PlanError(
            f'{graph.source}: the tensors "{other.label}" and "{tensor.label}" share a buffer but do not have the '
            "same quantization parameters; give their ops one config, or turn strict mode off to split the buffer"
        )
    return plan.because(f'its shared buffer is split, as another use of "{other.label}" needs other parameters')
