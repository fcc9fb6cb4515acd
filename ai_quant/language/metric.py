"""Measure a language model against its original, on text: prefill, then decode, in LiteRT."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ai_quant.base import text
from ai_quant.errors import CheckError
from ai_quant.evaluation.assessment import ACCURATE, ACCURATE_ON_SYNTHETIC, INACCURATE, UNKNOWN, Assessment
from ai_quant.evaluation.logits import LOGITS, Divergence
from ai_quant.evaluation.metrics import ErrorStats
from ai_quant.language.model import UNSCORED, LanguageModel, Tokens

DECODED = 64  # tokens at the end of each passage, which are decoded and scored
_ACCURATE_KL, _INACCURATE_KL = 0.1, 0.2  # a tenth more perplexity, and a fifth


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

    def __str__(self) -> str:
        return (
            f"KL divergence {self.kl_divergence:.3g} on {text.counted(self.tokens, 'token')} of {self.text}, "
            f"same top token {self.top_token_agreement:.1%}, "
            f"perplexity {self.float_perplexity:.4g} -> {self.quantized_perplexity:.4g}"
        )

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))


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
    for expected, actual, targets in zip(*streams, following, strict=True):
        is_scored = targets != UNSCORED
        errors.add(expected[is_scored], actual[is_scored])
        if errors.fault:
            fix = "exclude the op with a no_quantize rule, or try another recipe"
            raise CheckError(f"{original.source.name}: the quantized model's output of logits {errors.fault}; {fix}")
        divergence.add_rows(expected, actual, is_scored, targets)
        agreed += int(np.sum((expected.argmax(1) == actual.argmax(1)) & is_scored))
    before, after = divergence.perplexities
    assert before and after and divergence.kl_divergence is not None
    agreement = round(agreed / divergence.rows, 4)
    return LanguageScore(name, divergence.rows, divergence.kl_divergence, agreement, before, after, errors.snr_db)


def assess_language_model(score: LanguageScore, is_users_text: bool) -> Assessment:
    """Judge a language model by its KL divergence, which is about the share by which its perplexity grows."""
    if score.kl_divergence <= _ACCURATE_KL:
        return Assessment(ACCURATE if is_users_text else ACCURATE_ON_SYNTHETIC, str(score))
    advice = "llm_wi4, `ai-quant tune --max-size` and llm_wi8 come ever closer"
    if score.kl_divergence > _INACCURATE_KL:
        return Assessment(INACCURATE, f"{score}; {advice}")
    return Assessment(UNKNOWN, f"{score}, which is doubtful; {advice}")
