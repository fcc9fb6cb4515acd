"""The command `ai-quant compare`."""

from argparse import ArgumentParser, Namespace

import ai_quant
from ai_quant.app.cli.answer import Answer
from ai_quant.app.cli.data import add_data, data_of
from ai_quant.app.cli.options import add_gates, add_labels, add_model, add_settings, pair
from ai_quant.base import text
from ai_quant.base.files import check_destinations
from ai_quant.base.input_files import record_inputs

SUMMARY = "compare two models: size, latency, outputs, and where the error arises"
EXAMPLES = """
ai-quant compare model.tflite small.tflite -d other.npz --report report.html
ai-quant compare model.tflite small.tflite -d photos/ --scale 1/255 --max-drop 1
"""
MAIN_FLAGS = "--data --labels --max-drop --min-snr --task --target --report --json"


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser, "float")
    add_model(parser, "quantized")
    add_data(parser)
    parser.add_argument("--logits", action="append", metavar="OUTPUT", help="an output to take the KL divergence of")
    parser.add_argument(
        "--task", action="append", type=pair, metavar="OUTPUT=KIND", help="what an output is, as for quantize"
    )
    parser.add_argument("--target", help="the device that the fixes must suit, as for quantize")
    parser.add_argument("--layers", type=int, metavar="N", help="samples on which to compare the layers (default: 16)")
    parser.add_argument("--report", metavar="FILE.html", help="write a page with the causes and the fixes")
    parser.add_argument("--node-data", metavar="FILE.json", help="write each layer's own SNR for Model Explorer")
    parser.add_argument("--force", action="store_true", help="replace an existing report or node data")
    add_settings(parser, "compare")
    add_labels(parser)
    add_gates(parser)
    parser.add_argument("--trust-data", action="store_true", help="the samples are right, though they look wrong")
    parser.add_argument("--no-xnnpack", action="store_true", help="run on the plain kernels")


def run(arguments: Namespace) -> Answer:
    named = {"report": arguments.report, "node_data": arguments.node_data}
    written = {key: path for key, path in named.items() if path}
    data = data_of(arguments, arguments.data)
    # A bad output path should show before the work.
    record_inputs(arguments.float, arguments.quantized, data, arguments.labels)
    check_destinations(written.values(), arguments.force)
    comparison = ai_quant.compare(
        arguments.float,
        arguments.quantized,
        data,
        labels=arguments.labels,
        task=dict(arguments.task or ()),
        target=arguments.target,
        logits=arguments.logits or (),
        layers=True if written and arguments.layers is None else arguments.layers,
        trust_data=arguments.trust_data,
        max_drop=arguments.max_drop,
        min_snr=arguments.min_snr,
        xnnpack=not arguments.no_xnnpack,
        prompt=arguments.prompt,
        stop=arguments.stop,
        link=arguments.link and dict(arguments.link),
        companion=arguments.companion,
    )
    if arguments.report:
        comparison.save_report(arguments.report, arguments.force)
    if arguments.node_data:
        comparison.save_node_data(arguments.node_data, arguments.force)
    lines = [str(comparison), *(f"wrote {text.printable(path)}" for path in written.values())]
    return Answer("\n".join(lines), comparison.to_json() | written, comparison.failure)
