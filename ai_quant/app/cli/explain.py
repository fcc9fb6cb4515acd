"""The command `ai-quant explain`."""

from argparse import ArgumentParser, Namespace

import ai_quant
from ai_quant.app.cli.answer import Answer
from ai_quant.app.cli.options import add_model, add_planning, planning_of

SUMMARY = "show for each op the rule that wins, the result, and why"


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_planning(parser)


def run(arguments: Namespace) -> Answer:
    return Answer.of(ai_quant.explain(arguments.model, arguments.recipe, **planning_of(arguments)))
