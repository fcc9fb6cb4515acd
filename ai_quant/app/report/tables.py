"""The tables of a comparison, for the terminal and for HTML."""

from collections.abc import Mapping, Sequence
from typing import Any

from ai_quant.app.report.explanation import text_of_place
from ai_quant.app.report.page import Table
from ai_quant.base import text
from ai_quant.evaluation.layers import Layer
from ai_quant.evaluation.metrics import SNR_LIMIT_DB
from ai_quant.evaluation.outputs import OutputComparison


def duration(milliseconds: float) -> str:
    return f"{milliseconds / 1000:.2f} s" if milliseconds >= 999.5 else f"{milliseconds:.3g} ms"


def snr(decibels: float | None) -> str:
    if decibels is None:
        return ""
    return "exact" if decibels >= SNR_LIMIT_DB else f"{round(decibels, 1) + 0.0:.1f} dB"  # adding zero avoids "-0.0"


def number(value: float | None, spec: str) -> str:
    return "" if value is None else format(value, spec)


def place(layer: Layer) -> str:
    return text_of_place(layer.subgraph or None, layer.index)


def outputs(results: Mapping[str, OutputComparison], samples: int) -> Table:
    rows = [
        (
            name,
            snr(output.snr_db),
            number(output.mse, ".3g"),
            number(output.cosine, ".5f"),
            number(output.top1_agreement, ".1%"),
            number(output.kl_divergence, ".3g"),
            _perplexities(output),
        )
        for name, output in results.items()
    ]
    header = ("output", "SNR", "MSE", "cosine", "top-1 agreement", "KL", "perplexity")
    return _filled(f"Outputs, on {text.counted(samples, 'sample')}", header, rows, "output")


def by_class(classes: Sequence[Mapping[str, Any]]) -> Table:
    rows = [
        (own["class"], str(own["labels"]), *(f"{own[key]:.1%}" for key in ("float_accuracy", "accuracy")))
        for own in classes
    ]
    return Table("Accuracy by class, the largest loss first", ("class", "labels", "float", "quantized"), rows, [0])


def changed_samples(changes: Sequence[Mapping[str, Any]]) -> Table:
    has_outputs = len({own["output"] for own in changes}) > 1
    rows = [(own["file"] or str(own["sample"]), own["output"] * has_outputs, own["change"]) for own in changes]
    return _filled("Samples whose answer changed", ("sample", "output", "change"), rows, "sample")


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
            number(layer.clipped, ".2%"),
            snr(layer.weight_snr_db),
            layer.form,
        )
        for layer in layers
    ]
    header = ("#", "op", "name", "SNR", "own", "inherited", "at outputs", "clipped", "weights", "stored as")
    return _filled("Every layer", header, rows, "name", "op", "stored as")


def _perplexities(output: OutputComparison) -> str:
    if not (output.quantized_perplexity and output.float_perplexity):
        return ""
    return f"{output.float_perplexity:.4g} -> {output.quantized_perplexity:.4g}"


def _filled(title: str, header: Sequence[str], rows: Sequence[Sequence[str]], *wrapped: str) -> Table:
    """Return a table without the columns that are empty in every row."""
    kept = [i for i, name in enumerate(header) if name in wrapped or any(row[i] for row in rows)]
    names = [header[i] for i in kept]
    return Table(title, names, [[row[i] for i in kept] for row in rows], [names.index(name) for name in wrapped])
