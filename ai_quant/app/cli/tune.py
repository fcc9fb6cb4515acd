"""The command `ai-quant tune`."""

from argparse import ArgumentParser, Namespace

import ai_quant
from ai_quant.app.cli.answer import Answer
from ai_quant.app.cli.data import add_data, data_of
from ai_quant.app.cli.options import (
    add_allowance,
    add_labels,
    add_model,
    add_output,
    add_saved_recipe,
    add_settings,
    settings_of,
)
from ai_quant.base import text
from ai_quant.base.files import check_destinations
from ai_quant.litert.model.file_names import default_output

SUMMARY = "choose a precision for each op, within limits on size, RAM, time, noise or the drop in accuracy"
EXAMPLES = """
ai-quant tune model.tflite -d samples.npz --max-size 900kB --report tuned.html
ai-quant tune model.tflite -d samples.npz --max-drop 0.5 --target ethos-u
"""
MAIN_FLAGS = "--data --max-size --max-drop --min-snr --max-ram --max-latency --target --output --save-recipe --report"


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    budget = parser.add_argument_group("budgets, of which all that are given must hold")
    budget.add_argument("--max-size", metavar="SIZE", help="the best model within this many bytes, such as 2MB")
    budget.add_argument("--max-ram", metavar="SIZE", help="the best model that runs in this much RAM")
    budget.add_argument("--max-latency", metavar="TIME", help="the best within a time, such as 5ms, or 0.5x of float's")
    budget.add_argument("--min-snr", metavar="DB", help="the smallest model with this SNR at every output")
    budget.add_argument("--max-drop", metavar="POINTS", help="the smallest that loses no more percent of accuracy")
    add_data(parser)
    add_labels(parser)
    add_output(parser, "OUT", "the file to write (default: MODEL_tuned.tflite beside the model)")
    add_saved_recipe(parser)
    parser.add_argument("--report", metavar="FILE.html", help="write a page that plots the costs against quality")
    add_allowance(parser)
    add_settings(parser, "tune")


def run(arguments: Namespace) -> Answer:
    output = arguments.output or str(default_output(arguments.model, "tuned"))
    given = {"output": output, "saved_recipe": arguments.save_recipe, "report": arguments.report}
    written = {key: path for key, path in given.items() if path}
    check_destinations(written.values(), arguments.force)
    result = ai_quant.tune(
        arguments.model,
        data_of(arguments, arguments.data),
        max_size=arguments.max_size,
        min_snr=arguments.min_snr,
        max_drop=arguments.max_drop,
        max_ram=arguments.max_ram,
        max_latency=arguments.max_latency,
        labels=arguments.labels,
        output=output,
        overwrite=arguments.force,
        allow_inaccurate=arguments.allow_inaccurate,
        **settings_of(arguments),
    )
    if arguments.save_recipe:
        result.save_recipe(arguments.save_recipe, arguments.force)
    if arguments.report:
        result.save_report(arguments.report, arguments.force)
    shown = result.details() if arguments.verbose else repr(result)
    return Answer(f"{shown}\nwrote {text.printable(', '.join(written.values()))}", written | result.to_json())
