"""What `quantize` has found out about its result, as figures and JSON."""

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ai_quant.app.report.cache_sizes import CacheSizes
from ai_quant.app.report.deployment import Deployment
from ai_quant.app.report.explanation import Explanation
from ai_quant.app.report.inspection import PortInfo
from ai_quant.evaluation.check import RunCheck
from ai_quant.evaluation.measurement import Measurement
from ai_quant.evaluation.tasks.task import TaskFigures
from ai_quant.evaluation.verdict import Verdict
from ai_quant.numerics import kernels

if TYPE_CHECKING:
    from ai_quant.language.metric import LanguageScore


@dataclass(frozen=True)
class Facts:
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
    kv_cache: CacheSizes | None = None  # if it was made int8

    def __post_init__(self) -> None:
        object.__setattr__(self, "verdict", dataclasses.replace(self.verdict, status=self.check.status))

    @property
    def output_snr_db(self) -> dict[str, float]:
        """The SNR of each output, on the user's own samples."""
        return dict(self._on_real_samples.snr_db) if self._on_real_samples else {}

    @property
    def _on_real_samples(self) -> Measurement | None:
        measurement = self.measurement
        return measurement if measurement and not measurement.evidence.is_synthetic and not self.language else None

    @property
    def snr_db(self) -> float | None:
        """The mean SNR of the outputs, or None without data."""
        snrs = self.output_snr_db.values()
        return round(sum(snrs) / len(snrs), 2) if snrs else None

    @property
    def tasks(self) -> dict[str, TaskFigures]:
        return self._on_real_samples.tasks if self._on_real_samples else {}

    @property
    def measured_on(self) -> str:
        return self.measurement.evidence.description if self.measurement else ""

    @property
    def arena_bytes(self) -> int | None:
        """The tensor arena that TFLite Micro needs, if a target runs that."""
        return self.deployment.arena_bytes if self.deployment else None

    def to_json(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "recipe": self.explanation.recipe,
            "float_bytes": self.float_bytes,
            "quantized_bytes": self.quantized_bytes,
            "size_ratio": round(self.quantized_bytes / self.float_bytes, 4),
            "arena_bytes": self.arena_bytes,
            "ops": self.explanation.counts(),
            "not_quantized": {reason: len(kinds) for reason, kinds in self.explanation.left_alone().items()},
            "verdict": self.verdict.outcome,
            "verdict_detail": self.verdict.reason,
            **self.verdict.figures(),
            **self._measured_json(),
            "check": self.check.status,
            "check_detail": self.check.detail,
            "language": self.language and self.language.to_json(),
            "kv_cache": self.kv_cache and self.kv_cache.to_json(),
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
