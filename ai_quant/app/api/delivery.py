"""Move a finished model into place, and hand it to the caller with its warnings."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ai_quant.app.report.report import Report
from ai_quant.app.report.result import QuantizationResult
from ai_quant.base.files import PathLike, replacing
from ai_quant.base.input_files import recorded_inputs
from ai_quant.base.scratch import ScratchFolder, blaming_scratch
from ai_quant.errors import QuantizationWarning

Result = TypeVar("Result", bound=QuantizationResult)
Write = Callable[[Path], tuple[Any, Report]]  # it writes a model, and returns its recipe as JSON and its report
MakeResult = Callable[[Any, Path, Report, tuple[Path, ...]], Result]


def deliver(
    write: Write, output: PathLike | None, overwrite: bool, suffix: str, make_result: MakeResult[Result]
) -> Result:
    """Have the model written to `output`, or else to a temporary file that lasts as long as the result."""
    if output is not None:
        result = _to_file(write, Path(output).absolute(), overwrite, make_result)
    else:
        result = _to_scratch(write, suffix, make_result)
    for message in result.warnings:
        warnings.warn(message, QuantizationWarning, stacklevel=3)  # at the caller of the exported function
    return result


def _to_file(write: Write, path: Path, overwrite: bool, make_result: MakeResult[Result]) -> Result:
    with replacing(path, overwrite) as scratch:
        recipe, report = write(scratch)
    if not path.exists():  # it leads through a folder that is not there, as "missing/../model.tflite" does
        path = path.resolve()
    return make_result(recipe, path, report, recorded_inputs())


def _to_scratch(write: Write, suffix: str, make_result: MakeResult[Result]) -> Result:
    folder = ScratchFolder()
    path = folder.path / f"model{suffix}"
    try:
        with blaming_scratch():
            recipe, report = write(path)
    except BaseException:
        folder.remove()
        raise
    result = make_result(recipe, path, report, recorded_inputs())
    result.own(folder)
    return result
