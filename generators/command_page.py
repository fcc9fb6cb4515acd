"""Make docs/command-line.md from the commands' own parsers."""

import argparse
import importlib
from collections.abc import Callable, Iterable
from functools import partial

from ai_quant.app.cli.arguments import COMMANDS
from ai_quant.app.cli.data import add_data
from ai_quant.app.cli.options import add_kernels, add_settings
from generators.markdown import grouped, page, table

Row = tuple[str, str]  # an argument's usage, and its meaning
_INTRODUCTION = """
# The command line

`ai-quant COMMAND ...` and `python -m ai_quant COMMAND ...` are the same. The exit status is 0 when it is done, 1 if the
result is ruined or misses a gate, a budget, a target or the check, 2 for bad input, and 130 after an interrupt.

Progress, warnings and errors go to standard error. With `--json`, standard output is one JSON object with a
`warnings` list, and with `error` if the command could not run. `-v` or `--verbose` prints the whole report in
place of the summary, and `-vv` also logs each step.

An existing output is replaced only with `--force`, and an input never is.
"""
_ENVIRONMENT = """
## Environment

| variable | meaning |
|---|---|
| `AI_QUANT_COMPILERS` | virtual environments with [a maker's compiler](targets.md#the-makers-compiler) |
| `AI_QUANT_THREADS` | how many threads work (default: the cores, of which at most 8 encode and calibrate) |
| `AI_QUANT_CACHE` | where a long fit [saves its place](language-models.md#resuming) |
| `AI_QUANT_KERNEL` | the inner loops: `avx2`, `portable` or `numpy` (default: the fastest). All give the same bytes |
| `AI_QUANT_RUN_SECONDS` | the CPU time after which one run of a model [counts as endless](limits.md#limits-on-input) |
| `AI_QUANT_SPAWN` | `1` starts child processes afresh on Linux, as on macOS and Windows |
| `TMPDIR` | where scratch files go |
"""
_HEADER = ("argument", "meaning")


def command_page() -> str:
    modules = {name: importlib.import_module(f"ai_quant.app.cli.{name}") for name in COMMANDS}
    arguments = {name: _rows(module.add_arguments) for name, module in modules.items()}
    takers = grouped((row, name) for name, rows in arguments.items() for row in rows)
    reading = _rows(add_data)[1:]  # all but -d itself
    settings = _rows(partial(add_settings, command="quantize"))
    shared = [row for row in takers if len(takers[row]) > 1 and row not in (*reading, *settings)]
    blocks = [_INTRODUCTION, f"For [custom ops](custom-ops.md), every command takes {_usages(_rows(add_kernels))}."]
    for name, module in modules.items():
        own = [row for row in arguments[name] if len(takers[row]) == 1]
        blocks += [f"## {name}\n\n{module.SUMMARY[0].upper()}{module.SUMMARY[1:]}.", table(_HEADER, own) if own else ""]
    settings_by_takers = grouped((", ".join(takers[row]), row) for row in settings)
    return page(
        *filter(None, blocks),
        "## Shared arguments",
        table((*_HEADER, "commands"), ((*row, ", ".join(takers[row])) for row in shared)),
        f"The commands with `-d` take the options that say how to read [data](data.md): {_usages(reading)}.",
        "## Settings\n\nEach of these replaces the recipe's [setting](recipes.md#settings) of that name.",
        table(("commands", "flags"), ((names, _usages(rows)) for names, rows in settings_by_takers.items())),
        _ENVIRONMENT,
    )


def _rows(add_arguments: Callable[[argparse.ArgumentParser], None]) -> list[Row]:
    parser = argparse.ArgumentParser(add_help=False)
    add_arguments(parser)
    return [(_usage(action), _meaning(action)) for action in parser._actions if action.help != argparse.SUPPRESS]


def _usages(rows: Iterable[Row]) -> str:
    return ", ".join(usage for usage, _ in rows)


def _usage(action: argparse.Action) -> str:
    value = "" if action.nargs == 0 else str(action.metavar or action.dest.upper())
    *short, last = action.option_strings or [""]
    return ", ".join(f"`{word.strip()}`" for word in (*short, f"{last} {value}"))


def _meaning(action: argparse.Action) -> str:
    meaning = (action.help or "").replace("%%", "%")
    is_required_flag = action.required and action.option_strings
    return f"{meaning} (required)" if is_required_flag else meaning
