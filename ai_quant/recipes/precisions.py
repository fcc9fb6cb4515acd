"""The precisions among which a search chooses, and the rules that give each op its own."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from ai_quant.algorithms.registry import AlgorithmName
from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.ops.stored_weights import STORED_WEIGHTS
from ai_quant.litert.ops.table import LAYERS, OPS
from ai_quant.litert.targets import latency
from ai_quant.recipes.config import (
    ComputePrecision,
    OpQuantizationConfig,
    QuantGranularity,
    TensorDataType,
    TensorQuantizationConfig,
    dynamic_config,
    static_config,
    weight_only_config,
)
from ai_quant.recipes.rules import Rule, Scope
from ai_quant.recipes.support import operation_name, why_unsupported


@dataclass(frozen=True, eq=False)
class Precision:
    """A named config with its algorithm, which a search can give to an op."""

    name: str
    config: OpQuantizationConfig
    algorithm: str = AlgorithmName.MIN_MAX_UNIFORM_QUANT
    fallback: "Precision | None" = None  # for an op that cannot take it
    # The noise of its weights, as shares of that of other precisions. Without any, it is measured itself.
    noise_like: Mapping["Precision", float] = field(default_factory=dict)
    kinds: tuple[str, ...] = ()  # of the only ops that it is for, if there are such

    @property
    def is_int8(self) -> bool:
        """Whether its activations are int8."""
        activations = self.config.activation_tensor_config
        return activations is not None and activations.num_bits == 8

    @property
    def is_static(self) -> bool:
        return self.config.activation_tensor_config is not None

    @property
    def has_narrow_weights(self) -> bool:
        return self.config.weight_tensor_config is not None and self.config.weights.num_bits < 8

    def for_kind(self, kind: str) -> "Precision":
        """Return this precision, or the nearest that such an op takes."""
        is_idle = self.has_narrow_weights and not (kind in OPS and OPS[kind].weight)
        is_idle |= bool(self.kinds) and kind not in self.kinds
        if self.fallback and (is_idle or why_unsupported(operation_name(kind), self.algorithm, self.config)):
            return self.fallback.for_kind(kind)
        return self

    def rule(self, regex: str, operation: str, title: str, why: str = "") -> Rule:
        return Rule(regex, operation, self.algorithm, self.config, title, why)


_HALF = OpQuantizationConfig(
    None, TensorQuantizationConfig(16, dtype=TensorDataType.FLOAT), ComputePrecision.FLOAT, True
)
_MSE = AlgorithmName.MSE

FLOAT32 = Precision("float32", OpQuantizationConfig(), AlgorithmName.NO_QUANTIZE)
WEIGHTS_8 = Precision("weight-only int8", weight_only_config(), fallback=FLOAT32)
FLOAT16 = Precision("float16", _HALF, AlgorithmName.FLOAT_CASTING, FLOAT32, {WEIGHTS_8: 0.002})
WEIGHTS_4 = Precision("weight-only int4", weight_only_config(4), _MSE, WEIGHTS_8)
DYNAMIC_8 = Precision("dynamic int8", dynamic_config(), fallback=WEIGHTS_8)
DYNAMIC_4 = Precision("dynamic int4", dynamic_config(4), _MSE, WEIGHTS_4, {WEIGHTS_4: 1, DYNAMIC_8: 1})
BLOCKS_4 = Precision("dynamic int4 in blocks", dynamic_config(4, "BLOCKWISE_32"), _MSE, WEIGHTS_4)
STATIC_8 = Precision("static int8", static_config(), fallback=WEIGHTS_8, noise_like={WEIGHTS_8: 1})
STATIC_4 = Precision("static with int4 weights", static_config(8, 4), _MSE, STATIC_8, {WEIGHTS_4: 1})
STATIC_16 = Precision("static int16", static_config(16), fallback=STATIC_8, noise_like={WEIGHTS_8: 1})


def _with_one_scale(precision: Precision, noise_like: Precision | None = None) -> Precision:
    """Return the precision with one scale for a dense layer's weights. TFLite Micro keeps 8 bytes for each scale."""
    weights = replace(precision.config.weights, granularity=QuantGranularity.TENSORWISE)
    config = replace(precision.config, weight_tensor_config=weights)
    noises = {noise_like: 1} if noise_like else {}
    return Precision(
        f"{precision.name}, one scale", config, precision.algorithm, precision, noises, ("FULLY_CONNECTED",)
    )


_WEIGHTS_8_ONE_SCALE = _with_one_scale(WEIGHTS_8)
STATIC_8_ONE_SCALE = _with_one_scale(STATIC_8, _WEIGHTS_8_ONE_SCALE)
STATIC_16_ONE_SCALE = _with_one_scale(STATIC_16, _WEIGHTS_8_ONE_SCALE)
ONE_SCALE = (STATIC_8_ONE_SCALE, STATIC_16_ONE_SCALE)


def exact_rules(
    original: Graph, wanted: Mapping[int, tuple[Precision, str]], title: str, any_name: str = ".*"
) -> Iterator[Rule]:
    """Yield rules that give these ops of the file, by id, a precision for a reason, and match no other op.

    `any_name` is the regex of a rule for all ops of a kind.
    """
    ops_by_kind: dict[str, dict[tuple[Precision, str] | None, list[Op]]] = {}
    for op in original.ops():
        if op.kind in OPS or op.kind in STORED_WEIGHTS:
            ops_by_kind.setdefault(op.kind, {}).setdefault(wanted.get(op.id), []).append(op)
    # A "#" makes a regex search labels, which unlike names are never shared.
    by_label = ["#"] if any(tensor.label != tensor.name for tensor in original.tensors.values()) else []
    for kind, groups in ops_by_kind.items():
        for decision, ops in groups.items():
            if decision is None:
                continue
            precision, why = decision
            regex = any_name
            if len(groups) > 1:
                labels = [re.escape(Scope.of(original, op).labels) for op in ops]
                regex = "^(?:" + "|".join([*labels, *by_label]) + ")$"
            yield precision.rule(regex, operation_name(kind), title, why)


def without_data(graph: Graph, op: Op, cpu: str) -> Precision:
    """Choose int8 weights with float activations: dynamic where that is faster, and otherwise weight-only."""
    if op.kind not in LAYERS:
        return DYNAMIC_8  # a lookup then unpacks only its rows, and recurrent layers have no other fast kernel
    cost = latency.CostModel(cpu)
    dynamic = cost.op_seconds(graph, op, latency.DYNAMIC)
    plain = cost.op_seconds(graph, op, latency.FLOAT)
    # The dynamic form is smaller, which is worth a delay that no caller can notice even if every op has it.
    slack = latency.CALL_SECONDS / 10 / max(len(graph.subgraphs[0].ops), 1)
    return DYNAMIC_8 if dynamic < plain + slack and not latency.is_slow_if_dynamic(graph, op) else WEIGHTS_8
