"""Outputs that are scores over classes or tokens: KL divergence and perplexity, a few rows at a time."""

import math
from dataclasses import dataclass

import numpy as np

from ai_quant.evaluation.metrics import rounded
from ai_quant.litert.model.calls import Feed
from ai_quant.litert.model.graph import Graph, Signature
from ai_quant.litert.ops.inputs import input_roles

LOGITS = "logits"
PROBABILITIES = "probabilities"
PROBABILITY_FLOOR = 1e-6  # int8 rounds small probabilities to zero, whose logarithm would decide the result
_CHUNK = 1 << 18  # values widened at a time


def kind_of_scores(values: np.ndarray) -> str | None:
    """Return what the rows along the last axis are, if their values alone tell."""
    if values.dtype.kind != "f" or not values.size or values.ndim == 0 or values.shape[-1] < 2:
        return None
    if values.min() >= 0 and np.allclose(values.sum(-1), 1, atol=0.02):
        return PROBABILITIES
    return LOGITS if values.max() <= 0 and np.allclose(np.exp(values).sum(-1), 1, atol=0.02) else None


def token_input(graph: Graph, signature: Signature, output: str) -> str | None:
    """Return the input that indexes a table with one row per score of this output, as a language model's tokens do."""
    scores = graph.tensors[signature.outputs[output]]
    if len(scores.shape) < 2:
        return None
    width = scores.shape[-1]
    for name, tensor_id in signature.inputs.items():
        tensor = graph.tensors[tensor_id]
        # A table of positions can be as long as an embedding is wide.
        may_be_positions = width <= max(tensor.shape, default=0)
        if not may_be_positions and input_roles(graph)[tensor_id].vocabulary == width:
            return name
    return None


@dataclass
class Divergence:
    """Running sums for the KL divergence of one output and, for a language model, for both perplexities."""

    kind: str
    tokens: str | None = None  # the input whose next token each row predicts
    rows: int = 0
    nats: float = 0.0
    predictions: int = 0
    float_loss: float = 0.0
    quantized_loss: float = 0.0

    def add(self, expected: np.ndarray, actual: np.ndarray, feed: Feed) -> None:
        self.add_rows(expected, actual, *self._targets(expected.shape, feed))

    def add_rows(self, expected: np.ndarray, actual: np.ndarray, is_real: np.ndarray, targets: np.ndarray) -> None:
        """Add the rows that are more than padding. `targets` holds the token that follows each row, or -1."""
        width = expected.shape[-1]
        wanted = expected.reshape(-1, width)
        got = actual.reshape(-1, width)
        step = max(_CHUNK // width, 1)
        for start in range(0, len(is_real), step):
            rows = start + np.flatnonzero(is_real[start : start + step])
            with np.errstate(invalid="ignore"):
                p = self._log_probabilities(wanted[rows])
                q = self._log_probabilities(got[rows])
                self.nats += float(np.sum(np.exp(p) * (p - q), where=p > -np.inf))
            known = np.flatnonzero(targets[rows] >= 0)
            self.float_loss -= float(p[known, targets[rows[known]]].sum())
            self.quantized_loss -= float(q[known, targets[rows[known]]].sum())
            self.rows += len(rows)
            self.predictions += len(known)

    @property
    def kl_divergence(self) -> float | None:
        """The divergence of the quantized distribution from the float one, in nats per row."""
        return rounded(max(self.nats, 0) / self.rows) if self.rows else None

    @property
    def perplexities(self) -> tuple[float | None, float | None]:
        if not self.predictions:
            return None, None
        before, after = (min(loss / self.predictions, 700) for loss in (self.float_loss, self.quantized_loss))
        return rounded(math.exp(before)), rounded(math.exp(after))

    def _log_probabilities(self, rows: np.ndarray) -> np.ndarray:
        scores = rows.astype(np.float64)
        if self.kind == PROBABILITIES:
            scores = np.log(np.maximum(scores, PROBABILITY_FLOOR))
        scores -= scores.max(-1, keepdims=True)
        scores -= np.log(np.exp(scores).sum(-1, keepdims=True))
        return scores

    def _targets(self, shape: tuple[int, ...], feed: Feed) -> tuple[np.ndarray, np.ndarray]:
        """Return for each row whether it is more than padding, and the token that follows, or -1."""
        count = math.prod(shape[:-1])
        tokens = feed.get(self.tokens or "")
        if tokens is None or tokens.size != count or not tokens.ndim:
            return np.ones(count, bool), np.full(count, -1)
        masks = (v for name, v in feed.items() if "mask" in name.lower() and v.shape == tokens.shape and v.max() == 1)
        is_real = next(masks, np.ones(tokens.shape)) == 1
        targets = np.full(tokens.shape, -1)
        targets[..., :-1] = np.where(is_real & (tokens < shape[-1]), tokens, -1)[..., 1:]
        return is_real.reshape(-1), targets.reshape(-1)
