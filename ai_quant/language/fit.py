"""Fit a decoder's layers in their order, each to the float model's outputs from the quantized model's inputs.

Before a layer is rounded, a regression moves its weights to make up for the error that has reached it. A layer that
adds to the residual stream also makes up for the error in that stream.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ai_quant.algorithms import gptq, layerwise
from ai_quant.algorithms.base import Encoding, WeightRequest
from ai_quant.algorithms.products import add_product, reproducible, share
from ai_quant.algorithms.transforms import adapted_input
from ai_quant.base.parallel import mapped
from ai_quant.base.progress import track
from ai_quant.language.batched import LAYER, LOOKUP, BatchedGraph, Product, packed
from ai_quant.language.batched_decoder import BatchedDecoder
from ai_quant.language.cursor import LayerCursor, hessian_of, layer_groups
from ai_quant.language.model import Tokens
from ai_quant.language.regression import Regression, clipped
from ai_quant.language.resuming import Journal, Journals, encodings_from, saved_encodings
from ai_quant.litert.model.constants import InMemory
from ai_quant.litert.model.graph import Op
from ai_quant.litert.model.qparams import Decoded, decoded_blocks
from ai_quant.pipeline.reconstruction.round_budget import RoundBudget

# By the setting `effort`. Rounding to 8 bits needs only a rough Hessian.
_TOKENS = {"quick": 4096, "normal": 12288, "thorough": 49152}
_INT8_SHARE = 4
_ACTIVATION_SHARE = 0.6  # of the memory budget
_CURSORS = ("floats", "quantized")


def token_count(has_few_bits: bool, effort: str) -> int:
    """Return how many tokens to fit on."""
    return _TOKENS[effort] if has_few_bits else _TOKENS[effort] // _INT8_SHARE


def memory_for(program: BatchedGraph, tokens: int) -> int:
    """Return the memory budget that holds the activations of so many tokens."""
    widths = sorted(program.weights(op).shape[1] for op in program.ops if op.kind == LAYER)
    # The widest input of a layer waits beside the residual stream, and beside masks and positions.
    return tokens * int(2 * 4 * (widths[-1] + 2 * widths[len(widths) // 2]) / _ACTIVATION_SHARE)


class DecoderFit:
    """The float and the quantized model, which go through the passages side by side. Weights go by their keys."""

    def __init__(
        self, batched: BatchedDecoder, passages: Sequence[Tokens], requests: Mapping[Hashable, WeightRequest]
    ) -> None:
        self._program = program = batched.program
        self._passages = passages
        self._requests = requests
        self._tables = {program.weights(op).key for op in program.ops if op.kind == LOOKUP}
        self._groups = layer_groups(program, requests)
        self._encodings: dict[Hashable, Encoding] = {}
        self._floats = LayerCursor(batched, passages)
        self._quantized = LayerCursor(batched, passages, partial(_fitted_product, program, self._encodings))

    def run(self, budget: RoundBudget, journals: Journals, settings: object) -> dict[Hashable, Encoding]:
        """Return the encoding of each matrix that a layer reads. Layers for which the budget has no round are left out.

        It starts where a run with the same passages, requests and `settings` was killed.
        """
        asked = [self._requests[key] for group in self._groups for key in self._keys(group)]
        forms = [(own.format, own.params, gptq.column_parts(own.weights.shape[1], own.memory)) for own in asked]
        tokens = [passage.tolist() for passage in self._passages]
        journal = journals.open("fit", [op.id for group in self._groups for op in group], forms, tokens, settings)
        groups = self._groups
        kept = first = self._resume(journal) if journal else 0
        for _ in range(first):
            budget.take()
        with reproducible():
            for number in track(range(first, len(groups)), "fitting", "layer", costs=self._costs()[first:]):
                if not budget.take():
                    break
                self._floats.advance_to(groups[number][0])
                self._quantized.advance_to(groups[number][0])
                if journal and self._save(journal, kept, number):
                    kept = number
                self._fit(groups[number], groups[number + 1][0] if number + 1 < len(groups) else None)
        return self._encodings

    def _fit(self, group: list[Op], following: Op | None) -> None:
        keys = self._keys(group)
        requests = [self._requests[key] for key in keys]
        width, memory = requests[0].weights.shape[1], requests[0].memory
        inputs = self._quantized.rows(group[0].inputs[0], width)
        # A tied table must also stay close to its float rows. The output layer is too large to hold whole.
        if following and self._tables.isdisjoint(keys) and len(gptq.column_parts(width, memory)) == 1:
            is_at_output, drifts = self._drifts(group, requests, inputs)
            regression = Regression.of(inputs, drifts)
            del drifts

            def encode() -> list[Encoding]:
                return layerwise.encode_together(_moved(requests, regression.solve(), is_at_output), regression.hessian)
        else:
            encode = partial(layerwise.encode_together, requests, hessian_of(inputs, memory))

        # Much of the encoding is serial, so the float model goes on meanwhile.
        tasks: list[Callable[[], object]] = [lambda: self._encodings.update(zip(keys, encode(), strict=True))]
        tasks += [partial(self._floats.advance_to, following)] if following else []
        mapped(lambda task: task(), tasks)

    def _drifts(
        self, group: list[Op], requests: list[WeightRequest], inputs: list[np.ndarray]
    ) -> tuple[bool, list[np.ndarray]]:
        """Return whether the drift is that of a layer's output, and not of its input, and what each passage lacks.

        The output is taken where a residual stream joins it, or where it is the narrower.
        """
        weights = requests[0].weights
        height, width = weights.shape
        residual = _residual(self._program, group[0], self._floats) if len(group) == 1 else None
        is_at_output = residual is not None or (len(group) == 1 and height < width)
        multiply = packed(weights, is_int8=True) if is_at_output else None  # a small error of an error is none
        drifts = self._floats.rows(group[0].inputs[0], width)
        streams = [own.rows(residual, height) for own in (self._floats, self._quantized) if residual is not None]

        def subtract(number: int) -> None:
            drift = drifts[number] - inputs[number]
            if multiply:
                drift = multiply(drift)
            if streams:
                drift += streams[0][number] - streams[1][number]
            drifts[number] = clipped(drift)

        share(subtract, range(len(inputs)))
        return is_at_output, drifts

    def _keys(self, group: list[Op]) -> list[Hashable]:
        return [self._program.weights(op).key for op in group]

    def _costs(self) -> list[float]:
        """Return numbers that grow as the time of each group. No passage runs through the last."""
        costs = []
        for group in self._groups:
            shapes = [self._program.weights(op).shape for op in group]
            outputs, width = sum(shape[0] for shape in shapes), shapes[0][1]
            costs.append(width * (1.5 * width + outputs * (0.25 if group is self._groups[-1] else 1.5)))
        return costs

    def _save(self, journal: Journal, kept: int, number: int) -> bool:
        """Save the groups from `kept` on, and the activations before the group `number`, if it is time for that."""
        activations = {
            f"{name}:{key}": value
            for name, cursor in zip(_CURSORS, (self._floats, self._quantized), strict=True)
            for key, value in cursor.activations().items()
        }
        if not journal.is_due(sum(value.nbytes for value in activations.values())):
            return False
        return all(
            journal.save(f"layer{own}", saved_encodings([self._encodings[k] for k in self._keys(self._groups[own])]))
            for own in range(kept, number)
        ) and journal.save("place", {"group": np.array(number), **activations})

    def _resume(self, journal: Journal) -> int:
        """Take over what a killed run has saved, and return the number of the group to go on with."""
        place = journal.load("place")
        if place is None:
            return 0
        first = int(place.pop("group"))
        encodings: dict[Hashable, Encoding] = {}
        for number, group in enumerate(self._groups[:first]):
            arrays = journal.load(f"layer{number}")
            if arrays is None:
                return 0
            encodings.update(zip(self._keys(group), encodings_from(arrays), strict=True))
        self._encodings.update(encodings)
        for name, cursor in zip(_CURSORS, (self._floats, self._quantized), strict=True):
            own = {key.removeprefix(f"{name}:"): value for key, value in place.items() if key.startswith(name)}
            cursor.resume_at(self._groups[first][0], own)
        return first


def _moved(requests: list[WeightRequest], shift: np.ndarray | None, is_at_output: bool) -> list[WeightRequest]:
    """Return the requests with the weights that best give the float model's results from the quantized inputs."""
    if shift is None:
        return requests
    moved = []
    for request in requests:
        rows = request.weights.values()
        rows = rows + shift if is_at_output else add_product(rows.copy(), rows, shift)
        request.weights.release(0, len(rows))
        moved.append(replace(request, weights=InMemory(rows)))
    return moved


def _residual(program: BatchedGraph, layer: Op, walk: LayerCursor) -> int | None:
    """Return the earlier activation that a layer's result is added to, if that is all that happens to the result."""
    graph = program.graph
    result = layer.outputs[0]
    readers = graph.consumers(result)
    while len(readers) == 1 and readers[0].kind == "RESHAPE":
        result = readers[0].outputs[0]
        readers = graph.consumers(result)
    if len(readers) != 1 or readers[0].kind != "ADD" or layer.option("fusedActivationFunction"):
        return None
    others = (i for i in readers[0].inputs if i != result and graph.tensors[i].size == graph.tensors[result].size)
    return next((i for i in others if walk.holds(i)), None)


def _fitted_product(program: BatchedGraph, encodings: Mapping[Hashable, Encoding], layer: Op) -> Product | None:
    """Return what a fitted layer does in the runtime: it changes its input's basis, and rounds that to int8."""
    encoding = encodings.get(program.weights(layer).key)
    if encoding is None:
        return None
    assert encoding.data and encoding.transform
    transform = encoding.transform
    if encoding.block_scales:
        weights = decoded_blocks(encoding.data, encoding.block_scales)
    else:
        assert encoding.qparams
        weights = Decoded(encoding.data, encoding.qparams)
    multiply = packed(weights, is_int8=True)
    return lambda rows: multiply(adapted_input(rows, transform))
