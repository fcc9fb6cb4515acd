"""What `compare` found, as figures, JSON and recipe rules."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from ai_quant.app.report.inspection import Inspection
from ai_quant.errors import RecipeError
from ai_quant.evaluation.accuracy import Score
from ai_quant.evaluation.fixes import rules_of
from ai_quant.evaluation.layers import Layer, worst_first
from ai_quant.evaluation.measurement import Measurement
from ai_quant.evaluation.outputs import OutputComparison
from ai_quant.evaluation.tasks.task import TaskFigures
from ai_quant.evaluation.verdict import Verdict
from ai_quant.recipes.library import RecipeLike, load_recipe

FORMAT_VERSION = 1
_PLAIN_KEYS = (
    *("snr_db", "worst_snr_db", "float_bytes", "quantized_bytes", "size_ratio"),
    *("float_latency_ms", "quantized_latency_ms", "latency_ratio", "samples", "layer_samples"),
)


@dataclass(frozen=True, repr=False)
class Findings:
    """The measurements of a float and a quantized model, and what follows from them."""

    verdict: Verdict
    measurement: Measurement
    models: tuple[Inspection, Inspection]  # the float one, and the quantized one
    float_latency_ms: float  # the best time of one call, on one thread
    quantized_latency_ms: float
    outputs: dict[str, OutputComparison]
    layers: tuple[Layer, ...] = ()  # in running order
    layer_samples: int = 0
    warnings: tuple[str, ...] = ()
    recipe: Any = None  # that made the quantized model, as JSON values, if it is known
    failure: str | None = field(default=None, kw_only=True)  # why it fails a gate
    sample_names: Sequence[str] = field(default=(), kw_only=True)  # of the files of a folder
    class_names: Mapping[int, str] = field(default_factory=dict, kw_only=True)

    @property
    def samples(self) -> int:
        return self.measurement.evidence.count

    @property
    def score(self) -> Score | None:
        return self.measurement.score

    @property
    def tasks(self) -> dict[str, TaskFigures]:
        """The figures of the outputs whose kind is known."""
        return self.measurement.tasks

    @property
    def by_class(self) -> list[dict[str, Any]]:
        """Both models' accuracy on each class of the labels. Those that lose most come first."""
        counts = self.score.by_class if self.score else {}
        return [
            {
                "class": self.class_names.get(number, str(number)),
                "labels": count,
                "float_accuracy": round(before / count, 4),
                "accuracy": round(after / count, 4),
            }
            for number, (count, before, after) in sorted(counts.items(), key=lambda item: item[1][2] - item[1][1])
        ]

    @property
    def changed_samples(self) -> list[dict[str, Any]]:
        """The samples whose answer is not the float model's. They are counted from 0."""
        names = self.sample_names if len(self.sample_names) == self.samples else ()
        changes = sorted((n, title, how) for title, task in self.tasks.items() for n, how in task.changes.items())
        return [
            {"sample": n, "file": names[n] if names else None, "output": title, "change": how}
            for n, title, how in changes
        ]

    @property
    def float_bytes(self) -> int:
        return self.models[0].bytes

    @property
    def quantized_bytes(self) -> int:
        return self.models[1].bytes

    @property
    def size_ratio(self) -> float:
        return round(self.quantized_bytes / self.float_bytes, 4)

    @property
    def latency_ratio(self) -> float:
        return round(self.quantized_latency_ms / self.float_latency_ms, 3)

    @property
    def snr_db(self) -> float:
        """The mean SNR of the outputs."""
        return round(statistics.fmean(output.snr_db for output in self.outputs.values()), 2)

    @property
    def worst_snr_db(self) -> float:
        return min(output.snr_db for output in self.outputs.values())

    @property
    def worst_layers(self) -> list[Layer]:
        """The layers that add error, the most harmful first."""
        return worst_first(self.layers)

    @property
    def rules(self) -> list[dict[str, Any]]:
        """The rules that fix every bad layer, to add at the end of the recipe."""
        return rules_of(layer.fix for layer in self.layers if layer.is_bad and layer.fix)

    @property
    def may_recover(self) -> bool:
        """Whether a bad layer is int8, and nothing shows that accuracy recovery has been tried."""
        if isinstance(self.recipe, dict) and self.recipe.get("recovery"):
            return False
        # The file's name is the only sign of a search in which no step won.
        if PurePath(self.models[1].model).stem.endswith("_best") or any(
            own.is_rescaled or own.is_fitted for own in self.layers
        ):
            return False
        bad = (layer for layer in self.layers if layer.is_bad and not layer.loses_channels)
        return any(layer.form.startswith("int8") for layer in bad)

    def fixed_recipe(self, recipe: RecipeLike | None = None) -> Any:
        """Return the recipe that made the quantized model, with `rules` added, as JSON values."""
        if recipe is None and self.recipe is None:
            raise RecipeError("a model file does not tell its recipe; pass the one that made it")
        content = load_recipe(self.recipe if recipe is None else recipe).to_json()
        if isinstance(content, list):
            return [*content, *self.rules]
        if not isinstance(content["rules"], list):
            raise RecipeError(f"{content['rules']} writes its rules anew for each model; pass the result's `recipe`")
        return {**content, "rules": [*content["rules"], *self.rules]}

    def to_json(self) -> dict[str, Any]:
        values = {
            "version": FORMAT_VERSION,
            "verdict": {key: getattr(self.verdict, key) for key in ("outcome", "grade", "headline", "reason")},
            **self.verdict.figures(),
            **{key: getattr(self, key) for key in _PLAIN_KEYS},
        }
        if score := self.score:
            kind = "metric" if score.output is None else "accuracy"
            values |= {f"float_{kind}": score.before, kind: score.after}
        return values | {
            "outputs": {name: dataclasses.asdict(output) for name, output in self.outputs.items()},
            "tasks": {title: task.to_json() for title, task in self.tasks.items()},
            "by_class": self.by_class,
            "changed_samples": self.changed_samples,
            "layers": [layer.to_json() for layer in self.layers],
            "rules": self.rules,
            "warnings": list(self.warnings),
        }
