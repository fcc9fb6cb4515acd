"""The Plan: a plain value that `explain` prints and lowering carries out."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ai_quant.algorithms.base import Encoding, WeightFormat
from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.ops.rewriter import Rewrite
from ai_quant.litert.ops.roles import OpSpec, Slot
from ai_quant.recipes.config import Mode, OpQuantizationConfig
from ai_quant.recipes.quant_spec import QuantSpec
from ai_quant.recipes.rules import Rule


@dataclass(frozen=True, eq=False)
class OpPlan:
    """All that is decided about one op: its mode, the encoding of each operand, and the reasons."""

    op: Op
    spec: OpSpec | None = None
    rule: Rule | None = None  # the rule that won
    mode: Mode = Mode.FLOAT
    reasons: tuple[str, ...] = ()  # why the op is left alone, or departs from its rule
    is_warned: bool = False  # the user would not expect the reasons
    quant_specs: Mapping[Slot, QuantSpec] = field(default_factory=dict)  # what overrides say of its operands
    formats: Mapping[Slot, WeightFormat] = field(default_factory=dict)
    encodings: Mapping[Slot, Encoding] = field(default_factory=dict)  # operands not listed stay as they are
    dequantized: frozenset[Slot] = frozenset()  # encoded constants that the op reads as floats
    plugin_result: Any = None
    rewrite: Rewrite | None = None  # by which lowering writes other ops that compute the same
    surprises: tuple[str, ...] = ()  # the reasons that each deserve a warning, even if they are not the first

    @property
    def config(self) -> OpQuantizationConfig:
        assert self.rule, "only an op with a rule has a config"
        return self.rule.op_config

    @property
    def kernel(self) -> str | None:
        """The key of the op's kernel in its row of the table."""
        if self.mode is Mode.STATIC:
            return self.config.activations.storage
        return "dynamic" if self.mode is Mode.DYNAMIC else None

    def because(self, reason: str, mode: Mode | None = None, warn: bool = False) -> "OpPlan":
        """Return the plan with one more reason, and in another mode if one is given."""
        plan = replace(self, mode=mode or self.mode, reasons=(*self.reasons, reason))
        return replace(plan, is_warned=True, surprises=(*self.surprises, reason)) if warn else plan


@dataclass(frozen=True, eq=False)
class Plan:
    """A float graph, and how each of its ops is to be quantized."""

    graph: Graph
    ops: Mapping[int, OpPlan]  # by op id, in running order, the virtual ops included
    warnings: tuple[str, ...] = ()
