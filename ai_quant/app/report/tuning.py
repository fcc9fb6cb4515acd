"""What `tune` gives back."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from ai_quant.app.report import summary
from ai_quant.app.report.report import Report
from ai_quant.app.report.result import QuantizationResult
from ai_quant.base import text
from ai_quant.base.files import PathLike, check_destination, replacing, write_json
from ai_quant.evaluation.budget import Budget
from ai_quant.evaluation.footprint import Footprint
from ai_quant.evaluation.quality import Quality

if TYPE_CHECKING:
    from ai_quant.app.report.page import Panel

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class Candidate:
    """A model that the search built and ran."""

    bytes: int
    grade: Quality  # on the samples of the search
    recovery: tuple[str, ...]
    is_chosen: bool
    footprint: Footprint = field(default_factory=Footprint)


@dataclass(frozen=True)
class LayerChoice:
    """The precision that one layer got, and how sensitive it is."""

    op: str
    name: str
    precision: str
    snr_db: dict[str, float]  # by precision: of the worst output, if this layer's weights alone had it


@dataclass(frozen=True)
class Tuning:
    """The record of one search."""

    budget: Budget
    held_out: Quality
    checks: int  # how many candidates the held-out samples saw
    candidates: tuple[Candidate, ...]
    layers: tuple[LayerChoice, ...]

    @property
    def chosen(self) -> Candidate:
        return next(candidate for candidate in self.candidates if candidate.is_chosen)

    def summary(self) -> list[str]:
        searched = self.chosen.grade
        held_out = text.counted(self.held_out.samples, "held-out sample")
        if self.checks > 1:
            held_out += f", which rejected {text.counted(self.checks - 1, 'smaller candidate')}"
        lines = [
            f"met: {self.budget}",
            f"on the {text.counted(searched.samples, 'sample')} of the search: {searched}",
            f"on {held_out}: {self.held_out}",
        ]
        if self.layers:
            lines.append(f"layers: {text.tally((layer.precision for layer in self.layers), 9)}")
        return lines

    def candidate_table(self) -> tuple[tuple[str, ...], Sequence[tuple[str, ...]]]:
        """Return the header and the rows of the table of candidates."""
        rows = []
        for candidate in self.candidates:
            recovery = ", ".join(candidate.recovery) or "none"
            mark = "chosen" if candidate.is_chosen else ""
            rows.append((f"{candidate.bytes:,}", str(candidate.footprint), str(candidate.grade), recovery, mark))
        footprint = "time and RAM" if self.chosen.footprint.is_timed else "estimated time and RAM"
        return ("bytes", footprint, "on the samples of the search", "recovery", ""), rows

    def to_json(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "budget": {key: value for key, value in asdict(self.budget).items() if value is not None},
            "search": self.chosen.grade.to_json(),
            "held_out": self.held_out.to_json(),
            "held_out_checks": self.checks,
            "candidates": [
                {
                    "bytes": c.bytes,
                    **c.footprint.to_json(),
                    **c.grade.to_json(),
                    "recovery": list(c.recovery),
                    "chosen": c.is_chosen,
                }
                for c in self.candidates
            ],
            "layers": [asdict(layer) for layer in self.layers],
        }


class TuningResult(QuantizationResult):
    """The chosen model, with the search that led to it as `tuning`."""

    report: Report

    def __init__(self, tuning: Tuning, recipe: Any, path: Path, report: Report, inputs: tuple[Path, ...]) -> None:
        super().__init__(recipe, path, report, inputs)
        self.tuning = tuning

    def save_recipe(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the recipe. With the same model and data, `quantize` makes the same bytes of it."""
        write_json(check_destination(path, overwrite, (*self.inputs, self.path)), self.recipe, overwrite)

    def save_report(self, path: PathLike, overwrite: bool = False) -> None:
        """Write one HTML page with plots of size, RAM and time against quality, and each layer's sensitivity."""
        target = check_destination(path, overwrite, (*self.inputs, self.path))
        page = self._panel().page()
        with replacing(target, overwrite) as scratch:
            scratch.write_text(page, encoding="utf-8")

    def to_json(self) -> dict[str, Any]:
        return {**self.report.to_json(), "tuning": self.tuning.to_json()}

    def _panel(self) -> "Panel":
        from ai_quant.app.report.page import Panel, Table

        tuning = self.tuning
        report = self.report
        columns = list(dict.fromkeys(name for layer in tuning.layers for name in layer.snr_db))
        layers = [
            (
                row.op,
                text.shortened(row.name, 60),
                row.precision,
                *(f"{row.snr_db[name]:.1f}" if name in row.snr_db else "" for name in columns),
            )
            for row in sorted(tuning.layers, key=lambda row: min(row.snr_db.values(), default=100))
        ]
        lines = [f"{text.size(report.float_bytes)} -> {text.size(report.quantized_bytes)}", *tuning.summary()]
        return Panel(
            f"{PurePath(report.model).name}, tuned",
            [f"{line[:1].upper()}{line[1:]}." for line in lines],
            self._plots(),
            [
                Table("Candidates", *tuning.candidate_table(), [1, 2, 3]),
                Table(
                    "Output SNR in dB with one layer's weights quantized",
                    ("op", "name", "chosen", *columns),
                    layers,
                    [1],
                ),
            ],
            warnings=report.warnings,
        )

    def _plots(self) -> list[str]:
        from ai_quant.app.report.plots import FILE_SIZE, Axis, frontier_svg

        budget = self.tuning.budget
        candidates = self.tuning.candidates
        if budget.min_snr_db is not None:
            label = "worst output SNR (dB)"
            qualities = [candidate.grade.worst_snr_db for candidate in candidates]
            floor = budget.min_snr_db
        elif budget.max_drop is not None:
            label = "change in the score"
            qualities = [-(candidate.grade.drop or 0.0) for candidate in candidates]
            floor = -budget.max_drop
        else:
            label = "mean output SNR (dB)"
            qualities = [candidate.grade.snr_db for candidate in candidates]
            floor = None
        chosen = self.tuning.chosen
        footprint = chosen.footprint
        most_ratio = budget.max_seconds / (footprint.original_seconds or 1) if budget.max_seconds else None
        costs: list[tuple[Axis, list[Any], float | None]] = [
            (FILE_SIZE, [own.bytes for own in candidates], budget.max_bytes),
            (
                Axis(footprint.ram_title, "RAM limit"),
                [own.footprint.ram_bytes for own in candidates],
                budget.max_ram_bytes,
            ),
            (
                Axis("time over the original's", "time limit", is_bytes=False),
                [own.footprint.time_ratio for own in candidates],
                budget.max_time_ratio or most_ratio,
            ),
        ]
        plots = []
        for axis, values, limit in costs:
            if None not in values:
                points = list(zip(values, qualities, strict=True))
                plots.append(frontier_svg(points, points[candidates.index(chosen)], label, limit, floor, axis))
        return plots

    def _repr_html_(self) -> str:
        return self._panel().fragment()

    def __repr__(self) -> str:
        return summary.brief(self.report, [f"met: {self.tuning.budget}"])

    def details(self) -> str:
        header, rows = self.tuning.candidate_table()
        return "\n".join([summary.details(self.report, self.tuning.summary()), "", *text.table([header, *rows])])
