"""Rotations and scalings as litert-quantizer's parameters, and back."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ai_quant.algorithms.base import Encoding
from ai_quant.algorithms.transforms import ColumnScaling, Rotation
from ai_quant.model.graph import Op
from ai_quant.ops.roles import Slot
from ai_quant.params.plan import OpPlan
from ai_quant.qtyping import OpToTensorParams, QuantTransformation, TensorTransformationParams, UniformQuantParams

_ROTATE = QuantTransformation.INSERT_HADAMARD_ROTATION
_ROTATE_DECOMPOSED = QuantTransformation.INSERT_DECOMPOSED_HADAMARD_ROTATION
_MULTIPLY = QuantTransformation.INSERT_MULTIPLY
FLOAT_STEPS = (QuantTransformation.NO_QUANTIZE, _ROTATE, _ROTATE_DECOMPOSED, _MULTIPLY)  # the tensor stays float


def described(plan: OpPlan, entries: list[TensorTransformationParams]) -> list[TensorTransformationParams]:
    """Return an op's entries, with its transform on the weights and on the tensor that undoes it."""
    weights = plan.encodings.get(Slot(plan.op.id, False, 1))
    if not (weights and weights.transform and entries[1].consumers):
        return entries
    transform = weights.transform
    (use,) = entries[1].consumers
    assert isinstance(use.parameters, UniformQuantParams)
    if isinstance(transform, Rotation):
        step = _ROTATE_DECOMPOSED if transform.is_decomposed else _ROTATE
        rotation = UniformQuantParams.HadamardRotationParams(np.ones(transform.size, np.int8), transform.size)
        parameters = replace(use.parameters, hadamard=rotation)
    else:
        step = _MULTIPLY
        parameters = replace(use.parameters, custom_algorithm_param={"multiplier": transform.multiplier})
    entries[1].consumers = [replace(use, parameters=parameters)]
    inserted = OpToTensorParams(use.subgraph_op_id, [step], parameters)
    if plan.op.kind == "EMBEDDING_LOOKUP":
        entries[-1].producer = inserted
    else:
        entries[0].consumers = [inserted]
    return entries


def attached(
    op: Op, entries: list[TensorTransformationParams], encodings: Mapping[Slot, Encoding]
) -> Mapping[Slot, Encoding]:
    """Return the encodings of a registered function, with the transform that its entries ask for."""
    slot = Slot(op.id, False, 1)
    uses = [use for entry in entries for use in (entry.producer, *(entry.consumers or ())) if use]
    for use in uses:
        steps = set(use.transformations)
        parameters = use.parameters
        if slot in encodings and isinstance(parameters, UniformQuantParams):
            if steps & {_ROTATE, _ROTATE_DECOMPOSED} and parameters.hadamard:
                rotation = Rotation(int(parameters.hadamard.hadamard_size), _ROTATE_DECOMPOSED in steps)
                return {**encodings, slot: replace(encodings[slot], transform=rotation)}
            if _MULTIPLY in steps and parameters.custom_algorithm_param:
                scaling = ColumnScaling(np.asarray(parameters.custom_algorithm_param["multiplier"], np.float32).ravel())
                return {**encodings, slot: replace(encodings[slot], transform=scaling)}
    return encodings
