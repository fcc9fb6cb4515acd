"""Estimate the KL divergence that each weight matrix of a decoder adds in each format, without building a candidate.

An error e at a layer's output adds about sum((g * e)^2) / 2, where g is the gradient of the log-probability of a token
drawn from the model's own prediction. One backward pass gives g for all layers, and the Hessians give e.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np

from ai_quant.algorithms import gptq, lattice, layerwise, mse
from ai_quant.algorithms.base import WeightFormat, WeightRequest
from ai_quant.algorithms.groups import round_to_nearest
from ai_quant.algorithms.products import reproducible, runs, share
from ai_quant.algorithms.transforms import Chain, Shrinking, Transform, adapted_input, transformed
from ai_quant.base.deadline import Deadline
from ai_quant.base.parallel import thread_count
from ai_quant.base.progress import track
from ai_quant.language.batched import LAYER, LOOKUP, Values, look_up
from ai_quant.language.batched_decoder import BatchedDecoder
from ai_quant.language.batched_ops import softmax
from ai_quant.language.cursor import LayerCursor, hessian_of, layer_groups
from ai_quant.language.gradients import backpropagate
from ai_quant.language.model import Tokens
from ai_quant.language.own_text import sample_tokens
from ai_quant.language.text import spread
from ai_quant.litert.model.constants import Constant
from ai_quant.litert.model.graph import Op

# More tokens give steadier estimates, and take longer.
_GRADIENT_TOKENS = 3072
_HESSIAN_TOKENS = 4096
_LONGEST_RUN, _SHORTEST_RUN = 128, 8  # tokens of a backward pass, which holds all their activations
_TRIAL_ROWS = 48  # of a matrix, on which the formats are tried

Estimates = dict[WeightFormat, float]  # in nats per token
Formats = Mapping[Hashable, Sequence[WeightFormat]]  # those to try, by the key of the weights


class Sensitivity:
    """The measurements on one decoder, from which the estimates follow."""

    def __init__(self, batched: BatchedDecoder, passages: list[Tokens], memory: int, deadline: Deadline) -> None:
        self._batched = batched
        self._passages = passages
        self._memory = memory
        self._deadline = deadline
        program = batched.program
        self._lookups = {program.weights(op).key: op for op in program.ops if op.kind == LOOKUP}
        with reproducible():
            self._gradients, self._input_powers = self._mean_squares()

    def of_decoder(self, formats: Formats) -> dict[Hashable, Estimates]:
        """Return the estimates for the matrices and tables that the decode signature reads, by their keys."""
        program = self._batched.program
        with reproducible():
            estimates = self._of_fitted_layers(formats) or self._of_rounded_layers(formats)
        for key, op in self._lookups.items():
            if key in formats and key not in estimates:
                trial = _some_rows(program.weights(op))
                estimates[key] = {
                    own: self._of_rows(op.outputs[0], _rounding_errors(trial, own)) for own in formats[key]
                }
        return estimates

    def of_embedder(self, name: str, table: Constant, formats: Sequence[WeightFormat]) -> Estimates:
        """Return the estimates for a table of another section, whose rows reach the input `name`, perhaps scaled."""
        model = self._batched.model
        trial = _some_rows(table)
        embeddings = model.embed(name, _spaced(model.decoder.vocabulary).astype(np.int32))
        gain = (_energy(embeddings) / embeddings.size) / (_energy(trial) / trial.size)
        tensor = self._batched.signature.inputs[name]
        return {own: gain * self._of_rows(tensor, _rounding_errors(trial, own)) for own in formats}

    def _of_fitted_layers(self, formats: Formats) -> dict[Hashable, Estimates] | None:
        """Return the estimates of layers that are rounded with error feedback, or None if the time ends first."""
        program = self._batched.program
        walk = LayerCursor(self._batched, spread(self._passages, _HESSIAN_TOKENS))
        estimates: dict[Hashable, Estimates] = {}
        for group in track(layer_groups(program, formats), "probing", "layer"):
            if self._deadline.has_passed:
                return None
            walk.advance_to(group[0])
            matrices = [program.weights(op) for op in group]
            requests = [WeightRequest(own, formats[own.key][0], memory=self._memory) for own in matrices]
            width = matrices[0].shape[1]
            hessian = hessian_of(walk.rows(group[0].inputs[0], width), self._memory)
            basis, hessian = layerwise.choose_basis(requests, gptq.damped(hessian, requests[0], layerwise.DAMPING))
            costs = layerwise.remaining_costs(hessian, gptq.column_parts(width, self._memory))
            input_noise = _noise_of_enlarged(walk.rows(group[0].inputs[0], width), basis)
            for op, weights in zip(group, matrices, strict=True):
                estimates[weights.key] = self._of_layer(op, formats[weights.key], basis, costs, input_noise)
        return estimates

    def _of_rounded_layers(self, formats: Formats) -> dict[Hashable, Estimates]:
        """Return the estimates of layers that are rounded plainly, as no time is left to fit them."""
        program = self._batched.program
        estimates: dict[Hashable, Estimates] = {}
        for op in (op for group in layer_groups(program, formats) for op in group):
            key = program.weights(op).key
            estimates[key] = self._of_layer(op, formats[key], None, self._input_powers[op.outputs[0]])
        return estimates

    def _of_layer(
        self,
        op: Op,
        formats: Sequence[WeightFormat],
        basis: Transform | None,
        costs: np.ndarray,
        input_noise: float = 0,
    ) -> Estimates:
        """Return one layer's estimates, where a squared error in each column of that basis has these costs.

        `input_noise` is that of each input value under the formats of few bits, as only those shrink a table.
        """
        weights = self._batched.program.weights(op)
        changed = transformed(weights, basis)
        energies = np.concatenate([np.square(rows).sum(1) for _, rows in changed.chunks()])
        trial = basis.apply(_some_rows(weights)) if basis else _some_rows(weights)
        # A row's error grows with its energy, and counts as much as its output's gradient.
        weighted_energy = float(self._gradients[op.outputs[0]] @ energies) / 2
        weight = weighted_energy / _energy(trial)
        estimates = {}
        for weight_format in formats:
            errors = _rounding_errors(trial, weight_format)
            estimates[weight_format] = weight * float(np.square(errors).sum(0) @ costs)
            if weight_format.dtype != "int8":
                estimates[weight_format] += weighted_energy * input_noise
            if lookup := self._lookups.get(weights.key):
                estimates[weight_format] += self._of_rows(lookup.outputs[0], basis.undo(errors) if basis else errors)
        return estimates

    def _of_rows(self, tensor: int, errors: np.ndarray) -> float:
        """Return the KL divergence that errors like these rows add, in a tensor that is looked up."""
        return float(self._gradients[tensor].mean() * np.square(errors).sum(1).mean()) / 2

    def _mean_squares(self) -> tuple[dict[int, np.ndarray], dict[int, np.ndarray]]:
        """Return mean squares by channel, each under a layer's result: of its gradient, and of the layer's input.

        The embeddings have a gradient too. After the deadline, no further passage is measured.
        """
        program = self._batched.program
        tensors = program.graph.tensors
        roles = self._batched.model.predictor
        widths = {op.outputs[0]: tensors[op.outputs[0]].shape[-1] for op in program.ops if op.kind in (LAYER, LOOKUP)}
        for embeddings in (tensors[self._batched.signature.inputs[name]] for name in roles.embeddings):
            widths[embeddings.id] = embeddings.shape[-1]
        sums = {tensor: np.zeros(width) for tensor, width in widths.items()}
        layers = [op for op in program.ops if op.kind == LAYER]
        powers = {op.outputs[0]: np.zeros(program.weights(op).shape[1]) for op in layers}
        token_count = 0
        # Reshapes are views, and the caches do not grow with the tokens.
        held = (op.outputs[0] for op in program.ops if op.kind not in ("RESHAPE", "DYNAMIC_UPDATE_SLICE"))
        token_bytes = 4 * sum(tensors[i].size for i in held)
        length = int(np.clip(self._memory // token_bytes, _SHORTEST_RUN, _LONGEST_RUN))
        passages = spread([passage[:length] for passage in self._passages], _GRADIENT_TOKENS)
        draws = np.random.default_rng(0).random((len(passages), length))
        squares: dict[int, tuple[Values, Values]] = {}

        def measure(number: int) -> None:
            count = len(passages[number])
            values = program.run(self._batched.passage_inputs(passages[number]), keep=True)
            inputs = {op.outputs[0]: program.operand(op.inputs[0], values) for op in layers}
            inputs = {i: _column_squares(own, len(powers[i])) for i, own in inputs.items()}
            logits = values[program.output].reshape(count, -1)
            gradient = softmax(logits)
            gradient[np.arange(count), sample_tokens(logits, draws[number, :count])] -= 1
            found = backpropagate(program, values, gradient.reshape(values[program.output].shape))
            squares[number] = {i: _column_squares(own, widths[i]) for i, own in found if i in sums}, inputs

        at_once = int(np.clip(self._memory // (2 * length * token_bytes), 1, thread_count()))
        for wave in track(runs(0, len(passages), at_once), "measuring gradients", "round"):
            share(measure, range(wave.start, wave.stop))
            for number in range(wave.start, wave.stop):  # in their order, so that the sums have the same bits
                for totals, own in zip((sums, powers), squares.pop(number), strict=True):
                    for tensor, values in own.items():
                        totals[tensor] += values
                token_count += len(passages[number])
            if self._deadline.has_passed:
                break
        for total in (*sums.values(), *powers.values()):
            total /= token_count
        return sums, powers


def rounding_noise(weights: Constant, weight_format: WeightFormat) -> float:
    """Return the energy of the errors with which a format rounds some rows of a matrix. It is never 0."""
    return _energy(_rounding_errors(_some_rows(weights), weight_format))


def _noise_of_enlarged(passages: Iterable[np.ndarray], basis: Chain) -> float:
    """Return the mean squared error with which the runtime rounds a shrunk table's input to int8, token by token.

    That input grows as much as the table shrinks. In any other basis the error is slight, and alike for all formats.
    """
    if not any(isinstance(step, Shrinking) for step in basis.steps):
        return 0.0
    widths = []
    for rows in passages:
        widths.append(np.ptp(adapted_input(rows, basis), axis=1))
    return float(np.square(np.concatenate(widths) / 255).mean()) / 12


def _column_squares(values: np.ndarray, width: int) -> np.ndarray:
    rows = values.reshape(-1, width)
    return np.asarray(np.einsum("ij,ij->j", rows, rows))


def _spaced(count: int) -> np.ndarray:
    return np.unique(np.linspace(0, count - 1, _TRIAL_ROWS).astype(int))


def _some_rows(weights: Constant) -> np.ndarray:
    return look_up(weights, _spaced(weights.shape[0]))


def _energy(values: np.ndarray) -> float:
    return max(float(np.square(values, dtype=np.float64).sum()), np.finfo(np.float64).tiny)


def _rounding_errors(rows: np.ndarray, weight_format: WeightFormat) -> np.ndarray:
    if weight_format.lattice:
        return lattice.rounding_errors(rows, weight_format)
    groups = rows.reshape(-1, weight_format.block or rows.shape[1])
    scales = mse.choose(groups, None, weight_format)
    return (round_to_nearest(groups, scales, weight_format) * scales[:, None] - groups).reshape(rows.shape)
