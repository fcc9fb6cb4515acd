"""The op version and the options that select a quantized kernel."""

from dataclasses import replace

from ai_quant.model.graph import Op
from ai_quant.params.plan import OpPlan


def for_kernel(plan: OpPlan, op: Op) -> Op:
    """Return `op` with the version and the options of the kernel that its plan selects."""
    kernel = plan.kernel
    spec = plan.spec
    if kernel is None or spec is None:
        return op
    features = [kernel]
    for encoding in plan.encodings.values():
        if encoding.dtype in ("int4", "int2"):
            features += [f"w{encoding.dtype[-1]}", f"{kernel}_w{encoding.dtype[-1]}"]
        if encoding.block or (encoding.qparams and encoding.qparams.per_channel):
            features.append(f"{kernel}_per_channel")
    if op.options is not None and kernel in spec.options:
        op = op.with_options(**spec.options[kernel])
    if op.option("quantizedBiasType"):
        op = op.with_options(quantizedBiasType=0)  # the default: int32, or int64 beside int16
    return replace(op, version=max(op.version, *(spec.versions.get(feature, 1) for feature in features)))
