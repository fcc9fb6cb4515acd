"""The command `ai-quant quantize`, and the form that litert-quantizer has for it."""

import argparse
from operator import methodcaller
from pathlib import Path
from typing import Any

import ai_quant
from ai_quant.app.cli.answer import Answer
from ai_quant.app.cli.options import (
    add_allowance,
    add_gates,
    add_labels,
    add_model,
    add_output,
    add_planning,
    planning_of,
)
from ai_quant.app.cli.report import add_report, with_report
from ai_quant.base import text
from ai_quant.base.files import check_destinations
from ai_quant.errors import InaccurateError, OutputError
from ai_quant.litert.model.file_names import default_output, firmware_files

SUMMARY = "quantize a model, and check the result"
EXAMPLES = """
ai-quant quantize model.tflite                            no samples: int8 weights
ai-quant quantize model.tflite -d samples.npz             faster, and judged on its task
ai-quant quantize model.tflite -d photos/ --scale 1/255 --max-drop 1
ai-quant quantize model.tflite -d samples.npz -o model.h      C source for TFLite Micro
ai-quant quantize model.litertlm -r llm_wi4 -d notes.txt
ai-quant quantize hf:Qwen/Qwen3-0.6B -r llm_wi4
"""
MAIN_FLAGS = "--data --recipe --output --force --target --io --max-drop --labels --allow-inaccurate --report"
_KEYWORDS = ("export_scales", "labels", "max_drop", "min_snr", "allow_inaccurate")
PEER_FLAGS = ("--model_file", "--recipe", "--output_dir", "--overwrite_outputs", "--nooverwrite_outputs")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_planning(parser)
    add_output(
        parser,
        "OUT",
        "the file to write, as C source if it is a .h or .cc (default: MODEL_RECIPE.tflite)",
    )
    parser.add_argument("--export-scales", metavar="FILE", help="also write all scales, as JSON for --overrides")
    add_labels(parser)
    add_gates(parser)
    add_allowance(parser)
    add_report(parser)


def run(arguments: argparse.Namespace) -> Answer:
    output = arguments.output or default_output(arguments.model, Path(arguments.recipe).stem)
    check_destinations([output, arguments.export_scales, arguments.report or None], arguments.force)
    options = planning_of(arguments) | {name: getattr(arguments, name) for name in _KEYWORDS}
    return _quantize(arguments, arguments.model, output, arguments.force, **options)


def add_peer_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of litert-quantizer's command line."""
    parser.add_argument("--model_file", required=True)
    parser.add_argument("--recipe", required=True)
    parser.add_argument("--output_dir", help="default: beside the model")
    parser.add_argument("--overwrite_outputs", nargs="?", const=True, default=False, type=_truth)
    parser.add_argument("--nooverwrite_outputs", dest="overwrite_outputs", action="store_false")


def run_as_peer(arguments: argparse.Namespace) -> Answer:
    """Quantize as litert-quantizer's command line asks."""
    output = default_output(arguments.model_file, Path(arguments.recipe).stem, arguments.output_dir)
    if output.is_file() and not arguments.overwrite_outputs:
        raise OutputError(f"{output}: already exists; pass --overwrite_outputs to replace it")
    return _quantize(arguments, arguments.model_file, output, arguments.overwrite_outputs, allow_inaccurate=True)


def _quantize(arguments: argparse.Namespace, model: str, output: Path | str, overwrite: bool, **options: Any) -> Answer:
    shown = methodcaller("details") if arguments.verbose else str
    try:
        result = ai_quant.quantize(model, arguments.recipe, output=output, overwrite=overwrite, **options)
    except InaccurateError as refusal:  # its figures, and the page that explains them, are what the user needs now
        report = refusal.result.report
        values = {"output": None, "error": str(refusal), **report.to_json()}
        return with_report(Answer(shown(report), values, str(refusal)), arguments, refusal.result)
    assert result.report
    values = {"output": str(output), **result.report.to_json()}
    written = ", ".join(map(str, [output, *firmware_files(output)[1:]]))
    answer = Answer(f"{shown(result.report)}\nwrote {text.printable(written)}", values)
    return with_report(answer, arguments, result)


def _truth(word: str) -> bool:
    if word.lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f'"{word}" is neither true nor false')
    return word.lower() in ("true", "1")
