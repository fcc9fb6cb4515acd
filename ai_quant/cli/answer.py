"""What a command gives back."""

from typing import Any, Protocol

from ai_quant.base.frozen import frozen


class Printable(Protocol):
    def to_json(self) -> dict[str, Any]: ...


@frozen
class Answer:
    text: str
    values: dict[str, Any]
    failure: str | None = None  # a goal that was not met

    @classmethod
    def of(cls, result: Printable, failure: str | None = None) -> "Answer":
        return cls(str(result), result.to_json(), failure)
