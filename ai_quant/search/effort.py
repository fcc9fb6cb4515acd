"""How much work each level of the setting `effort` allows the searches.

No limit is read from a clock, so a level allows the same work on every machine. Each figure trades the time of a
search against the quality of its result. The other levels are a few times less and more than "normal".
"""

from dataclasses import dataclass, replace

from ai_quant.data.split import Split
from ai_quant.pipeline.collector import Collector
from ai_quant.pipeline.job import Job
from ai_quant.recipes.config import Mode
from ai_quant.recipes.rules import ALL_OPS, Recipe
from ai_quant.recipes.settings import EQUALIZATION_STEPS, RECOVERY_STEPS, SMOOTH, Settings


@dataclass(frozen=True)
class Effort:
    """The limits of one level."""

    steps: tuple[str, ...]  # of recovery, unless the user lists them
    probed_samples: int  # the most on which each op group is probed
    auto_probing: float  # the work of `auto`'s probes, in the cost model's seconds
    auto_attempts: int  # quick candidates that correct `auto`'s estimates
    synthetic_samples: int  # the most on which `auto` without data measures
    synthetic_seconds: float  # the work of one pass over those, in the cost model's seconds
    tune_probing: int  # the work of `tune`'s probes, in float passes over the samples
    tune_attempts: int  # quick candidates on the way to a budget of quality; a size limit takes half as many
    tune_reconstructions: int  # candidates with the slow steps, unless the user lists the steps
    best_reconstructions: int  # sets with slow steps that `"recovery": "best"` tries


_LEVELS = {
    "quick": Effort(EQUALIZATION_STEPS, 6, 0.5, 1, 8, 0.25, 5, 2, 0, 0),
    "normal": Effort(RECOVERY_STEPS, 24, 1.5, 3, 32, 1.0, 15, 4, 1, 1),
    "thorough": Effort(RECOVERY_STEPS, 64, 6.0, 5, 128, 16.0, 60, 8, 4, 4),
}


def effort_of(settings: Settings) -> Effort:
    return _LEVELS[settings.effort]


def steps_of(settings: Settings) -> tuple[str, ...]:
    """Return the recovery steps that a search may use: those that the user lists, or else those of the effort."""
    return settings.recovery if isinstance(settings.recovery, tuple) else effort_of(settings).steps


def timely_steps(job: Job, split: Split, steps: tuple[str, ...]) -> tuple[str, ...]:
    """Return the steps, or none if the job's deadline passes before their statistics are complete."""
    is_late = without_reconstruction(steps) and not Collector.of(job, split).observe_channels(job.deadline)
    return () if is_late else steps


def without_reconstruction(steps: tuple[str, ...]) -> tuple[str, ...]:
    """Return the quick steps. Reconstruction takes dozens of passes over the samples, and the others none."""
    return tuple(step for step in steps if step in EQUALIZATION_STEPS)


def with_steps(recipe: Recipe, steps: tuple[str, ...]) -> Recipe:
    """Return the recipe with these steps of recovery, less `smooth` if no rule gives it a layer to work on."""
    is_smoothable = any(
        rule.mode is Mode.DYNAMIC and rule.operation in (ALL_OPS, "FULLY_CONNECTED") for rule in recipe.rules
    )
    kept = tuple(step for step in steps if is_smoothable or step != SMOOTH)
    return replace(recipe, settings=replace(recipe.settings, recovery=kept or None))
