"""Constants that share a buffer keep one if their uses agree, and are otherwise split or refused."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ai_quant.algorithms.base import Encoding
from ai_quant.errors import PlanError
from ai_quant.litert.model.graph import ABSENT, Graph, Tensor
from ai_quant.litert.ops.roles import Slot
from ai_quant.pipeline.params.plan import OpPlan


class _Use(NamedTuple):
    tensor: Tensor
    encoding: Encoding | None  # None if it is read as it is


def check_shared_buffers(graph: Graph, plans: Iterable[OpPlan], strict: bool) -> list[OpPlan]:
    """Give compatible uses of a buffer one encoding. Raise for others if `strict`, and else note the split."""
    uses: dict[Hashable, list[_Use]] = {}  # by buffer, its uses that differ from each other
    checked = []
    for plan in plans:
        for position, tensor_id in enumerate(plan.op.inputs):
            if tensor_id == ABSENT:
                continue
            tensor = graph.tensors[tensor_id]
            if tensor.data is None:
                continue
            slot = Slot(plan.op.id, False, position)
            encoding = plan.encodings.get(slot)
            if encoding and not encoding.data:
                encoding = None  # the op reads floats
            earlier = uses.setdefault(tensor.data.key, [])
            match = next((use for use in earlier if _compatible(use.encoding, encoding)), None)
            if match is None:
                if earlier:
                    plan = _split(graph, plan, tensor, earlier[0].tensor, strict)
                earlier.append(_Use(tensor, encoding))
            elif encoding and match.encoding and _data_key(match.encoding) != _data_key(encoding):
                shared = replace(match.encoding, symmetric=encoding.symmetric)
                plan = replace(plan, encodings={**plan.encodings, slot: shared})
        checked.append(plan)
    return checked


def _data_key(encoding: Encoding) -> Hashable:
    assert encoding.data
    return encoding.data.key


def _compatible(first: Encoding | None, second: Encoding | None) -> bool:
    """Tell whether two uses of a buffer store the same bytes with the same qparams."""
    if not (first and first.data and second and second.data):
        return first is second
    if first.data.key == second.data.key:
        return True
    same_parameters = (first.dtype, first.qparams, first.block) == (second.dtype, second.qparams, second.block)
    return same_parameters and not first.block and np.array_equal(first.data.values(), second.data.values())


def _split(graph: Graph, plan: OpPlan, tensor: Tensor, other: Tensor, strict: bool) -> OpPlan:
    if strict:
        raise PlanError(
            f'{graph.source}: the tensors "{other.label}" and "{tensor.label}" share a buffer but do not have the '
            "same quantization parameters; give their ops one config, or turn strict mode off to split the buffer"
        )
    return plan.because(f'its shared buffer is split, as another use of "{other.label}" needs other parameters')
