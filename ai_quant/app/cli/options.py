"""The options that several commands share."""

import argparse
from typing import Any

from ai_quant.app.cli.data import add_data, data_of

_MODELS = "a .tflite, .litertlm, .task or Keras file, a SavedModel, a checkpoint or hf:NAME"


def add_model(parser: argparse.ArgumentParser, name: str = "model") -> None:
    parser.add_argument(name, metavar=name.upper(), help=_MODELS)


def add_output(parser: argparse.ArgumentParser, metavar: str, summary: str, required: bool = False) -> None:
    parser.add_argument("-o", "--output", metavar=metavar, required=required, help=summary)
    add_force(parser)


def add_force(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="replace an existing output")


def add_saved_recipe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--save-recipe", metavar="FILE", help="write the recipe that gives this model again")


def add_recipe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-r", "--recipe", default="auto", help="a JSON file or a built-in name (default: auto)")


def add_settings(parser: argparse.ArgumentParser, command: str) -> None:
    """Add the flag of each setting that is declared for `command`."""
    from ai_quant.recipes.settings import DECLARATIONS  # a command without settings starts without the recipes

    for name, declaration in DECLARATIONS.items():
        if command not in declaration.commands:
            continue
        options = dict(_FLAG_STYLES[declaration.kind.flag_style])
        if declaration.kind.metavar:
            options["metavar"] = declaration.kind.metavar
        parser.add_argument(f"--{name.replace('_', '-')}", help=declaration.help, **options)


def add_planning(parser: argparse.ArgumentParser) -> None:
    """Add the options that decide what becomes of a model, which `quantize`, `explain` and `batch` share."""
    add_recipe(parser)
    add_data(parser)
    parser.add_argument("--stats", metavar="FILE", help="statistics from `ai-quant calibrate`, in place of calibrating")
    add_settings(parser, "quantize")
    parser.add_argument("--strict", action="store_true", help="refuse to split buffers, rename or requantize")


def add_labels(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--labels", metavar="FILE", help="each sample's class: .npy, .npz, text or a table")


def add_gates(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--max-drop", metavar="POINTS", help="fail if accuracy, or else agreement with float, falls more"
    )
    parser.add_argument("--min-snr", metavar="DB", help="fail if an output's SNR is lower")


def add_allowance(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--allow-inaccurate", action="store_true", help="write the result even if it is ruined")


def add_kernels(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--delegate", action="append", default=[], metavar="LIBRARY", help="a delegate for custom ops")
    parser.add_argument(
        "--registerer", action="append", default=[], type=pair, metavar="LIBRARY=SYMBOL", help="registers custom ops"
    )


def settings_of(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that flags gave, as keywords of the exported functions."""
    from ai_quant.recipes.settings import DECLARATIONS

    settings = {}
    for name, declaration in DECLARATIONS.items():
        value = getattr(arguments, name, None)
        if value is not None:
            settings[name] = dict(value) if declaration.kind.flag_style == "pairs" else value
    return settings


def planning_of(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords for the options of `add_planning`, except the recipe."""
    return {
        "data": data_of(arguments, arguments.data),
        "stats": arguments.stats,
        "strict": arguments.strict,
        **settings_of(arguments),
    }


def pair(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f'"{text}" has no "="')
    return name, value


# A flag that is not given is None, so that the recipe's own setting holds.
_FLAG_STYLES: dict[str, dict[str, Any]] = {
    "value": {},
    "number": {"type": float},
    "switch": {"action": "store_true", "default": None},
    "yes_or_no": {"action": argparse.BooleanOptionalAction},
    "repeated": {"action": "append"},
    "comma_list": {"action": "extend", "type": lambda words: words.split(",")},
    "pairs": {"action": "append", "type": pair},
}
