"""The command `ai-quant targets`."""

import json
from argparse import ArgumentParser, Namespace

from ai_quant.app.cli.answer import Answer
from ai_quant.base import text

SUMMARY = "list the built-in targets, or print one"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="print this target as JSON, to start your own from")


def run(arguments: Namespace) -> Answer:
    from ai_quant.base.fields import pick
    from ai_quant.litert.targets.files import builtin_target_json, builtin_targets

    if arguments.name is None:
        descriptions = {name: builtin_target_json(name)["description"] for name in builtin_targets()}
        return Answer(text.paragraph(text.table(descriptions.items())), {"targets": descriptions})
    content = builtin_target_json(pick(arguments.name, builtin_targets(), "the built-in target"))
    return Answer(json.dumps(content, indent=2), {"target": content})
