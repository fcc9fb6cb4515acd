"""Write the recipe that gives each op of a model the precision that was chosen for it."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cached_property

from ai_quant.data.split import Split
from ai_quant.litert.model.graph import INPUT, OUTPUT, Graph, Op
from ai_quant.litert.ops.dynamic_range import wide_range_layers
from ai_quant.litert.ops.kernel import DYNAMIC, Kernel
from ai_quant.pipeline.build import prepare, sensitive_ops
from ai_quant.pipeline.job import Job
from ai_quant.pipeline.params.given_ranges import pinned_ops
from ai_quant.pipeline.params.nearest import SafePrecisions
from ai_quant.recipes.precisions import (
    DYNAMIC_8,
    FLOAT16,
    FLOAT32,
    STATIC_8,
    STATIC_16,
    STATIC_16_ONE_SCALE,
    WEIGHTS_4,
    WEIGHTS_8,
    Precision,
    exact_rules,
    without_data,
)
from ai_quant.recipes.rules import ALL_OPS, Recipe, Rule
from ai_quant.search.op_groups import has_weights

_DYNAMIC_KERNEL = (DYNAMIC,), ("int8",), ("channel",)  # its type, and those of its weights
Choices = Mapping[Op, tuple[Precision, str]]  # each with its reason, if that is worth telling


class RecipeWriter:
    """Writes explicit recipes with the settings of `asked`. `title` names their rules in explanations."""

    def __init__(self, job: Job, asked: Recipe, title: str, split: Split | None = None) -> None:
        self.split = split or job.split(asked.settings.hold_out)  # on which ranges are observed
        self._job = job
        self.asked = asked
        self._title = title
        settings = asked.settings
        # The planner would otherwise leave small slow ops alone, which the latency of a choice must not depend on.
        is_free = settings.rewrites is None and settings.target.rewrites != "off" and job.is_calibrated
        self.settings = replace(settings, rewrites="all") if is_free else settings
        self._safe = SafePrecisions(settings.hazards)

    def on(self, split: Split) -> "RecipeWriter":
        """Return the writer whose ranges come from these samples."""
        writer = RecipeWriter(self._job, self.asked, self._title, split)
        writer.pinned = self.pinned
        return writer

    def of_rules(self, *rules: Rule) -> Recipe:
        return replace(self.asked, rules=rules, settings=self.settings, is_auto=False)

    def of_weights(self, wanted: Mapping[int, tuple[Precision, str]]) -> Recipe:
        """Return the recipe with weight-only int8, but for these ops of the file, by id, and the pinned ones."""
        wanted = {**wanted, **dict.fromkeys(self.pinned, (STATIC_8, ""))}
        everywhere = WEIGHTS_8.rule(".*", ALL_OPS, self._title)
        return self.of_rules(everywhere, *exact_rules(self._job.original, wanted, self._title))

    def int8_weights(self, may_be_dynamic: bool = True) -> Recipe:
        """Return the recipe with int8 weights throughout, in dynamic ops where those are faster and safe."""
        graph = prepare(self._job, Recipe(settings=replace(self.settings, recovery=None, io=()))).graph
        cpu = self.settings.cpu_kind
        wanted = {}
        for op in filter(has_weights, graph.ops()):
            precision = self.precision_of(graph, op, without_data(graph, op, cpu) if may_be_dynamic else WEIGHTS_8)
            if precision in (DYNAMIC_8, FLOAT16):
                why = "" if precision is DYNAMIC_8 else "int8 weights would be wrong on a GPU"
                wanted[op.origin] = precision, why
        return self.of_weights(wanted)

    @cached_property
    def pinned(self) -> set[int]:
        """The ops of the file, by id, that training or the user has made static. A search goes around them."""
        job = self._job
        return pinned_ops(job.expanded, self.settings.overrides, self.settings.custom_ops) if job.has_ranges else set()

    @cached_property
    def all_int8(self) -> Recipe:
        """The recipe with static int8 throughout, except around sensitive ops."""
        graph, protected = self._protection
        ops = (op for op in graph.ops() if op.origin in protected)
        wanted = {op.origin: (self.precision_of(graph, op, STATIC_8), protected[op.origin]) for op in ops}
        wanted |= {
            op.origin: (FLOAT32, protected[host.origin]) for op, host in _absorbed(graph) if host.origin in protected
        }
        everywhere = self._unprotected.rules[0]
        return self.of_rules(everywhere, *self._float_ends, *exact_rules(self._job.original, wanted, self._title))

    def write(self, graph: Graph, choices: Choices, wide_ends: Collection[str] = ()) -> Recipe:
        """Return the recipe that grants `choices`, which has every op of `graph`, the model as the passes left it.

        Integer ports are int8, unless `wide_ends` has INPUT or OUTPUT.
        """
        if not wide_ends and all(precision is STATIC_8 for precision, _ in choices.values()):
            return self.all_int8
        wanted = {
            op.origin: (self.precision_of(graph, op, precision), self._protection[1].get(op.origin, why))
            for op, (precision, why) in choices.items()
        }
        # A float op must have no rule to be merged into a layer, and a static one must be static too.
        for op, host in _absorbed(graph):
            precision, why = wanted[host.origin]
            if precision.is_static:
                wanted[op.origin] = precision.for_kind(op.kind), why
        return self.of_rules(*self._ends(wide_ends), *exact_rules(self._job.original, wanted, self._title))

    def precision_of(self, graph: Graph, op: Op, chosen: Precision) -> Precision:
        """Return the nearest precision that the op takes. Around a sensitive op, that has float activations."""
        if chosen.is_static and op.origin in self._protection[1]:
            chosen = WEIGHTS_4 if chosen.has_narrow_weights else without_data(graph, op, self.settings.cpu_kind)
        if chosen is DYNAMIC_8 and op.origin in self._wide_range_layers:
            chosen = WEIGHTS_8
        if chosen is DYNAMIC_8 and not self.settings.target.accepts(Kernel(op.kind, *_DYNAMIC_KERNEL)):
            chosen = WEIGHTS_8
        if chosen.for_kind(op.kind) is STATIC_16:
            chosen = self._nearest_to_int16(op)
        if chosen in (DYNAMIC_8, WEIGHTS_8):
            chosen = self._safe.nearest(graph, op, chosen)
        return chosen.for_kind(op.kind)

    def _nearest_to_int16(self, op: Op) -> Precision:
        """Return int16 in a form that the target has for the op, or else int8, so that it bars int16 for no other."""
        for precision, granularity in ((STATIC_16, "channel"), (STATIC_16_ONE_SCALE, "tensor")):
            weights = (("int8",), (granularity,)) if has_weights(op) else ()
            if self.settings.target.accepts(Kernel(op.kind, ("int16",), *weights)):
                return precision
        return STATIC_8

    @cached_property
    def _wide_range_layers(self) -> set[int]:
        return wide_range_layers(self._job.expanded)

    def _ends(self, wide: Collection[str] = ()) -> list[Rule]:
        floats = self._float_ends
        integers = (end for end in (INPUT, OUTPUT) if all(rule.operation != end for rule in floats))
        return [*floats, *((STATIC_16 if end in wide else STATIC_8).rule(".*", end, self._title) for end in integers)]

    @cached_property
    def _float_ends(self) -> list[Rule]:
        """The rules for ports that stay float. Where the target wants integer ones, only protected ops keep them so."""
        ends = [INPUT, OUTPUT]
        if self.settings.target.has_integer_ports:
            graph, protected = self._protection
            main = graph.subgraphs[0]
            beside = {
                INPUT: [op for i in main.inputs for op in graph.consumers(i)],
                OUTPUT: [graph.producers[i] for i in main.outputs if i in graph.producers],
            }
            ends = [end for end in ends if any(op.origin in protected for op in beside[end])]
        return self._kept_float(ends)

    def _kept_float(self, ends: Iterable[str]) -> list[Rule]:
        why = f"{self._title} keeps the model's inputs and outputs float"
        return [FLOAT32.rule(".*", end, self._title, why) for end in ends]

    @cached_property
    def _unprotected(self) -> Recipe:
        ends = () if self.settings.target.has_integer_ports else (INPUT, OUTPUT)
        return self.of_rules(STATIC_8.rule(".*", ALL_OPS, self._title), *self._kept_float(ends))

    @cached_property
    def _protection(self) -> tuple[Graph, dict[int, str]]:
        """The simplified graph, and why ops of the file, by id, need float activations because of a sensitive op."""
        job = self._job
        if not (job.is_calibrated or self.split) or self.settings.target.integer_only:
            return job.original, {}
        settings = replace(self.settings, recovery=None, io=())
        prepared = prepare(job, replace(self._unprotected, settings=settings), self.split)
        graph = prepared.graph
        reasons: dict[int, str] = {}
        for sensitive in sensitive_ops(prepared):
            for op in sensitive.protected:
                reasons.setdefault(
                    op.origin, f"{self._title} protects {graph.describe(sensitive.op)}, as {sensitive.why}"
                )
        return graph, reasons


def _absorbed(graph: Graph) -> list[tuple[Op, Op]]:
    """Return each op that a pass merged into another, with that one."""
    ops = {op.id: op for op in graph.ops()}
    return [(note.op, ops[note.into]) for note in graph.notes if note.into in ops]
