"""What `quantize` tells of its result."""

from dataclasses import dataclass
from pathlib import PurePath

from ai_quant.app.report import summary
from ai_quant.app.report.facts import Facts
from ai_quant.app.report.inspection import ports_table
from ai_quant.app.report.page import Bars, Panel, Table, sentence
from ai_quant.app.report.weight_groups import group_table
from ai_quant.base import text
from ai_quant.evaluation.tasks.task import task_lines


@dataclass(frozen=True)
class Report(Facts):
    """The report on one quantized model. It prints as a summary, and shows in a notebook."""

    def __str__(self) -> str:
        return summary.brief(self)

    def details(self) -> str:
        """Return all that the report has to say, as `-v` prints it."""
        return summary.details(self)

    def html(self) -> str:
        """Return the report as a fragment for a notebook."""
        verdict, explanation = self.verdict, self.explanation
        lines = [
            str(verdict),
            f"{self.check.status}: {self.check.detail}",
            *([str(self.kv_cache)] if self.kv_cache else []),
            *summary.chat_lines(self),
            explanation.summary()[0],
            *explanation.remarks,
            *task_lines(self.tasks),
        ]
        if self.check.outside_xnnpack:
            lines.append(f"XNNPACK does not accelerate {text.tally(self.check.outside_xnnpack)}")
        snrs = [(name, f"{snr:.1f} dB") for name, snr in self.output_snr_db.items()]
        left_alone = [(text.tally(kinds), reason) for reason, kinds in explanation.left_alone().items()]
        sizes = [("float", self.float_bytes), ("quantized", self.quantized_bytes)]
        return Panel(
            f"{PurePath(self.model).name}, {explanation.recipe}",
            [sentence(line) for line in lines],
            tables=[
                Table(f"Outputs, on {self.measured_on}", ("output", "SNR"), snrs, [0]),
                Table("Not quantized", ("ops", "why"), left_alone, [0, 1]),
                group_table(explanation.weight_groups),
                ports_table(self.ports),
                *([self.deployment.table()] if self.deployment else []),
            ],
            bars=[Bars("Size", sizes), explanation.mode_bars()],
            warnings=self.warnings,
        ).fragment()
