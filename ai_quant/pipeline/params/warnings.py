"""The warnings that a Plan carries: ops that depart from their rule, idle overrides, and sensitive ops."""

from collections.abc import Iterable, Iterator

from ai_quant.errors import listing
from ai_quant.litert.model.graph import Graph, Op
from ai_quant.pipeline.params.plan import OpPlan
from ai_quant.pipeline.params.sensitive_ops import SensitiveOp
from ai_quant.recipes.config import Mode


def plan_warnings(graph: Graph, plans: list[OpPlan], sensitive_ops: list[SensitiveOp]) -> tuple[str, ...]:
    return (*_departures(graph, plans), *_idle_overrides(plans), *_sensitive_op_warnings(graph, sensitive_ops))


def _departures(graph: Graph, plans: Iterable[OpPlan]) -> Iterator[str]:
    """Yield one warning for each reason that made ops depart from their rule."""
    by_reason: dict[tuple[str, Mode], list[Op]] = {}
    for plan in plans:
        if plan.is_warned and (not plan.op.is_boundary or plan.mode is Mode.STATIC):
            for reason in dict.fromkeys((plan.reasons[0], *plan.surprises)):
                by_reason.setdefault((reason, plan.mode), []).append(plan.op)
    for (reason, mode), ops in by_reason.items():
        yield f"{listing(map(graph.describe, ops), 2)}: {reason}; the result is {mode}"


def _idle_overrides(plans: list[OpPlan]) -> Iterator[str]:
    """Yield a warning if some overrides name only operands that are not quantized."""
    uses = [
        (quant_spec.where, slot in plan.encodings) for plan in plans for slot, quant_spec in plan.quant_specs.items()
    ]
    used = {where for where, is_used in uses if is_used}
    idle = list(dict.fromkeys(where for where, _ in uses if where not in used))
    if idle:
        yield f"{listing(idle, 2)}: no effect, as no op quantizes that operand; see `ai-quant explain`"


def _sensitive_op_warnings(graph: Graph, sensitive_ops: list[SensitiveOp], most: int = 5) -> Iterator[str]:
    """Yield one warning for the ops that are fragile for one reason."""
    advice = "use the auto recipe, 16-bit activations or a no_quantize rule"
    for is_kept, end in ((True, "the result is float there"), (False, advice)):
        by_reason: dict[str, list[str]] = {}
        for sensitive in sensitive_ops:
            if bool(sensitive.kept) == is_kept:
                by_reason.setdefault(sensitive.why, []).append(graph.describe(sensitive.op))
        for why, (first, *others) in list(by_reason.items())[:most]:
            also = f" (so {'is' if len(others) == 1 else 'are'} {listing(others, 2)})" if others else ""
            yield f"{first} is fragile{also}, as {why}; {end}"
        if rest := [name for names in list(by_reason.values())[most:] for name in names]:
            yield f"{listing(rest, 2)} are fragile too; {end}"
