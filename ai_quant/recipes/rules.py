"""Rules, and which of them wins for an op."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from ai_quant.algorithms.registry import ALGORITHMS, PLUGINS, AlgorithmName, Plugin
from ai_quant.errors import RecipeError, suggest
from ai_quant.litert.model.graph import ABSENT, Graph, Op
from ai_quant.litert.ops.links import ops_after
from ai_quant.litert.ops.stored_weights import TABLE_READERS, has_stored_weights
from ai_quant.litert.ops.table import OPS
from ai_quant.recipes.config import Mode, OpQuantizationConfig, RangeMethod
from ai_quant.recipes.patterns import Pattern
from ai_quant.recipes.settings import FORMAT_VERSION, Settings
from ai_quant.recipes.support import CUSTOM_OP, NO_WEIGHTS, operation_name, why_unsupported

ALL_OPS = "*"
MAX_SCOPE_LENGTH = 10_000
Policy = Mapping[str, frozenset[OpQuantizationConfig]]  # the configs that each operation may take


@dataclass(frozen=True)
class Rule:
    """An algorithm and a config for the ops of one kind, or of all, whose scope matches a regex."""

    regex: str
    operation: str = ALL_OPS
    algorithm_key: str = AlgorithmName.MIN_MAX_UNIFORM_QUANT
    op_config: OpQuantizationConfig = field(default_factory=OpQuantizationConfig)
    title: str = field(default="a rule", compare=False)  # names it in explanations, such as "rule 2"
    why: str = field(default="", compare=False)  # set on rules that ai_quant wrote
    after: str | None = None  # only ops that depend on the tensor of this name

    @property
    def mode(self) -> Mode:
        return Mode.FLOAT if self.algorithm_key == AlgorithmName.NO_QUANTIZE else self.op_config.mode

    @cached_property
    def pattern(self) -> Pattern:
        return Pattern(self.regex, self.title)

    def to_dict(self) -> dict[str, Any]:
        values = {"regex": self.regex, "operation": str(self.operation), "algorithm_key": str(self.algorithm_key)}
        optional = {"after": self.after, "description": self.why}
        return {
            **values,
            "op_config": self.op_config.to_dict(),
            **{key: text for key, text in optional.items() if text},
        }


class Scope(NamedTuple):
    """The text that a rule's regex is searched in."""

    names: str
    labels: str  # for a regex with a "#", which can so single out a tensor whose name is missing or repeated
    after: tuple[str, ...] = ()  # of the tensors that rules name, those that the op depends on
    lacks_table: bool = False  # the op is a GATHER of something other than weights, so only a static rule applies

    @classmethod
    def of(cls, graph: Graph, op: Op, after: tuple[str, ...] = ()) -> "Scope":
        outputs = [graph.tensors[i] for i in op.outputs if i != ABSENT]
        inputs = [graph.tensors[i] for i in op.inputs if i != ABSENT]
        names = [t.name for t in outputs if t.name] or [t.name for t in inputs if t.name]
        labels = [t.label for t in outputs or inputs]
        lacks_table = op.kind in TABLE_READERS and not has_stored_weights(graph, op)
        return cls(_scope_text(names), _scope_text(labels), after, lacks_table)

    def matches(self, rule: Rule) -> bool:
        is_reached = rule.after is None or rule.after in self.after
        return is_reached and rule.pattern.is_in(self.labels if "#" in rule.regex else self.names)


def _possible(rules: Iterable[Rule], scopes: Iterable[tuple[Op, str, Scope]]) -> tuple[Rule, ...]:
    """Return the rules less those that ask for text which no scope has. Each would take a search for every op."""
    names = "\n".join(dict.fromkeys(own for _, _, scope in scopes for own in (scope.names, scope.labels)))
    return tuple(rule for rule in rules if rule.pattern.needle in names)


def _scope_text(names: Iterable[str]) -> str:
    return "".join(f"{name};" for name in names)[:MAX_SCOPE_LENGTH]


@dataclass(frozen=True)
class RuleMatch:
    """The rule that won for an op, if any, and the later rules that matched but that it cannot take."""

    rule: Rule | None = None
    declined: tuple[tuple[Rule, str], ...] = ()
    is_builtin: bool = False  # plan it with the built-in algorithm, even if a user has replaced that

    @property
    def mode(self) -> Mode:
        return self.rule.mode if self.rule else Mode.FLOAT

    def plugin_for(self, op: Op) -> Plugin | None:
        """Return the functions that a user registered for this op under the rule's algorithm, if any."""
        if self.rule is None or self.is_builtin:
            return None
        return PLUGINS.get((self.rule.algorithm_key, operation_name(op.kind)))

    @property
    def activation_type(self) -> str:
        return self.rule.op_config.activations.storage if self.rule and self.mode is Mode.STATIC else "float32"


RuleMatches = Mapping[int, RuleMatch]  # by the id of an op of the file


@dataclass(frozen=True)
class Recipe:
    """Rules with their settings."""

    rules: tuple[Rule, ...] = ()  # as written
    name: str = field(default="the recipe", compare=False)
    policy: Policy | None = None
    settings: Settings = field(default_factory=Settings)
    is_auto: bool = False  # the rules are still to be written, from the model
    # The rules that the setting `io` stands for, which come after the others whatever their regex.
    final_rules: tuple[Rule, ...] = ()
    star_names_all: bool = False  # a `*` rule counts as one that names each op

    @cached_property
    def ordered(self) -> tuple[Rule, ...]:
        """The rules that count, from weakest to strongest.

        Rules with the same regex form a group, at the place of its first rule. Within a group a `*` rule
        erases the earlier ones, and a repeated operation is replaced in place.
        """
        groups: dict[tuple[str, str | None], dict[str, Rule]] = {}
        for rule in self.rules:
            group = groups.setdefault((rule.regex, rule.after), {})
            if rule.operation == ALL_OPS:
                group.clear()
            group[rule.operation] = rule
        return (*(rule for group in groups.values() for rule in group.values()), *self.final_rules)

    @property
    def needs_calibration(self) -> bool:
        return any(rule.mode is Mode.STATIC or rule.algorithm_key == AlgorithmName.GPTQ for rule in self.ordered)

    @property
    def learns_from_samples(self) -> bool:
        """Whether samples have any part in the result, and not only in its verdict."""
        settings = self.settings
        is_searched = self.is_auto or settings.promotes or bool(settings.recovery)
        return is_searched or self.needs_calibration or self.reads_hessians

    @property
    def reads_hessians(self) -> bool:
        """Whether an algorithm can use the Hessians of layers' inputs."""
        keys = (rule.algorithm_key for rule in self.ordered)
        return any(ALGORITHMS[key].reads for key in keys if key in ALGORITHMS)

    @property
    def has_range_methods(self) -> bool:
        """Whether a static rule takes its ranges from histograms, and not from the minimum and maximum."""
        static = (rule.op_config.activations for rule in self.ordered if rule.mode is Mode.STATIC)
        return any(config.range_method is not RangeMethod.MIN_MAX for config in static)

    def without_kv_cache(self) -> "Recipe":
        """Return the recipe for a model beside the decoder, to which alone `kv_cache` applies."""
        return replace(self, settings=replace(self.settings, kv_cache=Settings.kv_cache))

    def sharing_constants(self) -> "Recipe":
        """Return the recipe for a model that LiteRT-LM runs, where the GPU takes other forms than by default."""
        return replace(self, settings=replace(self.settings, target=self.settings.target.sharing_constants()))

    def choose(self, operation: str, scope: Scope) -> RuleMatch:
        """Return the last matching rule whose config the operation supports, with the later ones that it declined."""
        declined: list[tuple[Rule, str]] = []
        for rule, obstacle in self._candidates(operation):
            if scope.matches(rule):
                if scope.lacks_table and rule.mode not in (Mode.STATIC, Mode.FLOAT):
                    declined.append((rule, NO_WEIGHTS))
                elif obstacle is None:
                    return RuleMatch(rule, tuple(declined))
                else:
                    declined.append((rule, obstacle))
        return RuleMatch(None, tuple(declined))

    def match(self, graph: Graph) -> dict[int, RuleMatch]:
        """Return the rule match for each op id, the virtual ops included."""
        # A `*` rule spares depthwise weights because they are few beside the others, so not if they are all.
        specs = (OPS[op.kind] for op in graph.ops() if op.kind in OPS)
        weights = (spec.weight for spec in specs if spec.weight)
        recipe = replace(self, star_names_all=True) if all(weight.narrow_if_named for weight in weights) else self
        scopes = list(self._scopes(graph))
        if len(possible := _possible(self.rules, scopes)) < len(self.rules):
            recipe = replace(recipe, rules=possible)
        return {op.id: recipe.choose(operation, scope) for op, operation, scope in scopes}

    def _scopes(self, graph: Graph) -> Iterator[tuple[Op, str, Scope]]:
        """Yield each op, with its name in rules and its scope."""
        reached: dict[str, set[int]] = {}
        for rule in self.ordered:
            if rule.after is not None and rule.after not in reached:
                tensor = graph.by_name.get(rule.after)
                if tensor is None:
                    where = f"{self.name}, {rule.title}, after"
                    raise RecipeError(
                        f'{where}: no tensor is named "{rule.after}"; {suggest(rule.after, graph.by_name)}'
                    )
                reached[rule.after] = ops_after(graph, tensor.id)
        for op in graph.ops(virtual=True):
            is_registered = op.kind == "CUSTOM" and op.title in self.settings.custom_ops
            scope = Scope.of(graph, op, tuple(name for name, ops in reached.items() if op.id in ops))
            yield op, CUSTOM_OP if is_registered else operation_name(op.kind), scope

    def unmatched(self, graph: Graph) -> Iterable[Rule]:
        """Return the rules that match no op of the graph."""
        scopes = list(self._scopes(graph))
        own = [rule for rule in self.ordered if rule not in self.final_rules]
        pending = list(_possible(own, scopes))
        found = set(map(id, pending))
        for _, operation, scope in scopes:
            if not pending:
                break
            names = ALL_OPS, operation
            pending = [rule for rule in pending if not (rule.operation in names and scope.matches(rule))]
        found -= set(map(id, pending))
        return [rule for rule in own if id(rule) not in found]

    def to_json(self) -> Any:
        """Return JSON values: a plain list, which litert-quantizer reads too, unless the recipe has settings."""
        rules = "auto" if self.is_auto else [rule.to_dict() for rule in self.ordered]
        settings = (replace(self.settings, io=()) if self.final_rules else self.settings).to_json()
        is_plain = not (settings or self.is_auto or any(rule.after for rule in self.ordered))
        return rules if is_plain else {"version": FORMAT_VERSION, "rules": rules, **settings}

    @cached_property
    def _candidate_cache(self) -> dict[str, list[tuple[Rule, str | None]]]:
        return {}

    def _candidates(self, operation: str) -> list[tuple[Rule, str | None]]:
        """Return the rules for an operation, strongest first, each with why the operation cannot take it."""
        if operation not in self._candidate_cache:
            rules = [rule for rule in reversed(self.ordered) if rule.operation in (ALL_OPS, operation)]
            self._candidate_cache[operation] = [(rule, self.obstacle(rule, operation)) for rule in rules]
        return self._candidate_cache[operation]

    def obstacle(self, rule: Rule, operation: str) -> str | None:
        """Return why an operation cannot take a rule's config, or None if it can."""
        config = rule.op_config
        is_policed = rule.algorithm_key == AlgorithmName.MIN_MAX_UNIFORM_QUANT and not config.skip_checks
        if self.policy is not None and is_policed:
            plain = replace(config, min_weight_elements=0)
            if plain not in self.policy.get(operation, ()):
                return "the config policy does not list that config for it"
        is_named = self.star_names_all or rule.operation != ALL_OPS
        return why_unsupported(operation, rule.algorithm_key, config, is_named, self.settings.takes_any_type)
