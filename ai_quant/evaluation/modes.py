"""Find the outputs that LiteRT computes much better with XNNPACK than without it, or the other way round.

The two sets of kernels always round differently. A wrong kernel shows as one of them being far further from float.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from ai_quant.evaluation.evaluator import Evaluator, Original
from ai_quant.evaluation.metrics import OutputErrors, output_title
from ai_quant.litert.model.calls import Sample
from ai_quant.litert.runtime.recording import Recording, record_all

CONFIRMING_SAMPLES = 8  # on one sample, an output of a few values is often much nearer by chance
_GAP_DB = 10.0  # the kernels of dynamic layers differ by up to 6 dB, as only XNNPACK's use a zero point
_CLOSE_DB = 30.0  # an error under 3% is no sign of a wrong kernel

Snrs = dict[str, float]  # by the title of an output


def disagreements(
    original: Original,
    modes: tuple[Recording, Recording],
    samples: Sequence[Sample],
    more_samples: Callable[[], Sequence[Sample]],
) -> list[str]:
    """Return a warning for each output on which the runs with and without XNNPACK disagree.

    The slow plain kernels have run only the first samples. They run `more_samples` only if those raise a doubt.
    """
    delegated, plain = modes
    first = samples[: plain.sample_count]
    if min(_snrs(original, delegated, plain, first).values(), default=_CLOSE_DB) >= _CLOSE_DB:
        return []
    (reference,) = record_all([original.request(True)], first)
    if not _gaps(original, reference, modes, first):
        return []
    more = more_samples()
    requests = [original.request(True), *(replace(mode.request, sample_limit=None) for mode in modes)]
    reference, delegated, plain = record_all(requests, more)
    return [
        f'the output "{title}" has an SNR of {fast:.1f} dB with XNNPACK and {slow:.1f} dB without it; '
        "test it as you deploy it, or try another recipe or a newer LiteRT"
        for title, (fast, slow) in _gaps(original, reference, (delegated, plain), more).items()
    ]


def _gaps(
    original: Original, reference: Recording, modes: tuple[Recording, Recording], samples: Sequence[Sample]
) -> dict[str, tuple[float, float]]:
    """Return the SNRs with and without XNNPACK of each output for which they are far apart."""
    shared = samples[: min(recording.sample_count for recording in (reference, *modes))]
    delegated, plain = (_snrs(original, reference, mode, shared) for mode in modes)
    pairs = {title: (delegated[title], plain[title]) for title in delegated}
    return {title: pair for title, pair in pairs.items() if min(pair) < min(max(pair) - _GAP_DB, _CLOSE_DB)}


def _snrs(original: Original, expected: Recording, actual: Recording, samples: Sequence[Sample]) -> Snrs:
    (errors,) = Evaluator(expected, lambda: samples, [partial(OutputErrors, original.graph)]).measure(actual)
    return {output_title(original.graph, *output): stats.snr_db for output, stats in errors.items()}
