"""Parse sizes as people write them."""

import re
from typing import Any

from ai_quant.base import text
from ai_quant.base.fields import shown
from ai_quant.errors import RecipeError

_SIZE = re.compile(r"(\d{1,18}(?:\.\d{0,18})?|\.\d{1,18})\s*(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)


def parse_size(value: Any, where: str, least: int = 1) -> int:
    """Return the bytes that a number stands for, or text such as "2MB" (2,000,000), "1.5 GB" or "512KiB"."""
    written = f"{value:.0f}" if isinstance(value, float) else " ".join(str(value).split())
    match = _SIZE.fullmatch(written)
    if not match:
        raise RecipeError(f"{where}: {shown(value)} is not a size; give bytes, or a number and a unit such as 1.5GB")
    number, prefix, is_binary = match.groups()
    base = 1024 if is_binary else 1000
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    size = round(float(number) * base**power)
    if size < least:
        raise RecipeError(f"{where}: {shown(value)} is only {text.size(size)}; give {text.size(least)} or more")
    return int(size)
