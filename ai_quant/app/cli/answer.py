"""What a command gives back."""

from dataclasses import dataclass
from typing import Any, Protocol


class Printable(Protocol):
    """A result that has a form as text and one as JSON."""

    def to_json(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Answer:
    """The outcome of a command, as text and as the values of `--json`. Warnings are under the key "warnings"."""

    text: str
    values: dict[str, Any]
    failure: str | None = None  # a goal that was not met

    @classmethod
    def of(cls, result: Printable, failure: str | None = None) -> "Answer":
        return cls(str(result), result.to_json(), failure)
