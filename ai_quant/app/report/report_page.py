"""A comparison as HTML: the page of `--report`, and the same view in a notebook."""

import json
import math
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from ai_quant.app.report import plots, tables
from ai_quant.app.report.findings import Findings
from ai_quant.app.report.page import Bars, Table, render
from ai_quant.base import text
from ai_quant.evaluation.layers import Layer

_TASKS = 2  # among the headline figures
_CARDS = 6  # layers that are shown in full, with a histogram
_CARDS_IF_GOOD = 3
# These two keep the page of a model with 2,000 ops under 2 MB.
_MAX_FIXES = 200
_MAX_CURVES = 8


def report_html(findings: Findings, is_page: bool) -> str:
    """Return the report as a whole document, or as a fragment for a notebook."""
    ranked = findings.worst_layers
    bad = [layer for layer in ranked if layer.is_bad]
    shown = ranked[: min(max(len(bad), _CARDS_IF_GOOD), _CARDS)]
    deployment = findings.models[1].deployment
    has_recipe = bool(findings.rules) and findings.recipe is not None
    return render(
        "report.html",
        f"Quantization report: {PurePath(findings.models[0].model).name}",
        is_page,
        it=findings,
        names=_model_names(findings),
        figures=_figures(findings),
        outputs=tables.outputs(findings.outputs, findings.samples),
        by_class=tables.by_class(findings.by_class),
        changed=tables.changed_samples(findings.changed_samples),
        curves=_curves(findings.layers, shown),
        cards=[_card(layer) for layer in shown],
        bad=bad,
        may_recover=findings.may_recover,
        more=[(layer, _as_text(layer.fix.rules)) for layer in bad[len(shown) : _MAX_FIXES] if layer.fix],
        rules=_as_text(findings.rules),
        recipe=json.dumps(findings.fixed_recipe(), indent=2) if has_recipe else "",
        bytes=_byte_bars(findings),
        largest=findings.models[1].constants_table("The largest constants after quantizing"),
        deployment=deployment.table() if deployment else Table("", (), ()),
        every_layer=tables.all_layers(findings.layers),
        snr=tables.snr,
        place=tables.place,
    )


def _model_names(findings: Findings) -> list[str]:
    """Return the two file names, each with its folder if they are the same."""
    paths = [PurePath(model.model) for model in findings.models]
    depth = 2 if paths[0].name == paths[1].name else 1
    return [str(PurePath(*path.parts[-depth:])) for path in paths]


def _byte_bars(findings: Findings) -> list[Bars]:
    """Return where the bytes of each model are, drawn to one scale."""
    amounts = [list(model.bytes_by_kind.items()) for model in findings.models]
    full = max(count for own in amounts for _, count in own)
    return [Bars(title, own, full=full) for title, own in zip(("Float", "Quantized"), amounts, strict=True)]


def _figures(findings: Findings) -> list[tuple[str, str, str]]:
    """Return the headline figures, each as a caption, a value, and what it was in float."""
    figures = []
    if score := findings.score:
        figures.append((score.name.capitalize(), score.shown(score.after), f"float: {score.shown(score.before)}"))
    for output in findings.outputs.values():
        before, after = output.float_perplexity, output.quantized_perplexity
        if before and after:
            figures.append(("Perplexity", f"{after:.4g}", f"float: {before:.4g}"))
            break
    for title, task in list(findings.tasks.items())[:_TASKS]:
        caption, value = task.headline
        figures.append((caption[:1].upper() + caption[1:], value, f"{text.shortened(title, 24)}, against float"))
    snr_caption = "Lowest output SNR" if len(findings.outputs) > 1 else "Output SNR"
    float_size = f"{findings.size_ratio:.0%} of {text.size(findings.float_bytes)}"
    float_latency = f"{findings.latency_ratio:.2f} times {tables.duration(findings.float_latency_ms)}"
    return [
        *figures,
        (snr_caption, tables.snr(findings.worst_snr_db), f"on {text.counted(findings.samples, 'sample')}"),
        ("Size", text.size(findings.quantized_bytes), float_size),
        ("Latency", tables.duration(findings.quantized_latency_ms), float_latency),
    ]


def _curves(layers: Sequence[Layer], numbered: Sequence[Layer]) -> dict[int, str]:
    """Return a plot of the error along each subgraph, by its index."""
    subgraphs: dict[int, list[Layer]] = {}
    for layer in layers:
        subgraphs.setdefault(layer.subgraph, []).append(layer)
    return {index: _curve(subgraphs[index], numbered) for index in list(subgraphs)[:_MAX_CURVES]}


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
        "Float values, rescaled" if layer.is_rescaled else "Float values": span(layer.value_range),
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
    """Return the rules as JSON without the brackets of the list, to paste inside one."""
    members = (",\n  ".join(f'"{key}": {json.dumps(value)}' for key, value in rule.items()) for rule in rules)
    return ",\n".join(f"{{ {lines} }}" for lines in members)
