"""What `quantize` tells of its result."""

import dataclasses
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from ai_quant.app.report.deployment import Deployment
from ai_quant.app.report.explanation import Explanation
from ai_quant.app.report.inspection import PortInfo, port_names, ports_table
from ai_quant.app.report.page import Bars, Panel, Table, sentence
from ai_quant.app.report.weight_groups import group_lines, group_table
from ai_quant.base import text
from ai_quant.errors import listing
from ai_quant.evaluation.check import Verdict
from ai_quant.evaluation.tasks import task_lines
from ai_quant.language.chat import PROMPT
from ai_quant.numerics import kernels


@dataclass(frozen=True)
class Report:
    """The sizes, the Plan and the outcome of the check, for one quantized model."""

    model: str
    float_bytes: int
    quantized_bytes: int
    explanation: Explanation
    verdict: Verdict
    ports: tuple[PortInfo, ...]
    warnings: tuple[str, ...]
    deployment: Deployment | None = None  # a container has one for each of its models instead

    @property
    def snr_db(self) -> float | None:
        """The mean SNR of the outputs, or None without data."""
        snrs = self.verdict.output_snr_db.values()
        return round(sum(snrs) / len(snrs), 2) if snrs else None

    def to_json(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "recipe": self.explanation.recipe,
            "float_bytes": self.float_bytes,
            "quantized_bytes": self.quantized_bytes,
            "size_ratio": round(self.quantized_bytes / self.float_bytes, 4),
            "ops": self.explanation.counts(),
            "not_quantized": {reason: len(kinds) for reason, kinds in self.explanation.left_alone().items()},
            **self.verdict.assessment.to_json(),
            "check": self.verdict.status,
            "check_detail": self.verdict.detail,
            "language": self.verdict.language and self.verdict.language.to_json(),
            "reply": self.verdict.reply,
            "kernel": kernels.name(),
            "snr_db": self.snr_db,
            "output_snr_db": self.verdict.output_snr_db,
            "tasks": {title: task.to_json() for title, task in self.verdict.tasks.items()},
            "outside_xnnpack": sorted(set(self.verdict.outside_xnnpack)),
            "ports": [dataclasses.asdict(port) for port in self.ports],
            "deployment": self.deployment and dataclasses.asdict(self.deployment),
            "warnings": list(self.warnings),
        }

    def __str__(self) -> str:
        sizes = f"{text.size(self.float_bytes)} -> {text.size(self.quantized_bytes)}"
        lines = [
            str(self.verdict.assessment),
            f"{self.model}, {self.explanation.recipe}: {sizes} ({self.quantized_bytes / self.float_bytes:.0%})",
            *self.explanation.summary(),
            *group_lines(self.explanation.weight_groups),
            f"{self.verdict.status}: {self.verdict.detail}",
            *self._chat_lines(),
        ]
        if self.verdict.outside_xnnpack:
            lines.append(f"XNNPACK does not accelerate {text.tally(self.verdict.outside_xnnpack)}")
        if snrs := self.verdict.output_snr_db:
            worst_first = listing(f"{snrs[name]:.1f} dB ({name})" for name in sorted(snrs, key=snrs.__getitem__))
            lines.append(f"output SNR on {self.verdict.measured_on}: {worst_first}")
        if self.deployment:
            lines += self.deployment.lines()
        lines += task_lines(self.verdict.tasks)
        for port, name in zip(self.ports, port_names(self.ports), strict=True):
            if port.conversion:
                lines.append(f'{port.side} "{name}" is {port.dtype}: {port.conversion}')
        return text.paragraph(lines)

    def _chat_lines(self) -> list[str]:
        reply = self.verdict.reply
        return [] if reply is None else [f'LiteRT-LM loads it, and to "{PROMPT}" it replies "{reply}"']

    def html(self) -> str:
        """Return the report as a fragment for a notebook."""
        verdict, explanation = self.verdict, self.explanation
        lines = [
            str(verdict.assessment),
            f"{verdict.status}: {verdict.detail}",
            *self._chat_lines(),
            explanation.summary()[0],
            *explanation.remarks,
            *task_lines(verdict.tasks),
        ]
        if verdict.outside_xnnpack:
            lines.append(f"XNNPACK does not accelerate {text.tally(verdict.outside_xnnpack)}")
        snrs = [(name, f"{snr:.1f} dB") for name, snr in verdict.output_snr_db.items()]
        left_alone = [(text.tally(kinds), reason) for reason, kinds in explanation.left_alone().items()]
        sizes = [("float", self.float_bytes), ("quantized", self.quantized_bytes)]
        return Panel(
            f"{PurePath(self.model).name}, {explanation.recipe}",
            [sentence(line) for line in lines],
            tables=[
                Table(f"Outputs, on {verdict.measured_on}", ("output", "SNR"), snrs, [0]),
                Table("Not quantized", ("ops", "why"), left_alone, [0, 1]),
                group_table(explanation.weight_groups),
                ports_table(self.ports),
                *([self.deployment.table()] if self.deployment else []),
            ],
            bars=[Bars("Size", sizes), explanation.mode_bars()],
            warnings=self.warnings,
        ).fragment()
