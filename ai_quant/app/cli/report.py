"""The option `--report` of the commands that write a model."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from typing import TYPE_CHECKING

import ai_quant
from ai_quant.app.cli.answer import Answer
from ai_quant.app.cli.data import data_of
from ai_quant.base import text
from ai_quant.errors import DataError, InterpreterError, ModelError

if TYPE_CHECKING:
    from ai_quant.app.report.result import QuantizationResult


def add_report(parser: ArgumentParser) -> None:
    parser.add_argument("--report", metavar="FILE.html", help="write a page of the errors, their causes and fixes")


def with_report(answer: Answer, arguments: Namespace, result: "QuantizationResult") -> Answer:
    """Write the page, if it is asked for. The model stands even if it cannot be compared."""
    if not getattr(arguments, "report", None):
        return answer
    state = dict(arguments.state or ())
    try:
        data = data_of(arguments, arguments.data)
        trusts = bool(arguments.trust_data)
        options = {"labels": arguments.labels, "task": dict(arguments.task or ()), "target": arguments.target}
        found = ai_quant.compare(arguments.model, result, data, layers=True, state=state, trust_data=trusts, **options)
    except (DataError, InterpreterError, ModelError) as cause:
        return replace(answer, failure=answer.failure or f"the model is written, but not the report: {cause}")
    warnings = [*result.warnings, *found.warnings]
    if arguments.data:
        warnings.append("these are the samples that the model was made with; run `ai-quant compare` on others too")
    if result.report and result.report.measurement:  # of the samples that it has not seen
        found = replace(found, verdict=result.report.verdict)
    replace(found, warnings=tuple(dict.fromkeys(warnings))).save_report(arguments.report, arguments.force)
    values = answer.values | {"report": arguments.report}
    joint = ", " if values.get("output") else "\nwrote "
    return replace(answer, text=f"{answer.text}{joint}{text.printable(arguments.report)}", values=values)
