"""Run a command, and turn its answer or its error into text and an exit status."""

import json
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from ai_quant.app.cli import console
from ai_quant.app.cli.answer import Answer
from ai_quant.app.cli.arguments import UsageError, parse
from ai_quant.base.input_files import InputFiles
from ai_quant.base.text import paragraph, printable
from ai_quant.errors import AiQuantError, CheckError, QuantizationWarning, ResourceError
from ai_quant.litert.runtime.kernels import custom_kernels

DONE = 0
FAILED = 1
BAD_INPUT = 2


@dataclass(frozen=True)
class Outcome:
    """All that a command has to say."""

    status: int
    output: str = ""
    warnings: Sequence[str] = ()
    error: str | None = None

    def deliver(self) -> int:
        """Print it, and return the exit status."""
        status = self.status
        try:
            console.write(sys.stdout, paragraph(self.output.split("\n")))
        except OSError as cause:
            console.complain(f"error: the standard output cannot be written ({cause.strerror}); send it elsewhere")
            status = status or FAILED
        for message in self.warnings:
            console.complain(f"warning: {printable(message)}")
        if self.error:
            console.complain(f"error: {printable(self.error)}")
        return status


def run(words: Sequence[str], as_json: bool) -> Outcome:
    """Run a command line."""
    try:
        answer = _answer(words)
    except (CheckError, ResourceError) as error:
        return _failure(str(error), FAILED, as_json)
    except (AiQuantError, UsageError) as error:
        return _failure(str(error), BAD_INPUT, as_json)
    except KeyboardInterrupt:
        return _failure("interrupted", console.INTERRUPTED, as_json)
    except (MemoryError, OSError) as error:
        return _failure(f"{str(error) or 'out of memory'}; free memory or disk space, and try again", FAILED, as_json)
    except SystemExit:  # after --help or --version, whose text is not flushed yet
        Outcome(DONE).deliver()
        raise
    messages = list(answer.values.get("warnings", ()))
    output = json.dumps({**answer.values, "warnings": messages}, indent=2) if as_json else answer.text
    return Outcome(FAILED if answer.failure else DONE, output + "\n", messages, answer.failure)


def _answer(words: Sequence[str]) -> Answer:
    arguments = parse(words)
    inputs = InputFiles(arguments.delegate, [library for library, _ in arguments.registerer])
    with inputs.recording(), warnings.catch_warnings(), custom_kernels(arguments.delegate, arguments.registerer):
        warnings.simplefilter("ignore", QuantizationWarning)  # the answer holds them
        return arguments.run(arguments)


def _failure(message: str, status: int, as_json: bool) -> Outcome:
    output = json.dumps({"error": message, "warnings": []}) + "\n" if as_json else ""
    return Outcome(status, output, error=message)
