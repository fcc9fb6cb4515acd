"""What `quantize` tells of its result."""

import dataclasses
from dataclasses import dataclass
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from ai_quant.app.report.deployment import Deployment
from ai_quant.app.report.explanation import Explanation
from ai_quant.app.report.inspection import PortInfo, port_names, ports_table
from ai_quant.app.report.page import Bars, Panel, Table, sentence
from ai_quant.app.report.weight_groups import group_lines, group_table
from ai_quant.base import text
from ai_quant.errors import listing
from ai_quant.evaluation.check import RunCheck
from ai_quant.evaluation.measurement import Measurement
from ai_quant.evaluation.tasks.task import TaskFigures, task_lines
from ai_quant.evaluation.verdict import Verdict
from ai_quant.language.chat import PROMPT
from ai_quant.numerics import kernels

if TYPE_CHECKING:
    from ai_quant.language.metric import LanguageScore


@dataclass(frozen=True)
class Report:
    """The sizes, the Plan and the outcome of the check, for one quantized model."""

    model: str
    float_bytes: int
    quantized_bytes: int
    explanation: Explanation
    check: RunCheck
    verdict: Verdict
    measurement: Measurement | None
    ports: tuple[PortInfo, ...]
    warnings: tuple[str, ...]
    deployment: Deployment | None = None  # a container has one for each of its models instead
    language: "LanguageScore | None" = None  # of a language model, on text

    def __post_init__(self) -> None:
        object.__setattr__(self, "verdict", dataclasses.replace(self.verdict, status=self.check.status))

    @property
    def output_snr_db(self) -> dict[str, float]:
        """The SNR of each output, on the user's own samples."""
        measurement = self.measurement
        is_real = measurement and not measurement.evidence.is_synthetic and not self.language
        return dict(measurement.snr_db) if measurement and is_real else {}

    @property
    def snr_db(self) -> float | None:
        """The mean SNR of the outputs, or None without data."""
        snrs = self.output_snr_db.values()
        return round(sum(snrs) / len(snrs), 2) if snrs else None

    @property
    def tasks(self) -> dict[str, TaskFigures]:
        return self.measurement.tasks if self.measurement and self.output_snr_db else {}

    def to_json(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "recipe": self.explanation.recipe,
            "float_bytes": self.float_bytes,
            "quantized_bytes": self.quantized_bytes,
            "size_ratio": round(self.quantized_bytes / self.float_bytes, 4),
            "ops": self.explanation.counts(),
            "not_quantized": {reason: len(kinds) for reason, kinds in self.explanation.left_alone().items()},
            "verdict": self.verdict.outcome,
            "verdict_detail": self.verdict.reason,
            **self.verdict.figures(),
            **self._measured_json(),
            "check": self.check.status,
            "check_detail": self.check.detail,
            "language": self.language and self.language.to_json(),
            "reply": self.check.reply,
            "kernel": kernels.name(),
            "snr_db": self.snr_db,
            "output_snr_db": self.output_snr_db,
            "tasks": {title: task.to_json() for title, task in self.tasks.items()},
            "outside_xnnpack": sorted(set(self.check.outside_xnnpack)),
            "ports": [dataclasses.asdict(port) for port in self.ports],
            "deployment": self.deployment and dataclasses.asdict(self.deployment),
            "warnings": list(self.warnings),
        }

    def _measured_json(self) -> dict[str, Any]:
        found = self.measurement
        snrs = dict(found.snr_db) if found else {}
        outputs = found.outputs.items() if found else ()
        slices = [(title, piece) for title, output in outputs if output.variation for piece in output.variation.slices]
        worst = min(slices, key=lambda pair: pair[1].snr_db, default=None)
        score = found.score if found else None
        return {
            "samples": found.evidence.count if found else 0,
            "worst_snr_db": min(snrs.values(), default=None),
            "worst_slice": worst and {"output": worst[0], "slice": worst[1].name, "snr_db": worst[1].snr_db},
            "synthetic_snr_db": snrs if found and found.evidence.is_synthetic else {},
            "float_accuracy": score and score.before,
            "accuracy": score and score.after,
        }

    def __str__(self) -> str:
        sizes = f"{text.size(self.float_bytes)} -> {text.size(self.quantized_bytes)}"
        lines = [
            str(self.verdict),
            f"{self.model}, {self.explanation.recipe}: {sizes} ({self.quantized_bytes / self.float_bytes:.0%})",
            *self.explanation.summary(),
            *group_lines(self.explanation.weight_groups),
            f"{self.check.status}: {self.check.detail}",
            *self._chat_lines(),
        ]
        if self.check.outside_xnnpack:
            lines.append(f"XNNPACK does not accelerate {text.tally(self.check.outside_xnnpack)}")
        if snrs := self.output_snr_db:
            worst_first = listing(f"{snrs[name]:.1f} dB ({name})" for name in sorted(snrs, key=snrs.__getitem__))
            lines.append(f"output SNR on {self._measured_on}: {worst_first}")
        if self.deployment:
            lines += self.deployment.lines()
        lines += task_lines(self.tasks)
        for port, name in zip(self.ports, port_names(self.ports), strict=True):
            if port.conversion:
                lines.append(f'{port.side} "{name}" is {port.dtype}: {port.conversion}')
        return text.paragraph(lines)

    @property
    def _measured_on(self) -> str:
        return self.measurement.evidence.description if self.measurement else ""

    def _chat_lines(self) -> list[str]:
        reply = self.check.reply
        return [] if reply is None else [f'LiteRT-LM loads it, and to "{PROMPT}" it replies "{reply}"']

    def html(self) -> str:
        """Return the report as a fragment for a notebook."""
        verdict, explanation = self.verdict, self.explanation
        lines = [
            str(verdict),
            f"{self.check.status}: {self.check.detail}",
            *self._chat_lines(),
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
                Table(f"Outputs, on {self._measured_on}", ("output", "SNR"), snrs, [0]),
                Table("Not quantized", ("ops", "why"), left_alone, [0, 1]),
                group_table(explanation.weight_groups),
                ports_table(self.ports),
                *([self.deployment.table()] if self.deployment else []),
            ],
            bars=[Bars("Size", sizes), explanation.mode_bars()],
            warnings=self.warnings,
        ).fragment()
