"""The command `ai-quant calibrate`."""

from argparse import ArgumentParser, Namespace

import ai_quant
from ai_quant.app.cli.answer import Answer
from ai_quant.app.cli.data import add_data, data_of
from ai_quant.app.cli.options import add_model, add_output, add_recipe, add_settings, settings_of
from ai_quant.base import text
from ai_quant.base.files import check_destination
from ai_quant.base.input_files import record_inputs

SUMMARY = "save the ranges of a model's activations"


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_data(parser, required=True, repeated=True)
    parser.add_argument("--stats", metavar="FILE", action="append", default=[], help="saved statistics to merge in")
    add_recipe(parser)
    add_settings(parser, "calibrate")
    add_output(parser, "FILE", "the JSON file to write", required=True)


def run(arguments: Namespace) -> Answer:
    from ai_quant.app.api.calibrate import statistics_and_warnings

    sources = [data_of(arguments, path) for path in arguments.data]
    # They are read one by one, and a bad output path should show before the first.
    record_inputs(arguments.model, arguments.recipe, sources, arguments.stats)
    output = check_destination(arguments.output, arguments.force)
    statistics = ai_quant.Statistics()
    for path in arguments.stats:
        statistics = statistics.merge(path)
    warnings: list[str] = []
    for data in sources:
        found, data_warnings = statistics_and_warnings(arguments.model, data, arguments.recipe, settings_of(arguments))
        statistics = statistics.merge(found)
        warnings += data_warnings
    statistics.save(output, overwrite=arguments.force)
    counts = f"{text.counted(len(statistics), 'tensor')} over {text.counted(statistics.sample_count, 'sample')}"
    values = {
        "output": str(output),
        "tensors": len(statistics),
        "samples": statistics.sample_count,
        "warnings": warnings,
    }
    return Answer(text.printable(f"wrote {output}: the ranges of {counts}"), values)
