"""What every kind of data file offers."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from ai_quant.base.files import PathLike
from ai_quant.litert.model.graph import Graph, Signature, Tensor

SYNTHETIC = "synthetic"  # as a path, unless a file or a folder has that name
SPLITS = frozenset("train training val valid validation test testing dev eval evaluation calib calibration".split())  # noqa: SIM905

ClassesLike = PathLike | Sequence[str]


class Part(NamedTuple):
    """Arrays or columns keyed by input, with samples along their first axis; or else a stream of samples."""

    name: str  # in messages
    values: Mapping[Any, Any] | Iterable[Any]


@dataclass
class Notes:
    """What a source tells of its samples when it is opened."""

    files: Sequence[Path] = ()  # of a folder, in the order of the samples, in which subfolders take turns
    classes: ClassesLike | None = None  # the names of the model's classes, if the user gave them
    class_names: dict[int, str] = field(default_factory=dict)  # by number, where the labels were names
    guess: str | None = None  # that nothing states how the values are scaled, and how to state it
    scalings: Sequence["DataSource"] = ()  # under a guess: the same pictures, in each plausible scaling
    doubts: dict[str, bool] = field(default_factory=dict)  # what looks wrong, and whether that is sure
    synthesized: list[str] = field(default_factory=list)  # what each synthetic input holds, in words
    are_lifelike: bool = False  # synthetic samples give about the ranges that real ones would


@dataclass(frozen=True)
class Wanted:
    """What a model asks of its data."""

    graph: Graph
    state: Mapping[str, Mapping[str, str]]
    warn: Callable[[str], None]
    notes: Notes
    signatures: Sequence[Signature]  # those that the data is for

    def inputs(self, signature: Signature) -> dict[str, Tensor]:
        """Return the inputs that the user must give. The others are fed from outputs."""
        fed = self.state.get(signature.key, {})
        return {name: self.graph.tensors[tensor] for name, tensor in signature.inputs.items() if name not in fed}


@dataclass(frozen=True)
class DataSource(ABC):
    """A path, and how to read it. It is itself path-like, so it can stand wherever a path can."""

    path: PathLike
    is_synthetic: ClassVar[bool] = False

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


def names_synthetic(data: object) -> bool:
    """Return whether the data asks for synthetic samples, by their source or by their name."""
    if isinstance(data, DataSource):
        return data.is_synthetic
    return isinstance(data, str | os.PathLike) and os.fspath(data) == SYNTHETIC and not os.path.exists(data)
