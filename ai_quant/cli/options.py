"""Options that several commands share."""

import argparse
from typing import Any

from ai_quant.cli.data import add_data, data_of


def add_model(parser: argparse.ArgumentParser, name: str = "model") -> None:
    parser.add_argument(name, metavar=name.upper(), help="a .tflite, .litertlm or Keras file or a SavedModel")


def add_output(parser: argparse.ArgumentParser, metavar: str, summary: str, required: bool = False) -> None:
    parser.add_argument("-o", "--output", metavar=metavar, required=required, help=summary)
    parser.add_argument("--force", action="store_true", help="replace an existing output")


def add_recipe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-r", "--recipe", default="auto", help="a JSON file or a built-in name (default: auto)")
    add_settings(parser)


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--masks", metavar="softmax|everywhere|off", help="where to bound huge negative constants")
    parser.add_argument("--mask-floor", type=float, metavar="VALUE", help="the value that replaces them")
    parser.add_argument("--memory", metavar="SIZE", help="what llm_wi4, GPTQ and OSCAR may work in (default: 1GB)")
    parser.add_argument(
        "--state", action="append", type=_pair, metavar="INPUT=OUTPUT", help="an input that is fed from an output"
    )


def add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--io", metavar="float|int8|uint8|int16", help="the type of the inputs and outputs")
    parser.add_argument("--target", help="cpu, xnnpack, tflite-micro, ethos-u, tosa, or a JSON file")
    parser.add_argument("--cpu", metavar="avx2|dot-product", help="the kind whose latency counts (default: this one's)")


def add_recovery(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--effort", metavar="quick|normal|thorough", help="how long to search (default: normal)")
    parser.add_argument(
        "--recovery",
        action="extend",
        type=lambda steps: steps.split(","),
        metavar="STEP,...",
        help="win back accuracy: best, none, or some of restructure, equalize, ranges, rounding, bias",
    )


def add_planning(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    add_data(parser)
    parser.add_argument("--stats", metavar="FILE", help="statistics from `ai-quant calibrate`, in place of calibrating")
    add_recovery(parser)
    add_target(parser)
    parser.add_argument("--format", metavar="fused|qdq", help="integer ops, or float ops between pairs of conversions")
    parser.add_argument("--overrides", action="append", metavar="FILE", help="scales and types per tensor, as JSON")
    parser.add_argument("--export-only", action="store_true", default=None, help="allow forms that LiteRT cannot run")
    parser.add_argument(
        "--adjust-convolutions", action=argparse.BooleanOptionalAction, help="cut off what strided windows never reach"
    )
    parser.add_argument("--rewrites", metavar="large|all|off", help="which slow int8 ops to replace with equivalents")
    parser.add_argument("--strict", action="store_true", help="refuse to split buffers, rename or requantize")


def add_kernels(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--delegate", action="append", default=[], metavar="LIBRARY", help="a delegate for custom ops")
    parser.add_argument(
        "--registerer", action="append", default=[], type=_pair, metavar="LIBRARY=SYMBOL", help="registers custom ops"
    )


def settings_of(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords for the options of `add_settings`."""
    state = arguments.state and dict(arguments.state)
    return {"masks": arguments.masks, "mask_floor": arguments.mask_floor, "state": state, "memory": arguments.memory}


def planning_of(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords for the options of `add_planning`."""
    keys = ("stats", "recovery", "io", "target", "cpu", "format", "overrides", "export_only", "adjust_convolutions")
    own = {key: getattr(arguments, key) for key in (*keys, "rewrites", "effort", "strict")}
    return {"data": data_of(arguments, arguments.data), **own, **settings_of(arguments)}


def _pair(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f'"{text}" has no "="')
    return name, value
