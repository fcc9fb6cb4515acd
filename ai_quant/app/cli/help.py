"""Lay out a command's help so that it opens with examples and the flags that matter."""

import argparse
import textwrap
from collections.abc import Collection


def open_with(parser: argparse.ArgumentParser, examples: str, flags: Collection[str]) -> None:
    """Move these flags to a group of their own, before all others. argparse has no public way to do that."""
    positionals = (str(action.metavar) for action in parser._actions if not action.option_strings)
    parser.usage = f"%(prog)s {' '.join(positionals)} [options]"
    parser.description = f"{parser.description}\n\nexamples:{textwrap.indent(examples.replace('%', '%%'), '  ')}"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    main = parser.add_argument_group("main options")
    for flag in flags:
        for group in parser._action_groups[:-1]:
            for action in [own for own in group._group_actions if flag in own.option_strings]:
                group._group_actions.remove(action)
                main._group_actions.append(action)
    parser._action_groups.insert(1, parser._action_groups.pop())
    parser._optionals.title = "other options"
