"""What `compare` found, as text, HTML and files."""

from dataclasses import dataclass, field
from pathlib import Path

from ai_quant.app.report import tables
from ai_quant.app.report.findings import Findings
from ai_quant.app.report.node_data import node_data
from ai_quant.app.report.report_page import report_html
from ai_quant.base import text
from ai_quant.base.files import PathLike, check_destination, replacing, write_json
from ai_quant.evaluation.tasks.task import task_lines

_LAYERS_IN_TEXT = 5


@dataclass(frozen=True, repr=False)
class Comparison(Findings):
    """The result of `compare`. It prints as tables, shows in a notebook, and saves a report."""

    inputs: tuple[Path, ...] = field(default=(), compare=False)  # files that nothing may be written over

    def save_report(self, path: PathLike, overwrite: bool = False) -> None:
        """Write one HTML page that needs no other file."""
        target = check_destination(path, overwrite, self.inputs)
        page = report_html(self, is_page=True)
        with replacing(target, overwrite) as scratch:
            scratch.write_text(page, encoding="utf-8")

    def save_node_data(self, path: PathLike, overwrite: bool = False) -> None:
        """Write each layer's own SNR as Model Explorer's node data, for the float model."""
        write_json(check_destination(path, overwrite, self.inputs), node_data(self.layers), overwrite)

    def __repr__(self) -> str:
        lines = [str(self.verdict), "", *text.table(self._overall_rows())]
        worst = tables.worst_layers(self.worst_layers[:_LAYERS_IN_TEXT], self.layer_samples)
        for table in (tables.outputs(self.outputs, self.samples), worst):
            if table.rows:
                lines += ["", table.title, *text.table([table.header, *table.rows], "  ")]
        if self.tasks:
            lines += ["", *task_lines(self.tasks)]
        bad_count = sum(layer.is_bad for layer in self.layers) if self.rules else 0
        if bad_count:
            bad_layers = text.counted(bad_count, "bad layer")
            lines += ["", f"--report FILE.html gives the cause and the recipe rules for {bad_layers}."]
        if self.may_recover:
            lines.append("To keep the model in integers, quantize it with --recovery best.")
        return text.paragraph(lines)

    def _repr_html_(self) -> str:
        return report_html(self, is_page=False)

    def _overall_rows(self) -> list[tuple[str, ...]]:
        latencies = map(tables.duration, (self.float_latency_ms, self.quantized_latency_ms))
        rows = [
            ("", "float", "quantized", "ratio"),
            ("size", text.size(self.float_bytes), text.size(self.quantized_bytes), f"{self.size_ratio:.2f}"),
            ("latency", *latencies, f"{self.latency_ratio:.2f}"),
        ]
        if score := self.score:
            rows.append((score.name, score.shown(score.before), score.shown(score.after), ""))
        return rows
