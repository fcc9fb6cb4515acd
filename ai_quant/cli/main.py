"""Run a command, print its answer, and turn errors into exit statuses."""

import atexit
import gc
import json
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from ai_quant.base.input_files import InputFiles
from ai_quant.base.text import printable
from ai_quant.cli.answer import Answer
from ai_quant.cli.arguments import UsageError, parse
from ai_quant.errors import AiQuantError, CheckError, QuantizationWarning
from ai_quant.runtime.kernels import custom_kernels

DONE = 0
FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 130  # as a shell reports Ctrl-C
_OBJECTS_PER_COLLECTION = 100_000


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit status. Without `argv`, it is that of this process."""
    words = list(sys.argv[1:] if argv is None else argv)
    as_json = "--json" in words
    if argv is None:
        _own_the_process()
    try:
        answer = _run(words)
        _print(answer, as_json)
    except CheckError as error:
        return _fail(str(error), FAILED, as_json)
    except (AiQuantError, UsageError) as error:
        return _fail(str(error), BAD_INPUT, as_json)
    except KeyboardInterrupt:
        return _fail("interrupted", INTERRUPTED, as_json)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return DONE
    except (MemoryError, OSError) as error:
        return _fail(f"{error or 'out of memory'}; free memory or disk space, and try again", FAILED, as_json)
    if answer.failure:
        print(f"error: {printable(answer.failure)}", file=sys.stderr)
        return FAILED
    return DONE


def _run(words: Sequence[str]) -> Answer:
    arguments = parse(words)
    inputs = InputFiles(arguments.delegate, [library for library, _ in arguments.registerer])
    with inputs.recording(), warnings.catch_warnings(), custom_kernels(arguments.delegate, arguments.registerer):
        warnings.simplefilter("ignore", QuantizationWarning)  # the answer holds them
        return arguments.run(arguments)


def _print(answer: Answer, as_json: bool) -> None:
    messages = list(answer.values.get("warnings", ()))
    if as_json:
        print(json.dumps({**answer.values, "warnings": messages}, indent=2), flush=True)
    else:
        print(answer.text, flush=True)
    for message in messages:
        print(f"warning: {printable(message)}", file=sys.stderr)


def _own_the_process() -> None:
    """Set up signals, output and garbage collection, which only the program itself may change."""
    # A kill or a closed terminal then unwinds as Ctrl-C does, and leaves no partial file.
    for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Modules and graphs are many objects that stay alive. Searching them for garbage took a third of the time.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    atexit.register(gc.freeze)


def _fail(message: str, status: int, as_json: bool) -> int:
    print(f"error: {printable(message)}", file=sys.stderr)
    if as_json:
        print(json.dumps({"error": message, "warnings": []}))
    return status
