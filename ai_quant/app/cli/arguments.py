"""The grammar of the command line.

Each command is a module with `SUMMARY`, `add_arguments` and `run`. Only the one that is named is imported.
"""

import argparse
import importlib
import textwrap
from collections.abc import Callable, Sequence
from logging import LogRecord
from typing import Any, NoReturn

from absl import logging
from absl.flags import argparse_flags

import ai_quant
from ai_quant.app.cli import quantize
from ai_quant.app.cli.answer import Answer
from ai_quant.app.cli.help import open_with
from ai_quant.app.cli.options import add_kernels
from ai_quant.base.text import printable

COMMANDS = ("demo", "quantize", "calibrate", "inspect", "explain", "compare", "tune", "batch", "recipes", "targets")


class UsageError(Exception):
    """The command line does not follow the grammar."""


class _Parser(argparse_flags.ArgumentParser):
    """A parser that raises its errors, so that `main` can print them as JSON."""

    def __init__(self, **options: Any) -> None:
        super().__init__(inherited_absl_flags=None, allow_abbrev=False, **options)  # type: ignore[no-untyped-call]

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def parse(words: Sequence[str]) -> argparse.Namespace:
    """Return the options of a command line, and as `run` the function that takes them."""
    first = next((word for word in words if word != "--json"), "")
    if first.partition("=")[0] in quantize.PEER_FLAGS:
        parser = _Parser(prog="ai-quant")
        quantize.add_peer_arguments(parser)
        _add_common_options(parser, quantize.run_as_peer)
    else:
        parser = _parser([first] if first in COMMANDS else COMMANDS)
    arguments = parser.parse_args(words)
    if arguments.verbose > 1:
        logging.use_python_logging(quiet=True)
        logging.use_absl_handler()
        logging.get_absl_handler().addFilter(_escape)
        logging.set_verbosity(logging.DEBUG)
    return arguments


def _escape(record: LogRecord) -> bool:
    """Keep the names in a line of the log from steering the terminal."""
    record.msg, record.args = printable(record.getMessage()), ()
    return True


def _parser(names: Sequence[str]) -> _Parser:
    parser = _Parser(
        prog="ai-quant",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        description=f"Quantize TFLite and LiteRT models.\n\nexamples:{textwrap.indent(quantize.EXAMPLES, '  ')}",
        epilog="Exit status: 0 done, 1 a ruined result or a failed goal, 2 bad input.\n"
        "litert-quantizer's form works too:\n  "
        "ai-quant --model_file M --recipe R [--output_dir D] [--overwrite_outputs]",
    )
    parser.add_argument("--version", action="version", version=f"ai-quant {ai_quant.__version__}")
    parser.add_argument("--json", action="store_true", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in names:
        module = importlib.import_module(f"ai_quant.app.cli.{name}")
        command = commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY.capitalize() + ".")
        if len(names) == 1:  # a list of all commands shows only their summaries, and options are slow to import
            module.add_arguments(command)
        _add_common_options(command, module.run)
        if hasattr(module, "EXAMPLES"):
            open_with(command, module.EXAMPLES, module.MAIN_FLAGS.split())
    return parser


def _add_common_options(parser: argparse.ArgumentParser, run: Callable[[argparse.Namespace], Answer]) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "-v", "--verbose", action="count", default=0, help="print the whole report; twice, also log each step"
    )
    add_kernels(parser)
    parser.set_defaults(run=run)
