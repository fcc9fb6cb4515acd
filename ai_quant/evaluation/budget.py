"""What a user allows: a size, a noise, or a loss of accuracy."""

import contextlib
import math
import numbers
from dataclasses import dataclass
from typing import Any

from ai_quant.base import text
from ai_quant.base.fields import shown
from ai_quant.base.sizes import parse_size
from ai_quant.errors import RecipeError


@dataclass(frozen=True)
class Budget:
    """The limits that `tune` is to meet together. At least one is set."""

    max_bytes: int | None = None
    min_snr_db: float | None = None  # of the worst output
    max_drop: float | None = None  # in points of accuracy, or in the units of a user's metric

    @classmethod
    def of(cls, max_size: Any, min_snr: Any, max_drop: Any) -> "Budget":
        """Read the budget from `tune`'s arguments, each of which may be a number or text."""
        if max_size is None and min_snr is None and max_drop is None:
            raise RecipeError("tune needs a budget; give --max-size, --min-snr or --max-drop (max_size=, and so on)")
        max_bytes = None if max_size is None else parse_size(max_size, "the size limit")
        return cls(max_bytes, snr_of(min_snr), drop_of(max_drop))

    def __str__(self) -> str:
        parts = [] if self.max_bytes is None else [f"a size of at most {exact_size(self.max_bytes)}"]
        parts += [] if self.min_snr_db is None else [f"an SNR of at least {self.min_snr_db:g} dB"]
        parts += [] if self.max_drop is None else [f"a drop of at most {self.max_drop:g}"]
        return " and ".join(parts)


def snr_of(given: Any) -> float | None:
    return None if given is None else _number(given, "db", "the SNR floor", "decibels, such as 30")


def drop_of(given: Any) -> float | None:
    drop = None if given is None else _number(given, "%", "the allowed drop", "points of accuracy, such as 0.5")
    if drop is not None and drop < 0:
        raise RecipeError(f"the allowed drop: {drop:g} is negative; give 0 or more")
    return drop


def exact_size(count: int) -> str:
    """Show a size, with its exact number of bytes where the short form rounds it."""
    if count < 1000:
        return text.size(count)
    return f"{text.size(count)} ({count:,} bytes)"


def _number(value: Any, unit: str, where: str, wanted: str) -> float:
    if isinstance(value, numbers.Real | str) and not isinstance(value, bool):
        with contextlib.suppress(ValueError):
            number = float(str(value).strip().lower().removesuffix(unit))
            if math.isfinite(number):
                return number
    raise RecipeError(f"{where}: {shown(str(value))} is not a number; give {wanted}")
