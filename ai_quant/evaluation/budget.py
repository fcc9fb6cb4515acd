"""What a user allows: a size, RAM, a time, a noise, or a loss of accuracy."""

import contextlib
import math
import numbers
import re
from dataclasses import dataclass
from typing import Any

from ai_quant.base import text
from ai_quant.base.fields import shown
from ai_quant.base.sizes import parse_size
from ai_quant.errors import RecipeError

_TIME = re.compile(r"(\d{1,9}(?:\.\d{0,9})?|\.\d{1,9})\s*(s|ms|us|µs|x|%)", re.IGNORECASE)
_SECONDS = {"s": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6}
_RATIOS = {"x": 1, "%": 1e-2}


@dataclass(frozen=True)
class Budget:
    """The limits that `tune` is to meet together. At least one is set."""

    max_bytes: int | None = None
    min_snr_db: float | None = None  # of the worst output
    max_drop: float | None = None  # in points of accuracy, or in the units of a user's metric
    max_ram_bytes: int | None = None
    max_seconds: float | None = None  # of one call
    max_time_ratio: float | None = None  # to the original's time

    @classmethod
    def of(cls, max_size: Any, min_snr: Any, max_drop: Any, max_ram: Any = None, max_latency: Any = None) -> "Budget":
        """Read the budget from `tune`'s arguments, each of which may be a number or text."""
        if all(given is None for given in (max_size, min_snr, max_drop, max_ram, max_latency)):
            flags = "--max-size, --max-ram, --max-latency, --min-snr or --max-drop"
            raise RecipeError(f"tune needs a budget; give {flags} (max_size=, and so on)")
        max_bytes = None if max_size is None else parse_size(max_size, "the size limit")
        max_ram_bytes = None if max_ram is None else parse_size(max_ram, "the RAM limit")
        return cls(max_bytes, snr_of(min_snr), drop_of(max_drop), max_ram_bytes, *_time_of(max_latency))

    @property
    def bounds_time(self) -> bool:
        return self.max_seconds is not None or self.max_time_ratio is not None

    def __str__(self) -> str:
        parts = [] if self.max_bytes is None else [f"a size of at most {exact_size(self.max_bytes)}"]
        parts += [] if self.max_ram_bytes is None else [f"RAM of at most {text.size(self.max_ram_bytes)}"]
        parts += [] if self.max_seconds is None else [f"a time of at most {text.duration(self.max_seconds)}"]
        parts += [] if self.max_time_ratio is None else [f"at most {self.max_time_ratio:g} of the original's time"]
        parts += [] if self.min_snr_db is None else [f"an SNR of at least {self.min_snr_db:g} dB"]
        parts += [] if self.max_drop is None else [f"a drop of at most {self.max_drop:g}"]
        return " and ".join(parts)


def _time_of(given: Any) -> tuple[float | None, float | None]:
    """Return the seconds or else the ratio that a limit on time states. A bare number could be either."""
    if given is None:
        return None, None
    match = _TIME.fullmatch(str(given).strip())
    if not match or not float(match[1]):
        fix = "give one above 0 with its unit, such as 5ms, or a share of the original's time, such as 0.5x"
        raise RecipeError(f"the latency limit: {shown(str(given))} is not a time; {fix}")
    number, unit = float(match[1]), match[2].lower()
    return (number * _SECONDS[unit], None) if unit in _SECONDS else (None, number * _RATIOS[unit])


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
