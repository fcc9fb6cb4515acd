"""The command `ai-quant recipes`."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ai_quant.app.cli.answer import Answer
from ai_quant.base import text

SUMMARY = "list the built-in recipes, or print one"
_MAIN = ("auto", "static_wi8_ai8_best", "dynamic_wi8_afp32", "fp16", "llm_wi4")


def add_arguments(parser: ArgumentParser) -> None:
    either = parser.add_mutually_exclusive_group()
    either.add_argument("name", nargs="?", metavar="NAME", help="print this recipe as JSON, to start your own from")
    either.add_argument("--schema", action="store_true", help="print the JSON Schema of recipes")


def run(arguments: Namespace) -> Answer:
    from ai_quant.base.fields import pick
    from ai_quant.recipes import library

    if arguments.schema:
        schema = Path(library.__file__).with_name("recipe.schema.json").read_text("utf-8")
        return Answer(schema.rstrip(), {"schema": json.loads(schema)})
    if arguments.name is None:
        descriptions = {name: library.describe_builtin(name) for name in library.builtin_names()}
        main = [(name, descriptions[name]) for name in _MAIN]
        others = [pair for pair in descriptions.items() if pair[0] not in _MAIN]
        lines = [
            "Most models need one of these:",
            *text.table(main, "  "),
            "",
            "The others:",
            *text.table(others, "  "),
        ]
        return Answer(text.paragraph(lines), {"recipes": descriptions})
    name = pick(arguments.name, library.builtin_names(), "the built-in recipe")
    content = library.builtin_json(name)
    return Answer(json.dumps(content, indent=2), {"name": name, "recipe": content})
