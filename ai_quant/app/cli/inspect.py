"""The command `ai-quant inspect`."""

from argparse import ArgumentParser, Namespace

import ai_quant
from ai_quant.app.cli.answer import Answer
from ai_quant.app.cli.options import add_model

SUMMARY = "show a model's signatures and ops, and where its bytes are"


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)


def run(arguments: Namespace) -> Answer:
    return Answer.of(ai_quant.inspect(arguments.model))
