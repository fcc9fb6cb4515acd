"""Quantize the embedded example, and measure the result on digits that it has never seen."""

import shutil
from argparse import ArgumentParser, Namespace
from pathlib import Path

import ai_quant
from ai_quant import example
from ai_quant.app.cli.answer import Answer
from ai_quant.app.cli.options import add_output
from ai_quant.base import text
from ai_quant.base.files import check_destination, replacing

SUMMARY = "quantize the embedded digit classifier, end to end"
RECIPE = "static_wi8_ai8"


def add_arguments(parser: ArgumentParser) -> None:
    add_output(parser, "DIR", "keep the model, its samples and the result in this folder")


def run(arguments: Namespace) -> Answer:
    kept = [example.MODEL, example.CALIBRATION, example.EVALUATION] if arguments.output else []
    copies = {source: check_destination(Path(arguments.output, source.name), arguments.force) for source in kept}
    output = Path(arguments.output, f"{example.MODEL.stem}_{RECIPE}.tflite") if arguments.output else None
    result = ai_quant.quantize(example.MODEL, RECIPE, example.CALIBRATION, output=output, overwrite=arguments.force)
    assert result.report and result.path
    for source, target in copies.items():
        with replacing(target, arguments.force) as scratch:
            shutil.copyfile(source, scratch)
    score = ai_quant.compare(example.MODEL, result, example.EVALUATION, layers=False).score
    assert score
    before, after = round(score.before, 4), round(score.after, 4)
    lines = [
        "A classifier of 8x8 handwritten digits (UCI's data, by Alpaydin and Kaynak).",
        "",
        *str(result.report).replace(str(example.MODEL), example.MODEL.name, 1).splitlines(),
        f"accuracy on {score.count} held-out digits: {before:.1%} as float, {after:.1%} quantized",
        "",
        f"The files are in {arguments.output}." if output else "To keep the files: ai-quant demo -o DIR",
        f"For your own model: ai-quant quantize model.tflite -r {RECIPE} -d samples.npz",
    ]
    return Answer(text.paragraph(lines), {**result.report.to_json(), "float_accuracy": before, "accuracy": after})
