"""A comparison in a sentence or two."""

from collections.abc import Mapping
from dataclasses import dataclass

from ai_quant.base import text
from ai_quant.evaluation.accuracy import Score
from ai_quant.evaluation.layers import GOOD_SNR_DB
from ai_quant.evaluation.outputs import OutputComparison

GOOD, FAIR, POOR, UNKNOWN = "good", "fair", "poor", "unknown"
_GRADES = (GOOD, FAIR, POOR)
# The limits between good and fair, and between fair and poor.
SNR_LIMITS_DB, KL_LIMITS, DROP_LIMITS = (GOOD_SNR_DB, 15.0), (0.05, 0.5), (0.01, 0.05)
_MIN_LABELS = 100  # with fewer, one sample moves the accuracy by more than a point
_HEADLINES = {
    GOOD: "The quantized model stays close to the float one",
    FAIR: "The quantized model differs noticeably from the float one",
    POOR: "The quantized model is far from the float one",
    UNKNOWN: "Both models run, but only real samples can tell how close they are",
}


@dataclass(frozen=True)
class Judgement:
    grade: str
    headline: str
    reason: str


def judge(outputs: Mapping[str, OutputComparison], score: Score | None, is_real_data: bool) -> Judgement:
    """Grade each output by what says most about its task, and return the worst grade."""
    graded = [(*_grade(name, output, score), output.snr_db) for name, output in outputs.items()]
    level, reason, _ = max(graded, key=lambda entry: (entry[0], -entry[2]))
    if not is_real_data and not any(output.fault for output in outputs.values()):
        return Judgement(UNKNOWN, _HEADLINES[UNKNOWN], "The figures come from synthetic inputs.")
    return Judgement(_GRADES[level], _HEADLINES[_GRADES[level]], reason)


def _grade(name: str, output: OutputComparison, score: Score | None) -> tuple[int, str]:
    """Return the index of the grade of an output in `_GRADES`, and the reason for it."""
    title = f'The output "{text.shortened(name, 60)}"'
    snr = f"has an SNR of {output.snr_db:.1f} dB"
    if output.fault:
        return 2, f"{title} {output.fault}."
    if score and score.output == name and score.count >= _MIN_LABELS:
        change = f"from {score.before:.1%} to {score.after:.1%}"
        level = sum(round(score.before - score.after, 6) > limit for limit in DROP_LIMITS)
        return level, f"Accuracy goes {change} on {text.counted(score.count, 'label')}. {title} {snr}."
    if output.quantized_perplexity is not None and output.kl_divergence is not None:
        change = f"from {output.float_perplexity:.4g} to {output.quantized_perplexity:.4g}"
        level = sum(output.kl_divergence > limit for limit in KL_LIMITS)
        return level, f"The KL divergence is {output.kl_divergence:.3g} nats a token, and perplexity goes {change}."
    level = sum(output.snr_db < limit for limit in SNR_LIMITS_DB)
    if output.lost_channels and level < 2:
        return max(level, 1), f"{title} {snr}, but {output.lost_channels} lost their signal."
    error_percent = float(f"{10 ** (2 - output.snr_db / 20):.2g}")
    return level, f"{title} {snr}, which is an error of about {error_percent:g}% of its values."
