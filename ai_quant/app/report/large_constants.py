"""Name the large constants that a Plan leaves as they are."""

from collections.abc import Hashable, Iterator

from ai_quant.base import text
from ai_quant.errors import listing
from ai_quant.litert.model.constants import Cast
from ai_quant.litert.model.graph import Op, Tensor
from ai_quant.litert.ops.roles import Slot
from ai_quant.numerics import dtypes
from ai_quant.pipeline.params.plan import Plan

_LEAST_BYTES = 16_000
_LEAST_SHARE = 0.02  # of the bytes of all constants


def large_constants(plan: Plan) -> Iterator[str]:
    """Yield a remark if some large constants of over 8 bits a value are not quantized."""
    sizes: dict[Hashable, int] = {}
    kept: dict[Hashable, tuple[Tensor, Op]] = {}
    for own in plan.ops.values():
        for position, index in enumerate(own.op.inputs):
            tensor = plan.graph.tensors.get(index)
            if tensor and tensor.data and tensor.data.nbytes >= _LEAST_BYTES:
                sizes[tensor.data.key] = tensor.data.nbytes
                is_wide = dtypes.is_numeric(tensor.dtype) and dtypes.bits(tensor.dtype) > 8
                is_encoded = Slot(own.op.id, False, position) in own.encodings
                if is_wide and not is_encoded and not isinstance(tensor.data, Cast):
                    kept.setdefault(tensor.data.key, (tensor, own.op))
    least = _LEAST_SHARE * sum(sizes.values())
    large = sorted((key for key in kept if sizes[key] >= least), key=lambda key: -sizes[key])
    names = []
    for key in large:
        tensor, op = kept[key]
        names.append(f'"{text.shortened(tensor.label, 48)}" ({text.size(sizes[key])} of {tensor.dtype}, in {op.title})')
    if names:
        yield f"large constants that stay as they are: {listing(names, 4)}"
