"""Why a layer loses precision, and the recipe rules that give it back."""

import bisect
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ai_quant.evaluation.matching import weights_of
from ai_quant.evaluation.pairing import Pairing
from ai_quant.litert.model.graph import OUTPUT, Op
from ai_quant.litert.ops.table import OPS
from ai_quant.numerics import dtypes
from ai_quant.recipes import precisions
from ai_quant.recipes.rules import MAX_SCOPE_LENGTH, Rule, Scope
from ai_quant.recipes.support import operation_name, why_unsupported

_MOSTLY = 0.75  # of an error: without that much, the rest is 6 dB smaller
_SATURATING = {"SOFTMAX", "LOGISTIC", "TANH", "RELU", "RELU6"}
_MAX_REGEX_LENGTH = 2000
_BY_LABEL = "|^#$"  # matches nothing, but its "#" has the regex searched in labels, which are unique


def _template(precision: precisions.Precision) -> Rule:
    return Rule("", algorithm_key=precision.algorithm, op_config=precision.config)


_FLOAT = _template(precisions.FLOAT32)
_HALF = _template(precisions.FLOAT16)
_WEIGHT_ONLY = _template(precisions.WEIGHTS_8)
_DYNAMIC = _template(precisions.DYNAMIC_8)
_STATIC = {"int8": _template(precisions.STATIC_8), "int16": _template(precisions.STATIC_16)}
_RISING_PRECISION = (*_STATIC.values(), _DYNAMIC, _WEIGHT_ONLY, _HALF, _FLOAT)


@dataclass(frozen=True)
class Change:
    """One op's part in a fix."""

    operation: str
    pattern: str  # matches the start of this op's scope, and of no other op's of its kind
    precision: int  # a place in `_RISING_PRECISION`


@dataclass(frozen=True)
class Fix:
    """Why one layer loses precision, and what would give it back."""

    cause: str
    remedy: str
    changes: tuple[Change, ...]

    @property
    def rules(self) -> list[dict[str, Any]]:
        """The rules to add at the end of the recipe."""
        return rules_of([self])

    def to_json(self) -> dict[str, Any]:
        return {"cause": self.cause, "remedy": self.remedy, "rules": self.rules}


def rules_of(fixes: Iterable[Fix]) -> list[dict[str, Any]]:
    """Return the fewest rules that apply all the fixes. An op that several name gets the highest precision."""
    best: dict[tuple[str, str], int] = {}
    for change in (change for fix in fixes for change in fix.changes):
        key = change.operation, change.pattern
        best[key] = max(best.get(key, 0), change.precision)
    groups: dict[tuple[str, int], list[list[str]]] = {}
    for (operation, pattern), precision in best.items():
        runs = groups.setdefault((operation, precision), [[]])
        if runs[-1] and sum(map(len, runs[-1])) + len(pattern) > _MAX_REGEX_LENGTH:
            runs.append([])
        runs[-1].append(pattern)
    return [
        _rule(operation, patterns, _RISING_PRECISION[precision])
        for (operation, precision), runs in groups.items()
        for patterns in runs
    ]


def _rule(operation: str, patterns: Sequence[str], template: Rule) -> dict[str, Any]:
    regex = f"^{patterns[0]}" if len(patterns) == 1 else f"^(?:{'|'.join(patterns)})"
    if "#" not in regex and any(pattern.endswith(";$") for pattern in patterns):
        regex += _BY_LABEL
    values = Rule(regex, operation, template.algorithm_key, template.op_config).to_dict()
    short = {
        key: value
        for key, value in values.pop("op_config").items()
        if key not in ("skip_checks", "min_weight_elements")
    }
    return values if template is _FLOAT else {**values, "op_config": short}


class Fixer:
    """Proposes fixes for the layers of one pair of models. A device without fast floats gets int16 in their place."""

    def __init__(self, pairing: Pairing, has_fast_floats: bool = True) -> None:
        self._has_fast_floats = has_fast_floats
        self._pairing = pairing
        self._graph = pairing.graph

    def fix(self, tensor: int, clipping: float, rounding: float, allowed: float) -> Fix | None:
        """Return the fix for a layer, or None if no rule reaches it.

        `clipping` and `rounding` are shares of the layer's own error, and `allowed` is the share that may remain.
        """
        weights = self._pairing.stored_weights(tensor)
        is_narrow = weights and weights.qparams and weights.is_quantized and dtypes.bits(weights.dtype) < 8
        if weights and is_narrow and clipping + rounding < 1 - _MOSTLY:
            return self._widen_weights(tensor, weights.dtype)
        if not self._has_fast_floats and self._pairing.matches[tensor].is_quantized:
            return self._compute_in_int16(tensor, clipping, rounding)
        return self._compute_in_float(tensor, clipping, rounding, allowed)

    def saturates(self, tensor: int) -> bool:
        """Tell whether all readers of a layer are deaf to its far values, so that its range may be cut on purpose."""
        readers = self._graph.downstream([tensor], lambda op: op.kind in OPS and OPS[op.kind].keeps_values)
        kinds = {op.kind for op in readers if op.is_boundary or not (op.kind in OPS and OPS[op.kind].keeps_values)}
        return bool(kinds) and kinds <= _SATURATING

    def _compute_in_int16(self, tensor: int, clipping: float, rounding: float) -> Fix | None:
        cause = self._cause(tensor, clipping, rounding)
        if self._pairing.matches[tensor].dtype == "int16" or clipping >= 0.5 or clipping + rounding < 0.5:
            return Fix(cause, "calibrate on more samples" if clipping >= 0.5 else "try --recovery best", ())
        wider = _STATIC["int16"]
        ops = (*self._pairing.layers[tensor], self._graph.producers[tensor], *self._integer_readers(tensor))
        changes = [
            Change(name, self._pattern(op), _RISING_PRECISION.index(wider))
            for op in ops
            if op.kind in OPS
            and not why_unsupported(name := operation_name(op.kind), wider.algorithm_key, wider.op_config)
        ]
        remedy = "give it and the ops that read it int16 activations"
        ends = [op for op in ops if op.is_boundary and self._has_integer_port(op)]
        return self._fix(
            cause, remedy + (f"; the model's {ends[-1].kind.lower()}s become int16" if ends else ""), changes
        )

    def _widen_weights(self, tensor: int, dtype: str) -> Fix | None:
        if self._computes_in_integers(tensor):
            finer = _STATIC.get(self._pairing.matches[tensor].dtype, _WEIGHT_ONLY)
        elif self._reads_integer_weights(tensor):
            finer = _DYNAMIC
        else:
            finer = _WEIGHT_ONLY
        changes = [self._change(op, finer) for op in self._pairing.layers[tensor] if weights_of(self._graph, op)]
        return self._fix(
            f"its {dtype} weights are too coarse", "give it int8 weights, with a scale per channel", changes
        )

    def _compute_in_float(self, tensor: int, clipping: float, rounding: float, allowed: float) -> Fix | None:
        weights = self._pairing.stored_weights(tensor)
        ops = self._pairing.layers[tensor]
        is_range = clipping + rounding >= max(_MOSTLY, 1 - allowed)  # the range is to blame, not the weights
        if is_range:
            own_weights = _WEIGHT_ONLY
        elif weights and weights.dtype == "float16":
            own_weights = _FLOAT
        else:
            own_weights = _HALF
        changes = [self._change(op, own_weights) for op in ops]
        source = ""
        if weights and weights.is_quantized and weights.qparams:
            source = ", from int8 weights" if is_range else ", from float16 weights"
        remedy = f"compute it in float{source}"
        if self._pairing.matches[tensor].is_quantized:
            readers = self._integer_readers(tensor)
            changes += [self._change(op, _WEIGHT_ONLY) for op in readers]
            ends = [op for op in (self._graph.producers[tensor], *readers) if op.is_boundary]
            changes += [self._change(op, _FLOAT) for op in ends]
            changed = "it and the ops that read it" if ops else "the ops that read it"
            remedy = f"compute {changed} in float{source}"
            if any(self._has_integer_port(op) for op in ends):
                remedy += f"; the model's {ends[-1].kind.lower()}s become float"
        return self._fix(self._cause(tensor, clipping, rounding), remedy, changes)

    def fix_lost_channels(self, tensor: int) -> Fix | None:
        dtype = self._pairing.matches[tensor].dtype
        cause = f"one {dtype} scale serves channels of very different sizes, and the small ones round away"
        fix = self.fix(tensor, clipping=0, rounding=1, allowed=1)
        return fix and replace(fix, cause=cause)

    def _cause(self, tensor: int, clipping: float, rounding: float) -> str:
        match = self._pairing.matches[tensor]
        weights = self._pairing.stored_weights(tensor)
        if clipping >= 0.5:
            return "its values leave the chosen range, which recovery has cut or calibration has not seen"
        if clipping + rounding >= 0.5:
            return f"the steps of {match.dtype} are too coarse over so wide a range"
        if not weights or weights.is_float:
            return "its integer kernel, or the conversion of its inputs, loses precision"
        is_dynamic = self._reads_integer_weights(tensor) and not self._computes_in_integers(tensor)
        return f"its weights are rounded to {weights.dtype}" + (", and its inputs to int8" if is_dynamic else "")

    def _fix(self, cause: str, remedy: str, changes: Iterable[Change | None]) -> Fix | None:
        found = tuple(dict.fromkeys(change for change in changes if change))
        return Fix(cause, remedy, found) if found else None

    def _computes_in_integers(self, tensor: int) -> bool:
        op = self._pairing.matching_op(tensor)
        return op is not None and self._pairing.quantized.tensors[op.outputs[0]].is_quantized

    def _reads_integer_weights(self, tensor: int) -> bool:
        op = self._pairing.matching_op(tensor)
        weights = self._pairing.stored_weights(tensor)
        return op is not None and weights is not None and weights.id in op.inputs

    def _has_integer_port(self, end: Op) -> bool:
        quantized = self._pairing.quantized
        sides = (signature.outputs if end.kind == OUTPUT else signature.inputs for signature in quantized.entry_points)
        return any(quantized.tensors[i].is_quantized for side in sides for i in side.values())

    def _integer_readers(self, tensor: int) -> list[Op]:
        """Return the ops that would round the tensor again: those that move it, and the first that use it."""

        def is_integer(op: Op) -> bool:
            return all(self._pairing.matches[i].is_quantized for i in op.outputs if i in self._pairing.layers)

        def moves_integers(op: Op) -> bool:
            return is_integer(op) and op.kind in OPS and OPS[op.kind].keeps_values

        return [op for op in self._graph.downstream([tensor], moves_integers) if is_integer(op)]

    def _change(self, op: Op, wanted: Rule) -> Change | None:
        """Return the change that gives an op this precision, or else float. None if no recipe quantizes the op."""
        if op.kind not in OPS:
            return None
        operation = operation_name(op.kind)
        if not weights_of(self._graph, op) or why_unsupported(operation, wanted.algorithm_key, wanted.op_config):
            wanted = _FLOAT
        return Change(operation, self._pattern(op), _RISING_PRECISION.index(wanted))

    def _pattern(self, op: Op) -> str:
        """Return a short regex that singles out an op among those of its kind."""
        # Converters join the names of fused layers with ";", and the first few mostly suffice.
        scope = Scope.of(self._pairing.original, op)
        others = self._scopes[op.kind]
        for end in re.finditer(";", scope.names if scope.names == scope.labels else ""):
            start = scope.names[: end.end()]
            first = bisect.bisect_left(others, (start, -(1 << 62)))
            if all(owner == op.id for text, owner in others[first : first + 3] if text.startswith(start)):
                return _escaped(start)
        return _escaped(scope.labels) + ("$" if len(scope.labels) < MAX_SCOPE_LENGTH else "")

    @cached_property
    def _scopes(self) -> dict[str, list[tuple[str, int]]]:
        """The texts that a regex may be searched in, sorted, each with its op's id, by kind of op."""
        found: dict[str, list[tuple[str, int]]] = {}
        for op in self._pairing.original.ops(virtual=True):
            found.setdefault(op.kind, []).extend((text, op.id) for text in Scope.of(self._pairing.original, op)[:2])
        return {kind: sorted(texts) for kind, texts in found.items()}


def _escaped(text: str) -> str:
    """Escape only what is special in a regex, which reads better than what `re.escape` gives."""
    return re.sub(r"[][\\.^$*+?{}|()]", r"\\\g<0>", text)
