"""Data for a model whose signatures feed each other: a function that calls them, and what to call it on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Driven:
    """`function(model, item)` runs the model on one of the `items`, as an application would, and returns its answer.

    `model(signature, **inputs)` returns a dictionary of real values. An input that is left out keeps its last value,
    and state gets the output that feeds it, or zeros on a new item. The answer is text, tokens or an array, or a
    dictionary or a tuple of those. `items` is an iterable, or a path or a source, whose samples come as dictionaries.
    """

    function: Callable[..., Any]
    items: Any
