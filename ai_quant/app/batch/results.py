"""What became of each job, as a table, JSON, CSV and HTML."""

import csv
import dataclasses
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ai_quant.base import text

FORMAT = "ai_quant.batch_results"
FORMAT_VERSION = 1
DONE = "done"
UNCHANGED = "unchanged"
FAILED = "failed"
_COLUMNS = ("model", "recipe", "status", "size", "of float", "SNR", "verdict")


@dataclass(frozen=True)
class JobResult:
    """What became of one job. A job that failed has an error, and no sizes."""

    model: str
    recipe: str
    output: Path
    status: str
    float_bytes: int | None = None
    quantized_bytes: int | None = None
    size_ratio: float | None = None
    snr_db: float | None = None
    check: str | None = None
    warnings: tuple[str, ...] = ()
    error: str | None = None
    verdict: str | None = None  # a job that an earlier release finished has none

    def to_json(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self), "output": str(self.output), "warnings": list(self.warnings)}


@dataclass(frozen=True, repr=False)
class BatchResult:
    """What became of all the jobs of a batch."""

    output: Path
    jobs: tuple[JobResult, ...]
    calibrations: int = 0  # how many this run made
    seconds: float = 0.0

    @property
    def failed(self) -> list[JobResult]:
        return [job for job in self.jobs if job.status == FAILED]

    def counts(self) -> dict[str, int]:
        return {status: sum(job.status == status for job in self.jobs) for status in (DONE, UNCHANGED, FAILED)}

    def to_json(self) -> dict[str, Any]:
        run = {"output": str(self.output), **self.counts(), "calibrations": self.calibrations, "seconds": self.seconds}
        return {"format": FORMAT, "version": FORMAT_VERSION, **run, "jobs": [job.to_json() for job in self.jobs]}

    def lasting(self) -> dict[str, Any]:
        """Return the results as they are saved beside the models, without what tells one run from another."""
        statuses = {DONE: DONE, UNCHANGED: DONE, FAILED: FAILED}
        jobs = [job.to_json() | {"output": job.output.name, "status": statuses[job.status]} for job in self.jobs]
        return {"format": FORMAT, "version": FORMAT_VERSION, "jobs": jobs}

    def to_csv(self) -> str:
        stream = io.StringIO()
        writer = csv.writer(stream)
        writer.writerow(field.name for field in dataclasses.fields(JobResult))
        writer.writerows(map(_csv_cell, job.values()) for job in self.lasting()["jobs"])
        return stream.getvalue()

    def __str__(self) -> str:
        rows = [(*_cells(job), len(job.warnings) or "") for job in self.jobs]
        table = text.table([(*_COLUMNS, "warnings"), *rows])
        failures = (f"{job.output.name}: {str(job.error).removeprefix(f'{job.output}: ')}" for job in self.failed)
        return text.paragraph([*table, "", *failures, self._summary()])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from ai_quant.app.report.page import Panel, Table

        rows = [(*_cells(job), job.error or "; ".join(job.warnings)) for job in self.jobs]
        table = Table("Jobs", (*_COLUMNS, "notes"), rows, wrapped=(0, len(_COLUMNS)))
        return Panel("Batch", [self._summary()], tables=[table]).fragment()

    def _summary(self) -> str:
        counts = ", ".join(f"{count} {status}" for status, count in self.counts().items() if count)
        return f"{counts} in {self.seconds:.1f} s; the details are in {self.output / 'results.json'} and .csv"


def _cells(job: JobResult) -> tuple[str, ...]:
    """Return a job's cells under `_COLUMNS`."""
    return (
        job.model,
        job.recipe,
        job.status,
        "" if job.quantized_bytes is None else text.size(job.quantized_bytes),
        "" if job.size_ratio is None else f"{job.size_ratio:.0%}",
        "" if job.snr_db is None else f"{job.snr_db:.1f} dB",
        job.verdict or job.check or "",
    )


def _csv_cell(value: Any) -> Any:
    """Return a value as a cell. A spreadsheet runs one that starts like a formula, unless a quote comes first."""
    if isinstance(value, list):
        value = " | ".join(value)
    if not isinstance(value, str):
        return value
    cell = text.printable(value)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
