"""JSON files that a person edits, so with comments and trailing commas allowed."""

import re
from typing import Any

from ai_quant.base.files import PathLike, parse_json, read_text
from ai_quant.errors import RecipeError

MAX_RECIPE_BYTES = 16 << 20
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|#[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_FENCE = re.compile(r"()(?:\A\s*+```\w*|```\s*+\Z)")  # left by copying from Markdown
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[\]}}])")


def read_json(path: PathLike, max_bytes: int = MAX_RECIPE_BYTES) -> Any:
    text = read_text(path, RecipeError, max_bytes)
    # Blanks take their place, so that errors still give the right line and column.
    for pattern in (_FENCE, _COMMENT, _TRAILING_COMMA):
        text = pattern.sub(lambda match: match[1] or re.sub(r"[^\n]", " ", match[0]), text)
    if not text.strip():
        raise RecipeError(f"{path}: it is empty; check that it is the right file, and that it was saved")
    return parse_json(text, path, RecipeError)
