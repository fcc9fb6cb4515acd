"""Take samples through the float and the quantized model side by side, and fit each layer as they reach it."""

import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ai_quant.algorithms.base import Encoding
from ai_quant.calibration.layer_inputs import WEIGHT_SHARE
from ai_quant.equalization.channels import Layer
from ai_quant.lowering.fused import lower_fused
from ai_quant.model.calls import Sample, StatePairs
from ai_quant.model.constants import InMemory
from ai_quant.model.graph import Graph
from ai_quant.model.qparams import Decoded, Encoded
from ai_quant.numerics import affine
from ai_quant.ops import limits
from ai_quant.ops.roles import Slot
from ai_quant.params.plan import OpPlan, Plan
from ai_quant.reconstruction.layer_solver import bias_shift, fit_codes, gather_rows, matrix_of
from ai_quant.runtime.activation_cache import ActivationCache
from ai_quant.runtime.segments import cut_into_segments

MAX_COLUMNS = 4608  # a layer with more inputs per output keeps its codes, as the work grows with their cube


@dataclass(frozen=True)
class Fit:
    codes: np.ndarray | None
    bias: np.ndarray | None


def fit_layers(
    plan: Plan, steps: Collection[str], samples: Sequence[Sample], state: StatePairs, memory: int
) -> dict[int, Fit]:
    """By op id. `steps` may hold "rounding" and "bias"."""
    from threadpoolctl import threadpool_limits

    graph, waiting = plan.graph, fittable_layers(plan)
    fits: dict[int, Fit] = {}
    # With one thread, sums have one order.
    with tempfile.TemporaryDirectory(prefix="ai_quant_", ignore_cleanup_errors=True) as folder, threadpool_limits(1):
        exact, actual = (ActivationCache(graph, samples, Path(folder)) for _ in range(2))
        keys = set(exact.keys)
        reached = {i for entry in graph.entries if entry.key in keys for i in graph.subgraphs[entry.subgraph].tensors}
        wanted = {layer.source for layer in waiting} & reached
        for stage in [None, *cut_into_segments(graph, keys, state, wanted, memory // WEIGHT_SHARE)]:
            if stage:
                exact.run(stage)
                actual.run(stage, lower_fused(with_fits(_part(plan, stage.graph), fits)))
            for layer in (layer for layer in waiting if layer.source in exact):
                if fit := _fit(plan, layer, exact, actual, steps):
                    fits[layer.op.id] = fit
            waiting = [layer for layer in waiting if layer.source not in exact]
            for cache in (exact, actual):
                cache.drop(stage.spent if stage else ())
    return fits


def _part(plan: Plan, stage: Graph) -> Plan:
    """The plan of a stage, which takes and gives floats."""
    subgraphs = (stage.subgraphs[signature.subgraph] for signature in stage.signatures)
    ends = {op.id: OpPlan(op) for subgraph in subgraphs for op in (subgraph.input_op, subgraph.output_op)}
    return Plan(stage, {op.id: ends.get(op.id) or plan.ops.get(op.id) or OpPlan(op) for op in stage.ops(virtual=True)})


def fittable_layers(plan: Plan) -> list[Layer]:
    """Those with integer weights of their own, and a scale per output or one in all."""
    graph, layers = plan.graph, []
    uses = graph.buffer_uses()
    for op in graph.ops("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"):
        own, slot = plan.ops[op.id], Slot(op.id, False, 1)
        layer, encoding = Layer.of(graph, op), own.encodings.get(slot)
        if not (layer and encoding and encoding.qparams and slot in own.formats and slot not in own.forms):
            continue
        is_by_output = own.formats[slot].axis in (None, 3 if layer.is_depthwise else 0)
        if is_by_output and uses[layer.weights.key] == 1 and encoding.dtype in ("int8", "int4", "int2"):
            layers.append(layer)
    return layers


def _fit(
    plan: Plan, layer: Layer, exact: ActivationCache, actual: ActivationCache, steps: Collection[str]
) -> Fit | None:
    graph, own = plan.graph, plan.ops[layer.op.id]
    source, slot = own.encodings.get(Slot(layer.op.id, False, 0)), Slot(layer.op.id, False, 1)
    seen = (_on_grid(value, source) for value in actual.values(layer.source))
    rows = gather_rows(layer, zip(exact.values(layer.source), seen, strict=True), exact.sample_count(layer.source))
    if rows is None:
        return None
    qparams, stored = own.encodings[slot].qparams, own.encodings[slot].data
    assert qparams and stored
    scale, zero = (
        np.resize(part, layer.outputs).reshape(layer.groups, -1, 1) for part in (qparams.scale, qparams.zero_point)
    )
    weights, bias = matrix_of(layer, layer.weights.values()), graph.constant(layer.bias)
    is_free = len(graph.consumers(layer.bias)) == 1 and slot._replace(position=layer.bias_at) not in own.forms
    corrects_bias = "bias" in steps and bias is not None and is_free
    if "rounding" in steps and weights.shape[2] <= MAX_COLUMNS:
        low, high = own.formats[slot].quantized_range
        levels = fit_codes(weights, rows, scale, (low - zero, high - zero), corrects_bias)
        codes = np.ascontiguousarray(layer.ungrouped(levels + zero), np.int8)
    else:
        levels, codes = matrix_of(layer, stored.values()) - zero, None
    if not (bias and corrects_bias):
        return None if codes is None else Fit(codes, None)
    values = bias.values() + bias_shift(weights, levels * scale, rows)
    if (encoding := own.encodings.get(slot._replace(position=layer.bias_at))) and encoding.qparams:
        reach = np.maximum(
            limits.MAX_QUANTIZED_BIAS.get(encoding.dtype, 0) * encoding.qparams.scale, np.abs(bias.values())
        )
        values = np.clip(values, -reach, reach)
    return Fit(codes, values.astype(np.float32))


def _on_grid(values: np.ndarray, encoding: Encoding | None) -> np.ndarray:
    if not (encoding and (qparams := encoding.qparams)) or qparams.per_channel:
        return values
    scale, zero_point = float(qparams.scale[0]), int(qparams.zero_point[0])
    return affine.dequantize(affine.quantize(values, scale, zero_point, encoding.dtype), scale, zero_point)


def with_fits(plan: Plan, fits: Mapping[int, Fit]) -> Plan:
    """The float constants change too, since the QDQ form may keep those."""
    tensors, ops = dict(plan.graph.tensors), dict(plan.ops)
    for op in (op for op in plan.graph.ops() if op.id in fits):
        own, fit, layer = ops[op.id], fits[op.id], Layer.of(plan.graph, op)
        encodings, done = dict(own.encodings), []
        assert layer
        if fit.codes is not None:
            old = encodings[slot := Slot(op.id, False, 1)]
            assert old.qparams
            encodings[slot] = replace(old, data=(codes := InMemory(fit.codes, old.dtype)))
            tensors[op.inputs[1]] = replace(tensors[op.inputs[1]], data=Decoded(codes, old.qparams))
            done.append("rounding")
        if fit.bias is not None:
            tensors[layer.bias] = replace(tensors[layer.bias], data=(bias := InMemory(fit.bias)))
            if (was := encodings.get(slot := Slot(op.id, False, layer.bias_at))) and was.qparams:
                encodings[slot] = replace(was, data=Encoded(bias, was.dtype, was.qparams))
            done.append("bias")
        ops[op.id] = replace(own, encodings=encodings).because(f"{' and '.join(done)} fitted to the samples")
    return replace(plan, graph=replace(plan.graph, tensors=tensors), ops=ops)
