"""The tables of a comparison, for the terminal and for HTML."""

from collections.abc import Mapping, Sequence

from ai_quant.base import text
from ai_quant.evaluation.layers import Layer
from ai_quant.evaluation.metrics import SNR_LIMIT_DB
from ai_quant.evaluation.outputs import OutputComparison
from ai_quant.report.page import Table


def duration(milliseconds: float) -> str:
    return f"{milliseconds / 1000:.2f} s" if milliseconds >= 999.5 else f"{milliseconds:.3g} ms"


def snr(decibels: float | None) -> str:
    return "" if decibels is None else "exact" if decibels >= SNR_LIMIT_DB else f"{decibels:z.1f} dB"


def number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def place(layer: Layer) -> str:
    return (f"{layer.subgraph}:" if layer.subgraph else "") + ("-" if layer.index is None else str(layer.index))


def outputs(results: Mapping[str, OutputComparison], samples: int) -> Table:
    rows = [
        (
            name,
            snr(o.snr_db),
            number(o.mse, ".3g"),
            number(o.cosine, ".5f"),
            number(o.top1_agreement, ".1%"),
            number(o.kl_divergence, ".3g"),
            f"{o.float_perplexity:.4g} -> {o.quantized_perplexity:.4g}"
            if o.quantized_perplexity and o.float_perplexity
            else "",
        )
        for name, o in results.items()
    ]
    header = ("output", "SNR", "MSE", "cosine", "top-1 agreement", "KL", "perplexity")
    return _filled(f"Outputs, on {text.counted(samples, 'sample')}", header, rows, "output")


def worst_layers(layers: Sequence[Layer], samples: int) -> Table:
    rows = [
        (
            place(layer),
            layer.op,
            text.shortened(layer.name, 40),
            *map(snr, (layer.own_snr_db, layer.inherited_snr_db, layer.output_snr_db)),
            number(layer.clipped, ".2%"),
        )
        for layer in layers
    ]
    header = ("#", "op", "name", "own SNR", "inherited", "at the outputs", "clipped")
    return _filled(f"Worst layers, on {text.counted(samples, 'sample')}", header, rows, "name")


def all_layers(layers: Sequence[Layer]) -> Table:
    rows = [
        (
            place(layer),
            layer.op,
            text.shortened(layer.name, 60),
            *map(snr, (layer.snr_db, layer.own_snr_db, layer.inherited_snr_db, layer.output_snr_db)),
            number(layer.mse, ".3g"),
            number(layer.cosine, ".4f"),
            number(layer.histogram_kl, ".2g"),
            number(layer.clipped, ".2%"),
            snr(layer.weight_snr_db),
            layer.form,
        )
        for layer in layers
    ]
    header = ("#", "op", "name", "SNR", "own", "inherited", "at the outputs", "MSE", "cosine", "histogram KL")
    return _filled("Every layer", (*header, "clipped", "weights", "stored as"), rows, "name")


def _filled(title: str, header: Sequence[str], rows: Sequence[Sequence[str]], wrapped: str) -> Table:
    """Without the columns that are empty."""
    kept = [i for i, name in enumerate(header) if name == wrapped or any(row[i] for row in rows)]
    names = [header[i] for i in kept]
    return Table(title, names, [[row[i] for i in kept] for row in rows], [names.index(wrapped)])
