"""Outputs that are scores over classes or tokens: KL divergence and perplexity, a few rows at a time."""

import math
from dataclasses import dataclass

import numpy as np

from ai_quant.evaluation.metrics import rounded
from ai_quant.model.calls import Feed
from ai_quant.model.graph import Graph, Signature

LOGITS, PROBABILITIES = "logits", "probabilities"
PROBABILITY_FLOOR = 1e-6  # int8 rounds small probabilities to zero, whose logarithm would decide the result
_CHUNK = 1 << 18
_MAX_STEPS_TO_TABLE = 6


def kind_of_scores(values: np.ndarray) -> str | None:
    """What the rows along the last axis are, if their values alone tell."""
    if values.dtype.kind != "f" or not values.size or values.ndim == 0 or values.shape[-1] < 2:
        return None
    if values.min() >= 0 and np.allclose(values.sum(-1), 1, atol=0.02):
        return PROBABILITIES
    return LOGITS if values.max() <= 0 and np.allclose(np.exp(values).sum(-1), 1, atol=0.02) else None


def token_input(graph: Graph, entry: Signature, output: str) -> str | None:
    """The input that indexes a table with one row per score of this output, as a language model's tokens do."""
    scores = graph.tensors[entry.outputs[output]]
    integers = {name: i for name, i in entry.inputs.items() if graph.tensors[i].dtype in ("int32", "int64")}
    if len(scores.shape) < 2:
        return None
    for name, tensor in integers.items():
        reached = {tensor}
        for _ in range(_MAX_STEPS_TO_TABLE):
            readers = [op for i in reached for op in graph.consumers(i)]
            lookups = (op for op in readers if op.kind in ("EMBEDDING_LOOKUP", "GATHER", "GATHER_ND"))
            if any(
                graph.tensors[op.inputs[op.kind == "EMBEDDING_LOOKUP"]].shape[:1] == scores.shape[-1:] for op in lookups
            ):
                # A table of positions can be as long as an embedding is wide.
                if scores.shape[-1] > max(graph.tensors[tensor].shape, default=0) and "pos" not in name.lower():
                    return name
                break
            reached = {i for op in readers for i in op.outputs if not graph.tensors[i].is_float}
    return None


@dataclass
class Divergence:
    kind: str
    tokens: str | None = None  # the input whose next token each row predicts
    rows: int = 0
    nats: float = 0.0
    predictions: int = 0
    float_loss: float = 0.0
    quantized_loss: float = 0.0

    def add(self, expected: np.ndarray, actual: np.ndarray, feed: Feed) -> None:
        width = expected.shape[-1]
        is_real, targets = self._targets(expected.shape, feed)
        wanted, got = expected.reshape(-1, width), actual.reshape(-1, width)
        step = max(_CHUNK // width, 1)
        for start in range(0, len(is_real), step):
            rows = start + np.flatnonzero(is_real[start : start + step])
            with np.errstate(invalid="ignore"):
                p, q = self._log_probabilities(wanted[rows]), self._log_probabilities(got[rows])
                self.nats += float(np.sum(np.exp(p) * (p - q), where=p > -np.inf))
            known = np.flatnonzero(targets[rows] >= 0)
            self.float_loss -= float(p[known, targets[rows[known]]].sum())
            self.quantized_loss -= float(q[known, targets[rows[known]]].sum())
            self.rows, self.predictions = self.rows + len(rows), self.predictions + len(known)

    @property
    def kl_divergence(self) -> float | None:
        """Of the quantized distribution from the float one, in nats per row."""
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
        """Per row: whether it is more than padding, and the token that follows, or -1."""
        count = math.prod(shape[:-1])
        tokens = feed.get(self.tokens or "")
        if tokens is None or tokens.size != count or not tokens.ndim:
            return np.ones(count, bool), np.full(count, -1)
        masks = (v for name, v in feed.items() if "mask" in name.lower() and v.shape == tokens.shape and v.max() == 1)
        is_real = next(masks, np.ones(tokens.shape)) == 1
        targets = np.full(tokens.shape, -1)
        targets[..., :-1] = np.where(is_real & (tokens < shape[-1]), tokens, -1)[..., 1:]
        return is_real.reshape(-1), targets.reshape(-1)
