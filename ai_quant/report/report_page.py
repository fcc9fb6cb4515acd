"""A comparison as HTML: the page of `--report`, and the same view in a notebook."""

import json
import math
from collections.abc import Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from ai_quant.base import text
from ai_quant.evaluation.layers import Layer
from ai_quant.report import plots, tables
from ai_quant.report.page import Bars, render
from ai_quant.report.views import largest_constants

if TYPE_CHECKING:
    from ai_quant.report.comparison import Comparison

_CARDS, _CARDS_IF_GOOD = 6, 3
_MORE_ROWS, _CURVES = 200, 8


def report_html(comparison: "Comparison", is_page: bool) -> str:
    ranked = comparison.worst_layers
    bad = [layer for layer in ranked if layer.is_bad]
    shown = ranked[: min(max(len(bad), _CARDS_IF_GOOD), _CARDS)]
    paths = [PurePath(model.model) for model in comparison.models]
    names = [str(PurePath(*path.parts[-1 - (paths[0].name == paths[1].name) :])) for path in paths]
    kinds = {title: m.bytes_by_kind for title, m in zip(("Float", "Quantized"), comparison.models, strict=True)}
    full = max(count for amounts in kinds.values() for count in amounts.values())
    subgraphs: dict[int, list[Layer]] = {}
    for layer in comparison.layers:
        subgraphs.setdefault(layer.subgraph, []).append(layer)
    return render(
        "report.html",
        f"Quantization report: {paths[0].name}",
        is_page,
        it=comparison,
        names=names,
        figures=_figures(comparison),
        outputs=tables.outputs(comparison.outputs, comparison.samples),
        curves={index: _curve(subgraphs[index], shown) for index in list(subgraphs)[:_CURVES]},
        cards=[_card(layer) for layer in shown],
        bad=bad,
        may_recover=comparison.may_recover,
        more=[(layer, _as_text(layer.fix.rules)) for layer in bad[len(shown) : _MORE_ROWS] if layer.fix],
        rules=_as_text(comparison.rules),
        recipe=json.dumps(comparison.fixed_recipe(), indent=2) if bad and comparison.recipe is not None else "",
        bytes=[Bars(title, list(amounts.items()), full=full) for title, amounts in kinds.items()],
        largest=largest_constants(comparison.models[1], "The largest constants after quantizing"),
        every_layer=tables.all_layers(comparison.layers),
        snr=tables.snr,
        place=tables.place,
    )


def _figures(it: "Comparison") -> list[tuple[str, str, str]]:
    """A caption, a value, and what it was in float."""
    sizes = f"{it.size_ratio:.0%} of {text.size(it.float_bytes)}"
    latency = f"{it.latency_ratio:.2f} times {tables.duration(it.float_latency_ms)}"
    several = len(it.outputs) > 1
    figures = [
        (
            "Lowest output SNR" if several else "Output SNR",
            tables.snr(it.worst_snr_db),
            f"on {text.counted(it.samples, 'sample')}",
        ),
        ("Size", text.size(it.quantized_bytes), sizes),
        ("Latency", tables.duration(it.quantized_latency_ms), latency),
    ]
    for output in it.outputs.values():
        if output.quantized_perplexity and output.float_perplexity and len(figures) == 3:
            figures.insert(
                0, ("Perplexity", f"{output.quantized_perplexity:.4g}", f"float: {output.float_perplexity:.4g}")
            )
    if score := it.score:
        figures.insert(0, (score.name.capitalize(), score.shown(score.after), f"float: {score.shown(score.before)}"))
    return figures


def _curve(layers: Sequence[Layer], numbered: Sequence[Layer]) -> str:
    places = [-1 if layer.index is None else layer.index for layer in layers]
    own = [math.nan if layer.own_snr_db is None else layer.own_snr_db for layer in layers]
    marks = {i: rank for rank, worst in enumerate(numbered, 1) for i, layer in enumerate(layers) if layer is worst}
    return plots.error_svg(places, [layer.snr_db for layer in layers], own, marks)


def _card(layer: Layer) -> dict[str, Any]:
    def span(ends: Sequence[float] | None) -> str:
        return f"{ends[0]:.4g} to {ends[1]:.4g}" if ends else ""

    facts = {
        "Outputs, with this error alone": tables.snr(layer.output_snr_db),
        "Its own SNR": tables.snr(layer.own_snr_db),
        "Inherited SNR": tables.snr(layer.inherited_snr_db),
        "SNR of its weights": tables.snr(layer.weight_snr_db),
        "Float values" + ", rescaled" * layer.is_rescaled: span(layer.value_range),
        "Chosen range": span(layer.chosen_range),
        "Clipped": tables.number(layer.clipped, ".2%"),
    }
    return {
        "layer": layer,
        "facts": [(name, value) for name, value in facts.items() if value],
        "plot": plots.histogram_svg(layer.value_range, layer.histogram, layer.chosen_range),
        "rules": _as_text(layer.fix.rules) if layer.fix else "",
    }


def _as_text(rules: Sequence[dict[str, Any]]) -> str:
    """JSON without the brackets of the list, to paste inside one. ASCII survives any editor."""
    members = (",\n  ".join(f'"{key}": {json.dumps(value)}' for key, value in rule.items()) for rule in rules)
    return ",\n".join(f"{{ {lines} }}" for lines in members)
