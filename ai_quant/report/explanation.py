"""A Plan as people read it: per op, the rule that won, the result, and why."""

import dataclasses
from collections import Counter
from typing import Any

from ai_quant.algorithms.base import Encoding
from ai_quant.base import text
from ai_quant.base.frozen import frozen
from ai_quant.model.graph import Graph, Op
from ai_quant.ops.roles import Slot
from ai_quant.params.plan import OpPlan, Plan
from ai_quant.recipes.config import Mode
from ai_quant.recipes.rules import RuleMatches, Scope

REMOVED = "removed"


@frozen
class OpExplanation:
    subgraph: int
    index: int | None  # in the file; None for the virtual INPUT and OUTPUT
    op: str
    name: str
    scope: str  # what a rule's regex is searched in
    rule: str | None
    regex: str | None
    mode: str  # one of `Mode`, or "removed"
    result: str
    reasons: tuple[str, ...]

    @property
    def is_quantized(self) -> bool:
        return self.mode not in (Mode.FLOAT, REMOVED)


@frozen
class Explanation:
    recipe: str
    ops: tuple[OpExplanation, ...]
    warnings: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()

    @property
    def real_ops(self) -> list[OpExplanation]:
        return [row for row in self.ops if row.index is not None]

    def counts(self) -> dict[str, int]:
        """How many of the file's ops end in each mode."""
        return dict(Counter(row.mode for row in self.real_ops).most_common())

    def left_alone(self) -> dict[str, list[str]]:
        """The kinds of the ops that are not quantized, by reason, the commonest first."""
        kinds: dict[str, list[str]] = {}
        for row in self.real_ops:
            if row.mode == Mode.FLOAT:
                kinds.setdefault(row.reasons[0], []).append(row.op)
        return dict(sorted(kinds.items(), key=lambda item: -len(item[1])))

    def summary(self) -> list[str]:
        counts = self.counts()
        removed = counts.pop(REMOVED, 0)
        total = sum(counts.values())
        quantized = total - counts.pop(Mode.FLOAT, 0)
        modes = f" ({', '.join(f'{count} {mode}' for mode, count in counts.items())})" if counts else ""
        merged = f", after {removed} more were folded away" if removed else ""
        reasons = [f"  not {text.tally(kinds)}: {reason}" for reason, kinds in self.left_alone().items()]
        return [f"quantized {quantized} of {text.counted(total, 'op')}{modes}{merged}", *reasons, *self.remarks]

    def to_json(self) -> dict[str, Any]:
        return {"counts": self.counts(), **dataclasses.asdict(self)}

    def _repr_html_(self) -> str:
        from ai_quant.report.views import explanation_html

        return explanation_html(self)

    def __str__(self) -> str:
        is_nested = any(row.subgraph for row in self.ops)
        rows = [("#", "op", "name", "rule", "result", "why")]
        for row in self.ops:
            place = (f"{row.subgraph}:" if is_nested else "") + ("-" if row.index is None else str(row.index))
            rows.append(
                (place, row.op, text.shortened(row.name, 48), row.rule or "-", row.result, "; ".join(row.reasons))
            )
        return text.paragraph([*text.table(rows), "", *self.summary()])


def explain_plan(
    original: Graph, choices: RuleMatches, plan: Plan, recipe: str, warnings: tuple[str, ...]
) -> Explanation:
    notes: dict[int, list[str]] = {}
    for note in plan.graph.notes:
        notes.setdefault(note.op.origin, []).append(note.why)
    rows = []
    for subgraph in original.subgraphs:
        for index, op in enumerate(subgraph.all_ops, -1):
            planned, choice = plan.ops.get(op.id), choices[op.id]
            rule = planned and planned.rule
            reasons = [*(planned.reasons if planned else ()), *notes.get(op.id, ())]
            if rule:
                reasons += [f"{other.title} does not apply, as {why}" for other, why in choice.declined]
                reasons += [rule.why] if rule.why and rule.why not in reasons else []
            rows.append(
                OpExplanation(
                    subgraph.index,
                    None if op.is_boundary else index,
                    op.title,
                    original.label_of(op),
                    Scope.of(original, op).names,
                    rule.title if rule else None,
                    rule.regex if rule else None,
                    planned.mode.value if planned else REMOVED,
                    _result(planned, op) if planned else REMOVED,
                    tuple(reasons) or ("as its rule asks",),
                )
            )
    return Explanation(recipe, tuple(rows), warnings)


def _result(plan: OpPlan, op: Op) -> str:
    mode = f"static {plan.kernel}" if plan.mode is Mode.STATIC and plan.plugin_result is None else plan.mode.value
    weights = plan.encodings.get(next(iter(plan.formats), Slot(op.id, False, -1)))
    return f"{mode}, {_form(weights)}" if weights and plan.mode is not Mode.FLOAT16 else mode


def _form(weights: Encoding) -> str:
    if weights.block:
        return f"{weights.dtype} weights in blocks of {weights.block}"
    per_channel = weights.qparams and weights.qparams.per_channel
    return f"{weights.dtype} weights per {'channel' if per_channel else 'tensor'}"
