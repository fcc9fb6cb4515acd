"""The exceptions and the warning that ai_quant raises. Each message is one line: where, what, the fix."""

import difflib
from collections.abc import Iterable
from typing import Any


class AiQuantError(Exception):
    """The base of every error that ai_quant raises on purpose."""


class ModelError(AiQuantError, ValueError):
    """The model cannot be read, or cannot be quantized as it is."""


class RecipeError(AiQuantError, ValueError):
    """The recipe, or an option that stands in for part of it, is not valid."""


class DataError(AiQuantError, ValueError):
    """Samples or statistics do not fit the model."""


class OutputError(AiQuantError, ValueError):
    """The output cannot be written where it was asked for."""


class ScratchError(OutputError):
    """The temporary folder has no room for the work."""


class NothingToQuantizeError(AiQuantError, ValueError, RuntimeError):
    """The recipe would leave the model as it is."""


class PlanError(AiQuantError, RuntimeError):
    """The recipe cannot be carried out: it lacks statistics, or asks two things of one tensor."""


class InterpreterError(AiQuantError, RuntimeError):
    """LiteRT cannot load or run a model that the user gave. `reason` is the cause alone, without the model's name."""

    def __init__(self, message: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason or message

    def reworded(self, message: str) -> "InterpreterError":
        """Return an error of the same class and reason, with a message that says more."""
        return type(self)(message, self.reason)


class CrashError(InterpreterError):
    """The interpreter died of a fault. It may have lacked memory, so that is no sign that another form would run."""


class ResourceError(AiQuantError, RuntimeError):
    """Memory ran out, or a child process was ended from outside. That says nothing of the model or the recipe."""


class CheckError(AiQuantError, RuntimeError):
    """The quantized model fails in LiteRT, though its original runs."""


class RefusedFormError(CheckError):
    """LiteRT refuses this quantized form, and may take another. `reason` is LiteRT's own."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class TargetError(CheckError):
    """Some ops of the quantized model are not ones that the target takes."""


class BudgetError(CheckError):
    """No model that `tune` found is within the budget. The message names the nearest."""


class InaccurateError(CheckError):
    """The result is ruined, or fails a gate, so it was not written. `result` has it, in a temporary file."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class QuantizationWarning(UserWarning):
    """The model was quantized, but something about the result deserves a look."""


def suggest(word: object, choices: Iterable[str]) -> str:
    """Return the end of a message about an unknown word: the nearest choice, or else a list of them."""
    by_lower = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(str(word)[:200].lower(), by_lower, n=1)
    if near:
        return f'did you mean "{by_lower[near[0]]}"?'
    return f"use one of {listing(by_lower.values(), 12)}"


def listing(items: Iterable[str], most: int = 4) -> str:
    """Join the items with commas, with a count in place of those past `most`."""
    names = list(items)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def one_line(text: object, most: int = 300) -> str:
    """Return text from a library in a form that fits the middle of a message."""
    line = " ".join(str(text).split()).rstrip(".")
    return line if len(line) <= most else line[:most] + "..."
