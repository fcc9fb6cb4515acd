"""Move a finished model into place, and hand it to the caller with its warnings."""

import shutil
import tempfile
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ai_quant.base.files import PathLike, replacing
from ai_quant.base.input_files import recorded_inputs
from ai_quant.errors import QuantizationWarning
from ai_quant.report.report import Report
from ai_quant.report.result import QuantizationResult

Result = TypeVar("Result", bound=QuantizationResult)
Write = Callable[[Path], tuple[Any, Report]]  # it writes a model, and returns its recipe as JSON and its report
MakeResult = Callable[[Any, Path, Report, tuple[Path, ...]], Result]


def deliver(write: Write, output: PathLike | None, suffix: str, make_result: MakeResult[Result]) -> Result:
    """Have the model written to `output`, or else to a temporary file that lasts as long as the result."""
    if output is not None:
        result = _write(write, Path(output).absolute(), make_result)
    else:
        folder = tempfile.mkdtemp(prefix="ai_quant_")
        try:
            result = _write(write, Path(folder, f"model{suffix}"), make_result)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        weakref.finalize(result, shutil.rmtree, folder, ignore_errors=True)
    for message in result.warnings:
        warnings.warn(message, QuantizationWarning, stacklevel=3)  # at the caller of the exported function
    return result


def _write(write: Write, path: Path, make_result: MakeResult[Result]) -> Result:
    with replacing(path) as scratch:
        recipe, report = write(scratch)
    if not path.exists():  # it leads through a folder that is not there, as "missing/../model.tflite" does
        path = path.resolve()
    return make_result(recipe, path, report, recorded_inputs())
