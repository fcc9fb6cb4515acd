"""The option `--report` of the commands that write a model."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import ai_quant
from ai_quant.base import text
from ai_quant.base.files import PathLike, check_destination
from ai_quant.cli.answer import Answer
from ai_quant.cli.data import data_of
from ai_quant.errors import InterpreterError, ModelError, OutputError

if TYPE_CHECKING:
    from ai_quant.report.result import QuantizationResult


def add_report(parser: ArgumentParser) -> None:
    parser.add_argument("--report", metavar="FILE.html", help="write a page of the errors, their causes and fixes")


def check_report(arguments: Namespace, output: PathLike) -> None:
    """Refuse a bad place for the page before the work starts."""
    if arguments.report:
        inputs = (getattr(arguments, key, None) for key in ("model", "recipe", "data", "stats"))
        if check_destination(arguments.report, arguments.force, inputs).resolve() == Path(output).resolve():
            raise OutputError(f"{output}: named for both the model and the report; give each its own file")


def with_report(answer: Answer, arguments: Namespace, result: "QuantizationResult") -> Answer:
    """Write the page, if it is asked for. The model stands even if it cannot be compared."""
    if not getattr(arguments, "report", None):
        return answer
    state = dict(getattr(arguments, "state", None) or ())
    try:
        found = ai_quant.compare(arguments.model, result, data_of(arguments, arguments.data), layers=True, state=state)
    except (InterpreterError, ModelError) as cause:
        return replace(answer, failure=f"the model is written, but not the report: {cause}")
    caveat = ["these are the samples that the model was made with; run `ai-quant compare` on others too"]
    warnings = dict.fromkeys((*result.warnings, *found.warnings, *(caveat if arguments.data else ())))
    replace(found, warnings=tuple(warnings)).save_report(arguments.report, arguments.force)
    values = answer.values | {"report": arguments.report}
    return replace(answer, text=f"{answer.text}\nwrote {text.printable(arguments.report)}", values=values)
