"""What every kind of data file offers."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ai_quant.base.files import PathLike
from ai_quant.base.frozen import frozen
from ai_quant.model.graph import Graph, Signature, Tensor


class Part(NamedTuple):
    """Arrays or columns keyed by input, with samples along their first axis."""

    name: str  # in messages
    values: Mapping[Any, Any]


@frozen
class Wanted:
    """What a model asks of its data."""

    graph: Graph
    state: Mapping[str, Mapping[str, str]]
    warn: Callable[[str], None]

    def inputs(self, signature: Signature) -> dict[str, Tensor]:
        """Return the inputs that the user must give. The others are fed from outputs."""
        fed = self.state.get(signature.key, {})
        return {name: self.graph.tensors[tensor] for name, tensor in signature.inputs.items() if name not in fed}


@dataclass(frozen=True)
class DataSource(ABC):
    """A path, and how to read it. It is itself path-like, so it can stand wherever a path can."""

    path: PathLike

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    @property
    def side_files(self) -> tuple[PathLike, ...]:
        """The files that its options name, which no output may replace either."""
        classes = getattr(self, "classes", None)
        return (classes,) if isinstance(classes, str | os.PathLike) else ()

    @abstractmethod
    def open(self, wanted: Wanted) -> Callable[[], Iterable[Part]]:
        """Check what can be checked early, and return a function that starts a pass."""
