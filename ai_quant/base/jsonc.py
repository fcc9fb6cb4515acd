"""Read JSON files that a person edits, which may have comments and trailing commas."""

import json
import re
from pathlib import Path
from typing import Any

from ai_quant.base.files import PathLike, parse_json, read_text
from ai_quant.errors import RecipeError

MAX_RECIPE_BYTES = 16 << 20
_STRING = r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"?'  # the closing quote is optional, so that a match never backtracks
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|#[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_FENCE = re.compile(r"()(?:\A\s*```\w*|```\s*\Z)")  # left by copying from Markdown
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*[\]}}])")


def read_json(path: PathLike, max_bytes: int = MAX_RECIPE_BYTES) -> Any:
    """Return the values in a JSON file, or raise a `RecipeError` that gives the line and column."""
    text = read_text(path, RecipeError, max_bytes)
    for pattern in (_FENCE, _COMMENT, _TRAILING_COMMA):
        text = pattern.sub(_blanked, text)
    if not text.strip():
        raise RecipeError(f"{path}: it is empty; check that it is the right file, and that it was saved")
    return parse_json(text, path, RecipeError)


def read_packaged_json(path: Path) -> Any:
    """Return the values in one of the package's own files. Those are plain JSON, and need no decoder of text."""
    return json.loads(path.read_bytes())


def _blanked(match: re.Match[str]) -> str:
    """Keep a string as it is, and turn any other match into blanks, so that errors give the right line and column."""
    string = match[1]
    return string or re.sub(r"[^\n]", " ", match[0])
