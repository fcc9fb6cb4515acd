"""The time and the RAM that a quantized model takes beside its original."""

from dataclasses import dataclass

from ai_quant.base import text


@dataclass(frozen=True)
class Footprint:
    """One call's time on one thread, and the RAM that it takes. What the target has no model of is None."""

    seconds: float | None = None
    original_seconds: float | None = None
    ram_bytes: int | None = None
    original_ram_bytes: int | None = None
    ram_title: str = "RAM"
    is_timed: bool = False  # on this machine

    @property
    def time_ratio(self) -> float | None:
        return self.seconds / self.original_seconds if self.seconds and self.original_seconds else None

    def __str__(self) -> str:
        parts = []
        if self.seconds and self.time_ratio:
            parts.append(f"{text.duration(self.seconds)} ({self.time_ratio:.0%})")
        if self.ram_bytes and self.original_ram_bytes:
            share = self.ram_bytes / self.original_ram_bytes
            parts.append(f"{text.size(self.ram_bytes)} of {self.ram_title} ({share:.0%})")
        return " and ".join(parts)

    def to_json(self) -> dict[str, float | None]:
        return {
            "seconds": self.seconds and float(f"{self.seconds:.3g}"),
            "time_ratio": self.time_ratio and round(self.time_ratio, 3),
            "ram_bytes": self.ram_bytes,
            "float_ram_bytes": self.original_ram_bytes,
            "timed": self.is_timed,
        }
