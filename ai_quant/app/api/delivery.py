"""Write a file's models, check and judge the result, and only then move it into place."""

import math
import shutil
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from ai_quant.app.api.examining import Demands
from ai_quant.app.api.explaining import recipe_json
from ai_quant.app.api.model_file import ModelFile, Part
from ai_quant.app.api.programs import program_in, refuse_labels
from ai_quant.app.api.writing import write_checked
from ai_quant.app.report.report import Report
from ai_quant.app.report.result import QuantizationResult
from ai_quant.base.files import PathLike, open_for_writing, replacing
from ai_quant.base.input_files import recorded_inputs
from ai_quant.base.progress import track
from ai_quant.base.scratch import ScratchFolder, blaming_scratch, scratch_folder
from ai_quant.errors import InaccurateError, NothingToQuantizeError, QuantizationWarning, listing
from ai_quant.evaluation.blame import blaming_damage
from ai_quant.evaluation.verdict import RUINED
from ai_quant.litert.model.constants import COPY_BYTES
from ai_quant.litert.model.file_names import firmware_files
from ai_quant.litert.model.sections import Section
from ai_quant.litert.model.source import ModelSource
from ai_quant.pipeline.build import Build
from ai_quant.recipes.library import DEFAULT_SECTION
from ai_quant.search.resolve import first_accepted

Result = TypeVar("Result", bound=QuantizationResult)
MakeResult = Callable[[Any, Path, Report, tuple[Path, ...]], Result]


@dataclass(frozen=True)
class Written:
    """A model that has passed the check."""

    built: Build
    report: Report


WritePart = Callable[[Part, Path], Written]


def write_part(part: Part, path: Path, demands: Demands) -> Written:
    """Build one model under its recipe, and write it. Under `auto`, a safer form follows one that is not to be kept."""

    def write(built: Build) -> tuple[Written, str | None]:
        report = write_checked(part.job, built, path, demands)
        is_hopeless = report.verdict.why_no_gate and report.verdict.outcome != RUINED
        objection = replace(demands, allows_ruin=False).failure(report.verdict, report.measurement)
        return Written(built, report), None if is_hopeless else objection

    if program_in(part.job):
        refuse_labels(part.job.source.name, demands.labels)
    with blaming_damage(part.job.source):
        if demands.labels is None and not part.recipe.learns_from_samples and part.job.samples:
            part.job.samples.bound_if_endless()
        return first_accepted(part.job, part.recipe, write)


def deliver(
    file: ModelFile,
    output: PathLike | None,
    overwrite: bool,
    make_result: MakeResult[Result],
    write: WritePart,
    demands: Demands,
) -> Result:
    """Write the quantized file to `output`, or else to a temporary one that lasts as long as the result."""
    is_firmware = bool(firmware_files(output))

    def result_of(recipe: Any, report: Report, path: Path) -> Result:
        return make_result(recipe, path, report, recorded_inputs())

    if output is None or is_firmware:
        result = _temporary(file, lambda path: result_of(*_write_file(file, path, write), path))
        _refuse_if_failed(file, result, demands)
    else:
        path = Path(output).absolute()
        with replacing(path, overwrite) as scratch:
            recipe, report = _write_file(file, scratch, write)
            if demands.failure(report.verdict, report.measurement):
                moved = _temporary(file, lambda kept: result_of(recipe, report, Path(shutil.move(scratch, kept))))
                _refuse_if_failed(file, moved, demands)
        result = result_of(recipe, report, path if path.exists() else path.resolve())  # as for "missing/../a.tflite"
    if output and is_firmware:
        result.export_model(output, overwrite)
    for message in result.warnings:
        warnings.warn(message, QuantizationWarning, stacklevel=3)  # at the caller of the exported function
    return result


def _temporary(file: ModelFile, make: Callable[[Path], Result]) -> Result:
    """Return the result that `make` puts at a temporary path, which then lasts as long as that result."""
    folder = ScratchFolder()
    try:
        with blaming_scratch():
            result = make(folder.path / f"model{file.source.suffix}")
    except BaseException:
        folder.remove()
        raise
    result.own(folder)
    return result


def _refuse_if_failed(file: ModelFile, result: QuantizationResult, demands: Demands) -> None:
    assert result.report
    failure = demands.failure(result.report.verdict, result.report.measurement)
    if not failure:
        return
    fixes = (
        ["give more samples, or allow more"]
        if demands.gates
        else ["pass --allow-inaccurate (allow_inaccurate=True) to keep it"]
    )
    if not all(part.recipe.is_auto for part in file.parts):
        fixes.insert(0, "try the recipe auto" if not file.text else "try llm_wi4 or llm_wi8")
    raise InaccurateError(f"{file.source.name}: {failure}, so nothing was written; {', or '.join(fixes)}", result)


def _write_file(file: ModelFile, path: Path, write: WritePart) -> tuple[Any, Report]:
    """Return the recipe that gives the file again, and the report."""
    refusals: dict[Part, str] = {}
    if file.source.is_container:
        written = _write_sections(file, path, write, refusals)
    else:
        written = {part: write(part, path) for part in file.parts}
    reports = {part: own.report for part, own in written.items()}
    if file.text:
        from ai_quant.app.api.language import checked_on_text

        reports |= checked_on_text({part: own for part, own in reports.items() if part.reads_text}, file.text, path)
        file.text.journals.remove()
    recipe = recipe_json(file, {part: own.built.recipe for part, own in written.items()})
    if not file.source.is_container:
        return recipe, reports[file.parts[0]]
    from ai_quant.app.report.sections import MERGED, UNCHANGED, report_of, section_results

    by_section = {part.section: report for part, report in reports.items()}
    notes = {**file.notes, **dict.fromkeys(_merged_weights(file.source, written), MERGED)}
    notes |= {part.section: UNCHANGED for part in refusals if part.section}
    results = section_results(file.source, by_section, notes)
    return recipe, report_of(file.source, path.stat().st_size, results, [*file.warnings, *refusals.values()])


def _write_sections(file: ModelFile, path: Path, write: WritePart, refusals: dict[Part, str]) -> dict[Part, Written]:
    """Write a container. A model that has nothing to quantize is kept, and goes into `refusals`."""
    source = file.source
    parts = {part.section: part for part in file.parts}
    if not parts:
        types = listing((section.model_type or DEFAULT_SECTION for section in source.container.models), 8)
        fix = f"give one to {types}" if types else "it holds no TFLite model"
        raise NothingToQuantizeError(f"{source.name}: no model in it has a recipe; {fix}")
    source.check_sums()
    written: dict[Part, Written] = {}
    fingerprints = []

    def pieces_of(section: Section) -> Iterator[memoryview] | None:
        return None if section in _merged_weights(source, written) else new_or_kept(section)

    def new_or_kept(section: Section) -> Iterator[memoryview]:
        if part := parts.get(section):
            # The interpreter checks only a model that is a file of its own.
            with scratch_folder(path.parent) as folder:
                output = Path(folder, "section.tflite")
                try:
                    written[part] = write(part, output)
                except NothingToQuantizeError as cause:
                    refusals[part] = str(cause)
                else:
                    fingerprints.append(ModelSource.open(output).fingerprint)
                    yield from _pieces_of_file(output)
                    return
        yield from source.section(section).pieces()

    with open_for_writing(path) as stream:
        source.container.write(stream, pieces_of, lambda: " ".join(fingerprints))
    if not written:
        raise NothingToQuantizeError(next(iter(refusals.values())))
    return written


def _merged_weights(source: ModelSource, written: dict[Part, Written]) -> set[Section]:
    """Return the sections of external weights whose models now hold them."""
    whole = [part.section for part, own in written.items() if not own.built.graph.external_buffers[1]]
    return source.container.spare_weights(whole)


def _pieces_of_file(path: Path) -> Iterator[memoryview]:
    count = math.ceil(path.stat().st_size / COPY_BYTES)
    with path.open("rb") as file:
        pieces = iter(lambda: file.read(COPY_BYTES), b"")
        yield from track((memoryview(piece) for piece in pieces), "copying", "piece", count)
