"""A Plan as people read it: per op, the rule that won, the result, and why."""

import dataclasses
from collections import Counter
from dataclasses import dataclass
from typing import Any

from ai_quant.algorithms.base import Encoding
from ai_quant.app.report.page import Bars, Panel, Table, sentence
from ai_quant.app.report.weight_groups import (
    WeightGroup,
    group_lines,
    group_table,
    op_title,
    roles_if_layered,
    weight_groups,
)
from ai_quant.base import text
from ai_quant.litert.model.graph import Graph, Note
from ai_quant.litert.ops.composites import COMPOSITE
from ai_quant.pipeline.params.plan import OpPlan, Plan
from ai_quant.recipes.config import Mode
from ai_quant.recipes.rules import RuleMatch, RuleMatches, Scope

REMOVED = "removed"
_AS_ASKED = "as its rule asks"
_MOST_REASONS = 6
_HEADER = ("#", "op", "name", "rule", "result", "why")


@dataclass(frozen=True)
class OpExplanation:
    """What becomes of one op of the file."""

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
    title: str | None = None  # of a composite: its name
    role: str | None = None  # of a language model's weights, such as "layer 3 q_proj"

    @property
    def is_quantized(self) -> bool:
        return self.mode not in (Mode.FLOAT, REMOVED)

    def cells(self, with_subgraph: bool, name_length: int) -> tuple[str, ...]:
        """Return this op's row of the table."""
        place = text_of_place(self.subgraph if with_subgraph else None, self.index)
        name = text.shortened(self.role or self.name, name_length)
        return place, self.title or self.op, name, self.rule or "-", self.result, "; ".join(self.reasons)


@dataclass(frozen=True)
class Explanation:
    """The result of `explain`. `remarks` tell of choices that concern the whole model."""

    recipe: str
    ops: tuple[OpExplanation, ...]
    warnings: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()
    weight_groups: tuple[WeightGroup, ...] = ()  # of a language model
    highlights: tuple[str, ...] = ()  # the remarks that even a short summary has

    @property
    def real_ops(self) -> list[OpExplanation]:
        return [row for row in self.ops if row.index is not None]

    def counts(self) -> dict[str, int]:
        """Count how many of the file's ops end in each mode."""
        return dict(Counter(row.mode for row in self.real_ops).most_common())

    def left_alone(self) -> dict[str, list[str]]:
        """Return the kinds of the ops that are not quantized, by reason, the commonest first."""
        kinds: dict[str, list[str]] = {}
        for row in self.real_ops:
            if row.mode == Mode.FLOAT:
                kinds.setdefault(row.reasons[0], []).append(row.title or row.op)
        return dict(sorted(kinds.items(), key=lambda item: -len(item[1])))

    @property
    def counted_ops(self) -> str:
        counts = self.counts()
        removed = counts.pop(REMOVED, 0)
        total = sum(counts.values())
        quantized = total - counts.pop(Mode.FLOAT, 0)
        modes = f" ({', '.join(f'{count} {mode}' for mode, count in counts.items())})" if counts else ""
        merged = f", after {removed} more were folded away" if removed else ""
        return f"quantized {quantized} of {text.counted(total, 'op')}{modes}{merged}"

    def summary(self) -> list[str]:
        """Return a line of counts, a line for each of the commonest reasons to leave ops float, and the remarks."""
        left = list(self.left_alone().items())
        reasons = [f"  not {text.tally(kinds)}: {reason}" for reason, kinds in left[:_MOST_REASONS]]
        if rest := [kind for _, kinds in left[_MOST_REASONS:] for kind in kinds]:
            reasons.append(f"  not {text.tally(rest)}: other reasons, which `ai-quant explain` gives for each op")
        return [self.counted_ops, *reasons, *self.remarks]

    def to_json(self) -> dict[str, Any]:
        values = dataclasses.asdict(self)
        del values["highlights"]
        return {"counts": self.counts(), **values}

    def mode_bars(self) -> Bars:
        return Bars("Ops", list(self.counts().items()), str)

    def _repr_html_(self) -> str:
        rows = [row.cells(with_subgraph=row.subgraph > 0, name_length=60) for row in self.ops]
        return Panel(
            f"The plan of {self.recipe}",
            [sentence(line.strip()) for line in self.summary()],
            tables=[group_table(self.weight_groups), Table("Each op", _HEADER, rows, wrapped=[2, 4, 5])],
            bars=[self.mode_bars()],
            warnings=self.warnings,
        ).fragment()

    def __str__(self) -> str:
        is_nested = any(row.subgraph for row in self.ops)
        rows = [row.cells(with_subgraph=is_nested, name_length=48) for row in self.ops]
        return text.paragraph([*text.table([_HEADER, *rows]), "", *self.summary(), *group_lines(self.weight_groups)])


def explain_plan(
    original: Graph,
    rules: RuleMatches,
    plan: Plan,
    recipe: str,
    warnings: tuple[str, ...],
    later: tuple[Note, ...] = (),
) -> Explanation:
    """Explain each op of `original`, the model as it is in the file.

    `recipe` is the recipe's name, and `later` has the notes of the steps after planning.
    """
    notes: dict[int, list[str]] = {}
    for note in plan.graph.notes + later:
        notes.setdefault(note.op.origin, []).append(note.why)
    rows = []
    roles = roles_if_layered(original)
    forms = {}
    for subgraph in original.subgraphs:
        for index, op in enumerate(subgraph.all_ops, -1):
            planned = plan.ops.get(op.id)
            rule = planned.rule if planned else None
            row = OpExplanation(
                subgraph=subgraph.index,
                index=None if op.is_boundary else index,
                op=op.title,
                name=original.label_of(op),
                scope=Scope.of(original, op).names,
                rule=rule.title if rule else None,
                regex=rule.regex if rule else None,
                mode=planned.mode.value if planned else REMOVED,
                result=_result(planned) if planned else REMOVED,
                reasons=_reasons(planned, notes.get(op.id, []), rules[op.id]),
                title=op_title(op) if op.kind == COMPOSITE else None,
                role=str(roles[op.id]) if op.id in roles else None,
            )
            rows.append(row)
            forms[op.id] = row.result
    return Explanation(recipe, tuple(rows), warnings, weight_groups=weight_groups(original, roles, forms))


def text_of_place(subgraph: int | None, index: int | None) -> str:
    """Return an op's place as tables show it: its index, or "-" if it is virtual, after its subgraph if given."""
    place = "-" if index is None else str(index)
    return place if subgraph is None else f"{subgraph}:{place}"


def _reasons(planned: OpPlan | None, notes: list[str], match: RuleMatch) -> tuple[str, ...]:
    """Gather an op's reasons: the planner's, those of the passes, and those of the rules."""
    if planned is None:
        return tuple(notes) or (_AS_ASKED,)
    reasons = [*planned.reasons, *notes]
    if planned.rule:
        reasons += [f"{other.title} does not apply, as {why}" for other, why in match.declined]
        if planned.rule.why and planned.rule.why not in reasons:
            reasons.append(planned.rule.why)
    return tuple(reasons) or (_AS_ASKED,)


def _result(plan: OpPlan) -> str:
    """Describe an op's mode, with the type of its activations and the storage of its weights."""
    mode = plan.mode.value
    if plan.mode is Mode.STATIC and plan.plugin_result is None:
        mode = f"static {plan.kernel}"
    if plan.mode is Mode.FLOAT16 or not plan.formats:
        return mode
    weights = plan.encodings.get(next(iter(plan.formats)))
    return f"{mode}, {_storage(weights)}" if weights else mode


def _storage(weights: Encoding) -> str:
    if weights.block:
        return f"{weights.dtype} weights in blocks of {weights.block}"
    per_channel = weights.qparams and weights.qparams.per_channel
    return f"{weights.dtype} weights per {'channel' if per_channel else 'tensor'}"
