"""Measure a language model against its original, on text: prefill, then decode, in LiteRT."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from ai_quant.algorithms.products import reproducible
from ai_quant.base import text
from ai_quant.errors import CheckError
from ai_quant.evaluation.exam import Evidence
from ai_quant.evaluation.logits import LOGITS, Divergence
from ai_quant.evaluation.measurement import Measurement
from ai_quant.evaluation.metrics import ErrorStats
from ai_quant.evaluation.tasks.loss import PERPLEXITY, Loss, critical_value
from ai_quant.evaluation.tasks.meter import OutputFigures
from ai_quant.evaluation.tasks.task import TaskFigures
from ai_quant.evaluation.tasks.tokens import TOKENS, divergence_loss
from ai_quant.language.answers import Answers
from ai_quant.language.batched_decoder import BatchedDecoder
from ai_quant.language.model import UNSCORED, LanguageModel
from ai_quant.language.readings import DECODED, Reading

_LOST_NATS = 100  # for a token that has no probability left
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
    longest_context: int  # the most tokens that were read before a scored one
    answers: Answers | None = None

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

    def reach(self) -> str:
        """Say how far into a text it was checked."""
        answers = f"; {self.answers}" if self.answers else ""
        return f"it was scored after up to {text.counted(self.longest_context, 'token')} of text{answers}"

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "loss"}


def score_language_model(
    original: LanguageModel | BatchedDecoder,
    quantized: LanguageModel,
    readings: Sequence[Reading],
    name: str,
    memory: int,
) -> LanguageScore:
    """Run both models, each with its own embedders. Raise `CheckError` on logits that are not finite."""
    streams = (_logits(model, readings, memory) for model in (original, quantized))
    following = np.concatenate([tokens[places + 1] for tokens, places in readings])
    divergence = Divergence(LOGITS)
    errors = ErrorStats()
    nats = []
    for expected, actual, target in zip(*streams, following[:, None], strict=True):
        with reproducible():  # the threads of BLAS would only spin on one row
            errors.add(expected, actual)
        if errors.fault:
            fix = "exclude the op with a no_quantize rule, or try another recipe"
            source = (original.model if isinstance(original, BatchedDecoder) else original).source
            raise CheckError(f"{source.name}: the quantized model's output of logits {errors.fault}; {fix}")
        divergence.add_rows(expected, actual, np.ones(1, bool), target)
        nats.append((divergence.nats, divergence.rows))
    before, after = divergence.perplexities
    assert before and after and divergence.kl_divergence is not None and errors.top1_agreement is not None
    figures = divergence.kl_divergence, errors.top1_agreement, before, after, errors.snr_db
    furthest = max(int(reading.places[-1]) + 1 for reading in readings)
    return LanguageScore(name, divergence.rows, *figures, _perplexity_loss(nats), furthest)


def likelihood_measurement(original: Sequence[float], quantized: Sequence[float]) -> Measurement:
    """Return how much less likely the tokens of a text have become, from their log-probabilities in LiteRT-LM."""
    rises = 100 * np.nan_to_num(np.subtract(original, quantized), nan=_LOST_NATS, posinf=_LOST_NATS, neginf=0)
    mean, margin = float(rises.mean()), critical_value(len(rises)) * float(rises.std()) / len(rises) ** 0.5
    loss = Loss(PERPLEXITY, "log perplexity rises by", mean, mean - margin, mean + margin, len(rises))
    description = f"{text.counted(len(rises), 'token')} of built-in text in LiteRT-LM"
    task = TaskFigures(TOKENS, {}, (loss,))
    evidence = Evidence(len(rises), description, is_users=False, given=len(rises))
    return Measurement(evidence, {}, {"logits": OutputFigures(None, task, leads_task=True)})


def _logits(model: LanguageModel | BatchedDecoder, readings: Sequence[Reading], memory: int) -> Iterator[np.ndarray]:
    """Yield the logits at each scored place, as one row."""
    if isinstance(model, BatchedDecoder):
        for tokens, places in readings:
            yield from model.logits(tokens[:-1], places)
        return
    prefill = model.decoder.prefill
    # A last prefill that is mostly padding must still fit.
    ends = (max(len(tokens), places[-1] - DECODED + prefill.length if prefill else 0) for tokens, places in readings)
    model = model.for_tokens(int(max(ends)))
    calls = [call for reading in readings for call in model.calls_scoring(*reading)]
    following = (targets for (key, _), targets in calls if key == model.predictor.signature.key)
    for rows, targets in zip(model.predict([sample for sample, _ in calls], memory), following, strict=True):
        yield from rows[targets != UNSCORED, None]


def _perplexity_loss(nats: Sequence[tuple[float, int]]) -> Loss:
    """Return the KL divergence as a loss, from its running sums."""
    sums, counts = np.diff(np.array([(0, 0), *nats], np.float64), axis=0).T
    runs = np.arange(0, len(sums), max(len(sums) // _RUNS, 1))
    return divergence_loss(np.add.reduceat(sums, runs), np.add.reduceat(counts, runs))
