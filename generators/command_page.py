"""Make docs/command-line.md from the commands' own parsers."""

import argparse
import importlib
from collections.abc import Callable, Iterator

from ai_quant.app.cli.arguments import COMMANDS
from ai_quant.app.cli.data import add_data
from ai_quant.app.cli.options import add_kernels, add_planning
from generators.markdown import page, table

Rows = list[tuple[str, str]]
_INTRODUCTION = """
# The command line

`ai-quant COMMAND ...` and `python -m ai_quant COMMAND ...` are the same.

| exit status | meaning |
|---|---|
| 0 | done |
| 1 | a goal or a job failed: `--min-snr`, a budget, a target, the check of the output |
| 2 | bad input |
| 130 | interrupted; no partial file is left |

Progress, warnings and errors go to standard error. With `--json`, standard output is one JSON object with a
`warnings` list, and with `error` if the command could not run. An existing output is replaced only with `--force`,
and an input never is. [litert-quantizer's form](migrating.md#from-litert-quantizer) of the command works too.

Every command takes these options:
"""
_ENVIRONMENT = """
## Environment

| variable | meaning |
|---|---|
| `AI_QUANT_COMPILERS` | virtual environments with [a maker's compiler](targets.md#the-makers-compiler) |
| `AI_QUANT_THREADS` | how many threads encode weights |
| `AI_QUANT_KERNEL` | `numpy` turns the C kernel off; the output is the same |
| `AI_QUANT_RUN_SECONDS` | the CPU time after which one run of a model counts as endless |
"""
_HEADER = ("argument", "meaning")


def command_page() -> str:
    reading = _rows(add_data)[1:]  # all but -d itself
    planning = [row for row in _rows(add_planning) if row not in reading]
    shared = {"[planning options](#planning-options)": planning, "[reading options](#reading-options)": reading}
    everywhere = [
        ("`--json`", "print one JSON object"),
        ("`-v`, `--verbose`", "log each step, and print the whole report"),
        *_rows(add_kernels),
    ]
    return page(
        _INTRODUCTION,
        table(_HEADER, everywhere),
        *(block for name in COMMANDS for block in _command(name, shared)),
        "## Planning options\n\nOne that has the name of a [setting](recipes.md#settings) replaces it.",
        table(_HEADER, planning),
        "## Reading options\n\nThey say how to read the samples of `-d`: see [data](data.md).",
        table(_HEADER, reading),
        _ENVIRONMENT,
    )


def _command(name: str, shared: dict[str, Rows]) -> Iterator[str]:
    """Yield a command's section. It links to the groups of shared options, and lists only its own."""
    module = importlib.import_module(f"ai_quant.app.cli.{name}")
    rows = _rows(module.add_arguments)
    groups = {link: group for link, group in shared.items() if set(dict(group)) <= set(dict(rows))}
    own = [row for row in rows if not any(row in group for group in groups.values())]
    also = f" It takes the {' and the '.join(groups)}." if groups else ""
    yield f"## {name}\n\n{module.SUMMARY[0].upper()}{module.SUMMARY[1:]}.{also}"
    yield table(_HEADER, own)


def _rows(add_arguments: Callable[[argparse.ArgumentParser], None]) -> Rows:
    parser = argparse.ArgumentParser(add_help=False)
    add_arguments(parser)
    return [(_usage(action), _meaning(action)) for action in parser._actions if action.help != argparse.SUPPRESS]


def _usage(action: argparse.Action) -> str:
    value = "" if action.nargs == 0 else str(action.metavar or action.dest.upper())
    *short, last = action.option_strings or [""]
    return ", ".join(f"`{word.strip()}`" for word in (*short, f"{last} {value}"))


def _meaning(action: argparse.Action) -> str:
    meaning = (action.help or "").replace("%%", "%")
    is_required_flag = action.required and action.option_strings
    return f"{meaning} (required)" if is_required_flag else meaning
