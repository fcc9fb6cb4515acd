"""The solver of the recovery step `smooth`, for dynamic int8 FULLY_CONNECTED layers.

    W @ x + b  ->  gptq(W / s @ H) @ (H @ (s * x - s * m)) + (b + W @ m)

Such a layer rounds each row of its input with one scale, so a few large channels leave the others few levels. The
factors s even the channels out as in SmoothQuant (Xiao et al., 2023), m is their mean, and the Hadamard matrix H
spreads the peaks that remain as in QuaRot (Ashkboos et al., 2024). Each of the three is a float op before the layer,
which an input gets only if that saves enough noise for its time.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ai_quant.algorithms.base import WeightFormat
from ai_quant.algorithms.gptq_solver import GptqSolver
from ai_quant.algorithms.transforms import Centring, Chain, ColumnScaling, Rotation, Step, adapted_input
from ai_quant.base.parallel import mapped
from ai_quant.data.subset import evenly
from ai_quant.litert.model.constants import InMemory
from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.graph import ABSENT
from ai_quant.litert.model.qparams import QParams
from ai_quant.litert.ops.layer import Layer
from ai_quant.litert.runtime.activation_cache import ActivationCache
from ai_quant.litert.runtime.by_segment import CachedInputs
from ai_quant.numerics import affine
from ai_quant.pipeline.params.apply_transforms import apply_transforms
from ai_quant.pipeline.params.plan import Plan
from ai_quant.pipeline.reconstruction.layer_solver import LARGEST, damping_for
from ai_quant.pipeline.reconstruction.least_squares import reconstructable_layers, weight_slot
from ai_quant.recipes.config import Mode

_FORMAT = WeightFormat("int8", axis=0)
_MOST_ROWS = 2048  # of an input, which bounds the time
_JUDGED_ROWS = 192  # of an input and of its weights, on which the bases are compared
_ROTATION = 32
_WIDEST_RUN = 1024  # of columns that make up for each other's errors, as the work grows with its square
# The time of an op before the layer, as the number of its int8 products that would take as long.
_PRODUCTS = {ColumnScaling: 48, Centring: 48, Rotation: 128}
_DB_FOR_DOUBLE_TIME = 9.0  # of a layer
_SYNTHETIC_DAMPING = 0.3  # more, as real inputs use directions that synthetic ones leave quiet
_QUIETEST = 0.1  # share of the median channel's variance that each is taken to have besides


@dataclass(frozen=True)
class Smoothed:
    """The basis of one input, and the new constants of the layers that read it, by their op's id."""

    basis: Chain
    weights: dict[int, np.ndarray]  # quantized
    scales: dict[int, np.ndarray]
    biases: dict[int, np.ndarray]


def smoothable_layers(plan: Plan) -> list[Layer]:
    """Return the dynamic int8 layers that have a scale for each output, and take rows as their input has them."""
    return [
        layer
        for layer in reconstructable_layers(plan)
        if layer.op.kind == "FULLY_CONNECTED"
        and plan.ops[layer.op.id].mode is Mode.DYNAMIC
        and plan.ops[layer.op.id].formats[weight_slot(layer)] == _FORMAT
        and not plan.ops[layer.op.id].quant_specs
        and plan.graph.tensors[layer.source].stated_shape[-1] == layer.channels
    ]


class SmoothingSolver:
    """Fits each input's layers to its values in the float model. They go by that tensor's id."""

    reads_quantized_inputs = False

    def __init__(self, plan: Plan, are_synthetic: bool) -> None:
        self._graph = plan.graph
        self._are_synthetic = are_synthetic
        self._readers: dict[int, list[Layer]] = {}
        for layer in smoothable_layers(plan):
            self._readers.setdefault(layer.source, []).append(layer)

    def inputs(self) -> dict[int, list[int]]:
        return {source: [source] for source in self._readers}

    def solve(self, inputs: CachedInputs[int]) -> dict[int, Smoothed]:
        found = {source: _rows(inputs.floats, source, self._readers[source][0].channels) for source in inputs.ready}
        return {source: self._smoothed(self._readers[source], rows) for source, rows in found.items() if len(rows)}

    def apply(self, plan: Plan, solutions: Mapping[int, Smoothed]) -> Plan:
        edit = Edit(plan.graph)
        ops = dict(plan.ops)
        for source, solution in solutions.items():
            for layer in self._readers[source]:
                own, slot = ops[layer.op.id], weight_slot(layer)
                op = layer.op.with_inputs({layer.bias_at: edit.add_constant("bias", solution.biases[layer.op.id])})
                edit.replace_op(layer.op, [op])
                encoding = replace(
                    own.encodings[slot],
                    qparams=QParams(solution.scales[op.id], np.zeros(layer.outputs, np.int64), 0),
                    data=InMemory(solution.weights[op.id], "int8"),
                    transform=solution.basis if solution.basis.steps else None,
                )
                own = replace(own, op=op, encodings={**own.encodings, slot: encoding})
                ops[op.id] = own.because("smoothed and fitted to the samples")
        return apply_transforms(replace(plan, graph=edit.finish_if_changed(), ops=ops))

    def _smoothed(self, layers: Sequence[Layer], rows: np.ndarray) -> Smoothed:
        weights = np.concatenate([layer.weights.values() for layer in layers])
        mean = rows.mean(0)
        rows -= mean
        basis = _best_basis(weights, rows, mean)
        changed = basis.apply(weights)
        peaks = np.maximum(changed.max(1), -changed.min(1))
        scales, _ = affine.choose_scale(-peaks, peaks, "int8", symmetric=True)
        linear = Chain(tuple(step for step in basis.steps if not isinstance(step, Centring)))  # the rows are centred
        levels = _rounded(changed, adapted_input(rows, linear), scales, self._are_synthetic)
        # With this, the result for the mean input is exact.
        shifts = weights @ mean - levels @ adapted_input(mean[None], basis)[0] * scales
        found = Smoothed(basis, {}, {}, {})
        ends = itertools.accumulate(layer.outputs for layer in layers)
        for layer, end in zip(layers, ends, strict=True):
            own = slice(end - layer.outputs, end)
            bias = None if layer.bias == ABSENT else self._graph.constant(layer.bias)
            found.weights[layer.op.id] = levels[own].astype(np.int8)
            found.scales[layer.op.id] = scales[own]
            found.biases[layer.op.id] = shifts[own] + (bias.values().reshape(-1) if bias else 0)
        return found


def _rows(cache: ActivationCache, tensor: int, width: int) -> np.ndarray:
    """Return a bounded number of a tensor's rows, from all samples alike, less those with a mask's values."""
    each = max(_MOST_ROWS // max(cache.sample_count(tensor), 1), 1)
    parts = [np.empty((0, width), np.float32)]
    for value in cache.values(tensor):
        rows = value.reshape(-1, width)
        rows = rows[evenly(range(len(rows)), each)]
        parts.append(rows[np.maximum(rows.max(1), -rows.min(1)) < LARGEST])
    return np.concatenate(parts)


def _best_basis(weights: np.ndarray, centred: np.ndarray, mean: np.ndarray) -> Chain:
    """Return the steps with the least estimated noise, counting their time as noise too."""
    variances = np.einsum("rc,rc->c", centred, centred) / len(centred)
    energies = np.einsum("oc,oc->c", weights, weights)
    outputs, width = weights.shape
    weights, centred = (matrix[evenly(range(len(matrix)), _JUDGED_ROWS)] for matrix in (weights, centred))

    def cost(basis: Chain) -> float:
        changed, rows = basis.apply(weights), adapted_input(centred + mean, basis)
        input_steps = (np.maximum(rows.max(1), 0) - np.minimum(rows.min(1), 0)).astype(np.float64) / 255
        weight_steps = np.abs(changed).max(1).astype(np.float64) / 127
        of_inputs = np.square(input_steps).mean() * np.square(changed, dtype=np.float64).sum()
        of_weights = np.square(weight_steps).sum() * rows.var(0, np.float64).sum()
        products = sum(_PRODUCTS[type(step)] for step in basis.steps)
        return float(10 * np.log10(of_inputs + of_weights / 2 + 1e-300) + _DB_FOR_DOUBLE_TIME * products / outputs)

    bases = []
    for scales, centres, rotates in itertools.product((False, True), repeat=3):
        factors = _balancing(variances + (0 if centres else np.square(mean)), energies) if scales else np.float32(1)
        steps: list[Step] = [ColumnScaling(np.asarray(factors))] * scales
        steps += [Centring(mean * factors)] * centres
        steps += [Rotation(_ROTATION, is_decomposed=True)] * (rotates and width % _ROTATION == 0)
        bases.append(Chain(tuple(steps)))
    return min(bases, key=cost)


def _balancing(powers: np.ndarray, energies: np.ndarray) -> np.ndarray:
    """Return the factors of the input's channels that make each as strong as its column of weights."""
    powers, energies = (own + _QUIETEST * np.median(own) + 1e-3 * own.mean() + 1e-30 for own in (powers, energies))
    factors = (energies / energies.mean() * powers.mean() / powers) ** 0.25
    return np.asarray(factors, np.float32)


def _rounded(weights: np.ndarray, rows: np.ndarray, scales: np.ndarray, are_synthetic: bool) -> np.ndarray:
    """Return the quantized values that GPTQ gives for these centred rows."""
    width = weights.shape[1]
    count = -(-width // _WIDEST_RUN)

    def round_run(number: int) -> np.ndarray:
        run = slice(number * width // count, (number + 1) * width // count)
        own = np.ascontiguousarray(rows[:, run])
        damping = damping_for(*own.shape) + are_synthetic * _SYNTHETIC_DAMPING
        solver = GptqSolver.of((own.T @ own)[None], damping)
        return np.asarray(solver.round(weights[None, :, run], scales[None, :, None], *_FORMAT.quantized_range)[0])

    return np.concatenate(mapped(round_run, range(count)), 1)
