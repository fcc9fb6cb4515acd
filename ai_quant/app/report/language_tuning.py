"""What `tune` gives back for a language model."""

from dataclasses import asdict, dataclass
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from ai_quant.app.report import summary
from ai_quant.app.report.report import Report
from ai_quant.app.report.tuning import FORMAT_VERSION, TuningResult
from ai_quant.base import text
from ai_quant.evaluation.budget import Budget

if TYPE_CHECKING:
    from ai_quant.app.report.page import Panel


@dataclass(frozen=True)
class MatrixChoice:
    """The precision that one matrix got, in all the signatures that share it."""

    op: str
    name: str
    precision: str
    bytes: int
    kl_divergence: dict[str, float]  # by precision: the estimate of what this matrix adds


@dataclass(frozen=True)
class LanguageTuning:
    """The record of one search. It builds no candidate, so its figures are estimates."""

    budget: Budget
    layers: tuple[MatrixChoice, ...]

    def summary(self) -> list[str]:
        return [f"met: {self.budget}", f"matrices: {text.tally((layer.precision for layer in self.layers), 9)}"]

    def to_json(self) -> dict[str, Any]:
        budget = {"max_bytes": self.budget.max_bytes}
        return {"version": FORMAT_VERSION, "budget": budget, "layers": [asdict(layer) for layer in self.layers]}


class LanguageTuningResult(TuningResult):
    """The chosen language model, with the estimates that led to it as `tuning`."""

    tuning: LanguageTuning  # type: ignore[assignment]

    def __init__(self, tuning: Any, recipe: Any, path: Path, report: Report, inputs: tuple[Path, ...]) -> None:
        super().__init__(tuning, recipe, path, report, inputs)

    def _panel(self) -> "Panel":
        from ai_quant.app.report.page import Panel, Table, sentence

        report = self.report
        layers = sorted(self.tuning.layers, key=lambda layer: -max(layer.kl_divergence.values()))
        columns = list(dict.fromkeys(name for layer in layers for name in layer.kl_divergence))
        rows = [
            (text.shortened(row.name, 60), row.precision, *(f"{row.kl_divergence.get(c, '')}" for c in columns))
            for row in layers
        ]
        sizes = f"{text.size(report.float_bytes)} -> {text.size(report.quantized_bytes)}"
        return Panel(
            f"{PurePath(report.model).name}, tuned",
            [sentence(line) for line in (sizes, str(report.verdict), *self.tuning.summary())],
            tables=[
                Table("The estimated KL divergence that each matrix adds", ("name", "chosen", *columns), rows, [0])
            ],
            warnings=report.warnings,
        )

    def __repr__(self) -> str:
        return summary.brief(self.report, self.tuning.summary()[:2])

    def details(self) -> str:
        return "\n".join([self.report.details(), text.paragraph(self.tuning.summary())])
