"""Tell whether data and settings ask for a program that calls the model, and open it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ai_quant.data.driven import Driven
from ai_quant.errors import DataError
from ai_quant.evaluation.evaluator import Original
from ai_quant.litert.model.calls import Sample
from ai_quant.pipeline.job import Job
from ai_quant.recipes.rules import Recipe
from ai_quant.recipes.settings import Settings

if TYPE_CHECKING:
    from ai_quant.language.programs.program import Program


def program_of(original: Original, data: Any, settings: Settings) -> "Program | None":
    """Return the user's function, or the greedy loop if the settings are of one, or else None."""
    if isinstance(data, Driven):
        from ai_quant.language.programs.function import Function

        return Function(original, data, settings)
    if data is None or not settings.decodes:
        return None
    from ai_quant.language.programs.greedy import Greedy

    return Greedy(original, data, settings)


def with_program(job: Job, recipe: Recipe) -> Job:
    """Return the job, driven by its program if it has one."""
    if not (isinstance(job.data, Driven) or job.settings.decodes):
        return job
    if job.data is None and job.given_statistics is None:
        raise DataError(f"{job.source.name}: --prompt and --stop say how to decode samples; name those with -d")
    program = program_of(Original(job.source, job.original, job.state), job.data, job.settings)
    if program is None:
        return job
    program.feeds_hessians = recipe.reads_hessians
    return job.driven_by(program)


def program_in(job: Job) -> "Program | None":
    """Return the job's driver if it is a program, and not the text of a language model."""
    if job.driver is None:
        return None
    from ai_quant.language.programs.program import Program

    return job.driver if isinstance(job.driver, Program) else None


def refuse_labels(name: str, *given: Any) -> None:
    """Raise if there are labels or a metric for a model that a program calls."""
    if any(own is not None for own in given):
        raise DataError(f"{name}: what a program returns is judged against float; leave out the labels and any metric")


def undecoded_warnings(job: Job, samples: Sequence[Sample]) -> Iterator[str]:
    """Yield a warning if the samples reach an encoder, and not its decoder."""
    graph, keys = job.original, {key for key, _ in samples}
    if job.driver or not 0 < len(keys) < len(graph.entry_points):
        return
    from ai_quant.litert.ops.encoder_decoder import entries_of, find_encoder_decoder

    with suppress(DataError):
        roles = find_encoder_decoder(entries_of(graph, job.state), {})
        if roles.decoder.signature.key not in keys:
            yield "no sample reaches its decoder, so that is neither fitted nor judged; pass --prompt and --stop"
