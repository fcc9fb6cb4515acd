"""Results, plans and models as they show in a notebook."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING

from ai_quant.base import text
from ai_quant.report.page import Bars, Panel, Table

if TYPE_CHECKING:
    from ai_quant.report.explanation import Explanation
    from ai_quant.report.inspection import Inspection, PortInfo
    from ai_quant.report.report import Report


def result_html(report: "Report") -> str:
    verdict = report.verdict
    sizes = [("float", report.float_bytes), ("quantized", report.quantized_bytes)]
    snrs = [(name, f"{snr:.1f} dB") for name, snr in verdict.output_snr_db.items()]
    left = [(text.tally(kinds), reason) for reason, kinds in report.explanation.left_alone().items()]
    lines = [f"{_capitalized(verdict.status)}: {verdict.detail}.", f"{_capitalized(report.explanation.summary()[0])}."]
    lines += [f"{_capitalized(remark)}." for remark in report.explanation.remarks]
    if verdict.outside_xnnpack:
        lines.append(f"XNNPACK does not accelerate {text.tally(verdict.outside_xnnpack)}.")
    return Panel(
        f"{PurePath(report.model).name}, {report.explanation.recipe}",
        lines,
        tables=[
            Table(f"Outputs, on {text.counted(verdict.sample_count, 'sample')}", ("output", "SNR"), snrs, [0]),
            Table("Not quantized", ("ops", "why"), left, [0, 1]),
            _ports(report.ports),
        ],
        bars=[Bars("Size", sizes), _modes(report.explanation)],
        warnings=report.warnings,
    ).fragment()


def explanation_html(explanation: "Explanation") -> str:
    rows = [
        (
            (f"{row.subgraph}:" if row.subgraph else "") + ("-" if row.index is None else str(row.index)),
            *(row.op, text.shortened(row.name, 60), row.rule or "-", row.result, "; ".join(row.reasons)),
        )
        for row in explanation.ops
    ]
    return Panel(
        f"The plan of {explanation.recipe}",
        [f"{_capitalized(line.strip())}." for line in explanation.summary()],
        tables=[Table("Each op", ("#", "op", "name", "rule", "result", "why"), rows, [2, 4, 5])],
        bars=[_modes(explanation)],
        warnings=explanation.warnings,
    ).fragment()


def inspection_html(model: "Inspection") -> str:
    counts = f"{text.counted(sum(model.ops.values()), 'op')} in {text.counted(model.subgraphs, 'subgraph')}"
    extras = (("Metadata", model.metadata), ("Appended files", model.appended_files))
    return Panel(
        PurePath(model.model).name,
        [
            f"{text.size(model.bytes)}, {counts}.",
            *(f"{title}: {', '.join(names)}." for title, names in extras if names),
        ],
        tables=[_ports(model.ports), largest_constants(model, "The largest constants")],
        bars=[
            Bars("Where the bytes are", list(model.bytes_by_kind.items())),
            Bars("Ops", list(model.ops.items()), str),
        ],
        warnings=model.warnings,
    ).fragment()


def largest_constants(model: "Inspection", title: str) -> Table:
    rows = [(text.size(c.bytes), c.dtype, list(c.shape), text.shortened(c.name, 80)) for c in model.largest_constants]
    return Table(title, ("size", "type", "shape", "name"), rows[:5], [3])


def _modes(explanation: "Explanation") -> Bars:
    return Bars("Ops", list(explanation.counts().items()), str)


def _ports(ports: Sequence["PortInfo"]) -> Table:
    qualify = len({port.signature for port in ports}) > 1
    header = ("", "name", "type", "shape", "conversion")[: 4 + any(port.conversion for port in ports)]
    rows = [(p.side, f"{p.signature}/" * qualify + p.name, p.dtype, list(p.shape), p.conversion) for p in ports]
    return Table("Inputs and outputs", header, [row[: len(header)] for row in rows], [1, 4])


def _capitalized(line: str) -> str:
    return line[:1].upper() + line[1:]
