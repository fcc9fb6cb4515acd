"""The text by which a rule is ruled out quickly is part of every match of its regex."""

import itertools
import re

from ai_quant.recipes.patterns import Pattern

PIECES = ("a", "b_1", ".", ".*", "*", "?", "|", "^", "$", r"\.", r"\d", r"\;", "\\\\", "[ab]", "(?i)", "{0}")
NAMES = ("", "a;", "A;", "b_1;", "b_;", "a.b_1;", "7;", "xa;b_1;", "a\\;")


def test_no_match_lacks_the_needle():
    needles = set()
    for text in map("".join, itertools.product(PIECES, repeat=3)):
        try:
            compiled = re.compile(text)
        except re.error:
            continue
        needles.add(needle := Pattern(text, "a rule").needle)
        assert all(needle in name for name in NAMES if compiled.search(name)), text
    assert {"", "a", "b_1a"} <= needles
