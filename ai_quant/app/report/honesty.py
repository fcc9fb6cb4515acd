"""Warn where the printed figures of a fitted model rest on too few samples that the fit did not see."""

from collections.abc import Iterator

from ai_quant.data.split import FEW_HELD_OUT, ONE_IN, Split
from ai_quant.recipes.settings import Settings


def on_fitted_samples(split: Split | None, settings: Settings) -> Iterator[str]:
    """Yield a warning if recovery was fitted to the very samples that measure it, or to nearly all of them."""
    if split is None or not settings.steps:
        return
    if not split.held_out:
        fix = f"give at least {ONE_IN} samples" if settings.hold_out else "pass --hold-out"
        yield f"the SNR is from the samples that recovery was fitted to, so new ones will give less; {fix}"
    elif len(split.held_out) < FEW_HELD_OUT:
        fix = f"give at least {FEW_HELD_OUT * ONE_IN} samples"
        yield f"the SNR is from only {split.validation.description}, so it may be off by several decibels; {fix}"
