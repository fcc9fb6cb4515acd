"""Rules: the forms of an op that a device refuses, fails on or computes wrongly, as conditions on named facts."""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ai_quant.base.fields import Fields, listed, pick, shown
from ai_quant.errors import RecipeError
from ai_quant.litert.model.schema import OP_NAMES
from ai_quant.litert.ops.kernel import Kernel
from ai_quant.litert.targets.facts import FACTS, OPTION_PREFIX, Fact, fact_named

RULE_KEYS = ("ops", "when", "effect", "why", "even_on_cpu", "shared")
COMPARISONS = ("over", "under", "not")


class Effect(enum.IntEnum):
    """What becomes of an op that a device does not take as it is, from the mildest to the worst."""

    COARSE = 1  # it runs, with more rounding error than on a current CPU runtime
    CPU = 2  # it runs on the CPU instead
    REFUSED = 3  # the target does not take it, and has no CPU to fall back on
    FAILS = 4  # the whole model does not load, compile or run
    WRONG = 5  # it gives wrong numbers and no error

    @property
    def key(self) -> str:
        return self.name.lower()

    @property
    def is_fatal(self) -> bool:
        """Whether a file with such an op must not be written for the target."""
        return self >= Effect.REFUSED


EFFECTS = {effect.key: effect for effect in Effect}


@dataclass(frozen=True)
class Refusal:
    """Why one device does not take a kernel as it is."""

    effect: Effect
    why: str
    device: str


@dataclass(frozen=True)
class Condition:
    """A test of one fact. A fact that is not known meets no condition."""

    name: str
    fact: Fact = field(compare=False)
    among: tuple[Any, ...] | None = None
    outside: tuple[Any, ...] = ()
    over: float | None = None
    under: float | None = None

    def holds(self, kernel: Kernel) -> bool:
        found = self.fact(kernel)
        if isinstance(found, tuple):
            return any(map(self._is_met_by, found))
        return found is not None and self._is_met_by(found)

    def _is_met_by(self, value: Any) -> bool:
        if self.among is not None:
            return value in self.among
        if isinstance(value, str):
            return value not in self.outside and self.over is None and self.under is None
        is_over = self.over is None or value > self.over
        is_under = self.under is None or value < self.under
        return is_over and is_under and value not in self.outside


@dataclass(frozen=True)
class Rule:
    """Ops of these kinds that meet every condition have this effect. Without one, it is that of a missing op."""

    kinds: tuple[str, ...]
    conditions: tuple[Condition, ...]
    effect: Effect | None
    why: str
    even_on_cpu: bool = False  # it holds for an op that the device leaves to the CPU too
    shared: bool | None = None  # it holds only if the runtime shares constants, as LiteRT-LM does, or only if not

    def matches(self, kernel: Kernel) -> bool:
        return all(condition.holds(kernel) for condition in self.conditions)


def by_kind(rules: Iterable[Rule]) -> dict[str, list[Rule]]:
    """Index rules by each kind of op that they name."""
    index: dict[str, list[Rule]] = {}
    for rule in rules:
        for kind in rule.kinds:
            index.setdefault(kind, []).append(rule)
    return index


def parse_rule(fields: Fields, *other_keys: str) -> Rule:
    fields.allow_only((*RULE_KEYS, *other_keys))
    names = fields.texts("ops")
    if not names:
        raise RecipeError(f'{fields.where()}: "ops" is missing; list the ops that the rule is about')
    kinds = tuple(pick(name, OP_NAMES.values(), fields.where("ops")) for name in names)
    when = fields.child("when")
    conditions = tuple(_condition(when, name) for name in when.values)
    effect = EFFECTS.get(fields.choice("effect", EFFECTS, None))
    even_on_cpu, shared = fields.get("even_on_cpu", bool, False), fields.get("shared", bool, None)
    return Rule(kinds, conditions, effect, fields.get("why", str), even_on_cpu, shared)


def _condition(when: Fields, key: str) -> Condition:
    """Read a value, a list of values, or an object of comparisons."""
    name = key if key.startswith(OPTION_PREFIX) else pick(key, FACTS, when.where())
    given = when.get(key)
    if not isinstance(given, Mapping):
        return Condition(name, fact_named(name), among=_values(given, when.where(key)))
    bounds = when.child(key)
    bounds.allow_only(COMPARISONS)
    outside = _values(bounds.get("not", default=()), bounds.where("not"))
    over = bounds.get("over", float, None)
    under = bounds.get("under", float, None)
    return Condition(name, fact_named(name), None, outside, over, under)


def _values(given: Any, where: str) -> tuple[Any, ...]:
    values = tuple(listed(given))
    if not all(isinstance(value, str | int | float) for value in values):
        raise RecipeError(f"{where}: {shown(given)} is not valid; give text, a number, true or false, or a list")
    return values
