"""The command `ai-quant batch`."""

import argparse
from typing import Any

from ai_quant.app.cli.answer import Answer
from ai_quant.app.cli.data import data_options
from ai_quant.app.cli.options import add_allowance, add_gates, add_output, add_planning, planning_of
from ai_quant.evaluation.gates import Gates

SUMMARY = "quantize many models under many recipes, in parallel, skipping what is up to date"
EXAMPLES = """
ai-quant batch models/ -r auto -r static_wi8_ai8 -d "samples/{model}.npz"
ai-quant batch jobs.json
"""
MAIN_FLAGS = "--data --recipe --output --force --target --max-drop --workers --budget --timeout --json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("jobs", metavar="JOBS", nargs="+", help="a job file, or models as files, folders and globs")
    add_planning(parser)
    recipes = parser.add_argument_group("recipes", conflict_handler="resolve")
    recipes.add_argument("-r", "--recipe", action="append", help="a file or a built-in name; may be repeated")
    add_output(parser, "DIR", "the folder to write to (default: quantized)")
    add_gates(parser)
    add_allowance(parser)
    place = parser.add_mutually_exclusive_group()
    place.add_argument(
        "--workers", type=int, metavar="N", help="how many jobs run at once (default: one for each core)"
    )
    place.add_argument("--scheduler", metavar="ADDRESS", help="run on the Dask cluster of this scheduler")
    parser.add_argument("--budget", metavar="SIZE", help="memory for all jobs at once (default: 3/4 of the machine's)")
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="fail a job or calibration that takes longer")
    parser.epilog = "In the paths of -d and --stats, {model} stands for each model's name."


def run(arguments: argparse.Namespace) -> Answer:
    from ai_quant.app.batch.run import run_batch

    gates = Gates.of(arguments.max_drop, arguments.min_snr)
    settings: dict[str, Any] = planning_of(arguments) | {"max_drop": gates.max_drop, "min_snr": gates.min_snr_db}
    settings |= {name: getattr(arguments, name) or None for name in ("strict", "allow_inaccurate")}
    # The options wait for the path that {model} stands in.
    settings["data"] = arguments.data and {"path": arguments.data, **data_options(arguments)}
    limits = {key: getattr(arguments, key) for key in ("output", "workers", "budget", "scheduler", "timeout")}
    jobs = arguments.jobs[0] if len(arguments.jobs) == 1 else arguments.jobs
    result = run_batch(jobs, arguments.recipe, overwrite=arguments.force, **limits, **settings)
    failure = f"{len(result.failed)} of {len(result.jobs)} jobs failed" if result.failed else None
    return Answer.of(result, failure)
