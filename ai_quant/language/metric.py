"""Measure a language model against its original, on text: prefill, then decode, in LiteRT."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ai_quant.base import text
from ai_quant.errors import CheckError
from ai_quant.evaluation.exam import Evidence
from ai_quant.evaluation.logits import LOGITS, Divergence
from ai_quant.evaluation.measurement import Measurement
from ai_quant.evaluation.metrics import ErrorStats
from ai_quant.evaluation.tasks.loss import Loss
from ai_quant.evaluation.tasks.meter import OutputFigures
from ai_quant.evaluation.tasks.task import TaskFigures
from ai_quant.evaluation.tasks.tokens import TOKENS, divergence_loss
from ai_quant.language.model import UNSCORED, LanguageModel, Tokens

DECODED = 64  # tokens at the end of each passage, which are decoded and scored
_RUNS = 32  # of neighbouring tokens, whose scatter gives the interval


@dataclass(frozen=True)
class LanguageScore:
    """How close a language model's predictions stay to the original's."""

    text: str  # what they were measured on
    tokens: int
    kl_divergence: float  # in nats per token
    top_token_agreement: float
    float_perplexity: float
    quantized_perplexity: float
    snr_db: float  # of the logits
    loss: Loss

    def measurement(self, title: str, is_users: bool) -> Measurement:
        """Return the figures as the verdict reads them. `title` names the output of the logits."""
        evidence = Evidence(
            self.tokens, f"{text.counted(self.tokens, 'token')} of {self.text}", is_users=is_users, given=self.tokens
        )
        figures = {"kl_divergence": self.kl_divergence, "top1_agreement": self.top_token_agreement}
        task = TaskFigures(TOKENS, figures, (replace(self.loss, samples=self.tokens),))
        return Measurement(evidence, {title: self.snr_db}, {title: OutputFigures(None, task, leads_task=True)})

    def __str__(self) -> str:
        return (
            f"KL divergence {self.kl_divergence:.3g} on {text.counted(self.tokens, 'token')} of {self.text}, "
            f"same top token {self.top_token_agreement:.1%}, "
            f"perplexity {self.float_perplexity:.4g} -> {self.quantized_perplexity:.4g}"
        )

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "loss"}


def score_language_model(
    original: LanguageModel, quantized: LanguageModel, passages: Sequence[Tokens], name: str, memory: int
) -> LanguageScore:
    """Run both models on the passages, each with its own embedder. Raise `CheckError` on logits that are not finite."""
    calls = [
        [call for passage in passages for call in model.calls(passage, DECODED)] for model in (original, quantized)
    ]
    streams = [
        model.predict([sample for sample, _ in own], memory)
        for model, own in zip((original, quantized), calls, strict=True)
    ]
    following = [targets for (key, _), targets in calls[0] if key == original.predictor.signature.key]
    divergence = Divergence(LOGITS)
    errors = ErrorStats()
    agreed = 0
    nats = []
    for expected, actual, targets in zip(*streams, following, strict=True):
        is_scored = targets != UNSCORED
        errors.add(expected[is_scored], actual[is_scored])
        if errors.fault:
            fix = "exclude the op with a no_quantize rule, or try another recipe"
            raise CheckError(f"{original.source.name}: the quantized model's output of logits {errors.fault}; {fix}")
        divergence.add_rows(expected, actual, is_scored, targets)
        nats.append((divergence.nats, divergence.rows))
        agreed += int(np.sum((expected.argmax(1) == actual.argmax(1)) & is_scored))
    before, after = divergence.perplexities
    assert before and after and divergence.kl_divergence is not None
    agreement = round(agreed / divergence.rows, 4)
    return LanguageScore(
        name, divergence.rows, divergence.kl_divergence, agreement, before, after, errors.snr_db, _perplexity_loss(nats)
    )


def _perplexity_loss(nats: Sequence[tuple[float, int]]) -> Loss:
    """Return the KL divergence as a loss, from its running sums."""
    sums, counts = np.diff(np.array([(0, 0), *nats], np.float64), axis=0).T
    runs = np.arange(0, len(sums), max(len(sums) // _RUNS, 1))
    return divergence_loss(np.add.reduceat(sums, runs), np.add.reduceat(counts, runs))
