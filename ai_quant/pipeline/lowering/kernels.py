"""The op version and the options that select a quantized kernel."""

from dataclasses import replace

from ai_quant.litert.model.graph import Op
from ai_quant.litert.ops.versions import kernel_version
from ai_quant.pipeline.params.plan import OpPlan


def for_kernel(plan: OpPlan, op: Op) -> Op:
    """Return `op` with the version and the options of the kernel that its plan selects."""
    kernel = plan.kernel
    spec = plan.spec
    if kernel is None or spec is None:
        return op
    encodings = plan.encodings.values()
    forms = [(e.dtype, bool(e.block or (e.qparams and e.qparams.per_channel))) for e in encodings]
    if op.options is not None and kernel in spec.options:
        op = op.with_options(**spec.options[kernel])
    if op.option("quantizedBiasType"):
        op = op.with_options(quantizedBiasType=0)  # the default: int32, or int64 beside int16
    return replace(op, version=max(op.version, kernel_version(spec, kernel, forms)))
