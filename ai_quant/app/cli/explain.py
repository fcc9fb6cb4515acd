"""The command `ai-quant explain`."""

from argparse import ArgumentParser, Namespace

import ai_quant
from ai_quant.app.cli.answer import Answer
from ai_quant.app.cli.options import add_force, add_model, add_planning, add_saved_recipe, planning_of

SUMMARY = "show for each op the rule that wins, the result, and why"


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_planning(parser)
    add_saved_recipe(parser)
    add_force(parser)


def run(arguments: Namespace) -> Answer:
    saving = {"save_recipe": arguments.save_recipe, "overwrite": arguments.force}
    return Answer.of(ai_quant.explain(arguments.model, arguments.recipe, **saving, **planning_of(arguments)))
