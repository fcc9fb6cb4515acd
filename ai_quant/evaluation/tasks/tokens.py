"""The scores of the next token. Text is sampled from them, so their whole distribution counts, and not their best."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ai_quant.evaluation.logits import LOGITS, Divergence, kind_of_scores
from ai_quant.evaluation.metrics import decibels
from ai_quant.evaluation.tasks.loss import PERPLEXITY, Loss, noise_share
from ai_quant.evaluation.tasks.task import AMPLE_DB, TaskFigures, column
from ai_quant.litert.model.calls import Feed

TOKENS = "tokens"
_AMPLE_NATS = 0.01


@dataclass(frozen=True)
class Tokens:
    """One row of scores for each token of the input `tokens`. Padding does not count."""

    outputs: tuple[str, ...]
    tokens: str

    def score(self, expected: Feed, actual: Feed, inputs: Feed) -> Divergence:
        wanted, got = (side[self.outputs[0]] for side in (expected, actual))
        divergence = Divergence(kind_of_scores(wanted) or LOGITS, self.tokens)
        divergence.add(wanted, got, inputs)
        return divergence

    def figures(self, counted: Mapping[int, Divergence], everything: Sequence[Divergence]) -> TaskFigures:
        loss = divergence_loss(column(counted, "nats"), column(counted, "rows"))
        nats = loss.points / 100
        return TaskFigures(TOKENS, {"kl_divergence": nats}, (loss,), AMPLE_DB + decibels(_AMPLE_NATS, nats))


def divergence_loss(nats: np.ndarray, tokens: np.ndarray) -> Loss:
    """Return the KL divergence of some runs of tokens as a loss. It is about the share by which perplexity grows."""
    return noise_share(PERPLEXITY, "KL divergence", np.maximum(nats, 0), tokens)
