"""Where a model's bytes come from: a mapped file, a section of a container, or memory."""

import mmap
import os
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from pathlib import Path

import numpy as np

from ai_quant.base.files import PathLike, open_for_writing
from ai_quant.base.input_files import record_inputs
from ai_quant.base.progress import track
from ai_quant.base.scratch import ScratchFolder, blaming_scratch
from ai_quant.errors import ModelError, listing
from ai_quant.litert.model import checkpoint, foreign, from_torch
from ai_quant.litert.model.constants import COPY_BYTES, Stored, release_pages
from ai_quant.litert.model.container import read_container
from ai_quant.litert.model.file_names import MODEL_SUFFIX
from ai_quant.litert.model.sections import BUNDLE_SUFFIX, MAGIC, Container, Section, container_suffix, place

ModelLike = PathLike | bytes | bytearray | memoryview | foreign.KerasModel | from_torch.TorchModel
# A fingerprint reads at most 4 MiB, so that its time does not grow with the model. Saved statistics hold it.
_FINGERPRINT_PIECES = 256
_PIECE_BYTES = 1 << 14
_COPY_TO_MEMORY_BYTES = 1 << 24  # a larger section of a container runs from a temporary file


@dataclass(frozen=True, eq=False)
class ModelSource:
    """The bytes of a model or a container, and where they came from."""

    content: bytes | mmap.mmap | memoryview
    path: Path | None = None
    converted_from: Path | None = None  # a Keras file, a SavedModel, a checkpoint or a container
    selector: str | None = None  # of a section
    title: str = "the model"  # in messages, if it has no path
    whole: "ModelSource | None" = None  # the container of a section
    weights: Mapping[str, memoryview] = field(default_factory=dict)  # of a section: its external weights, by group
    folder: ScratchFolder | None = None  # it holds `path`, and goes when the source does
    warnings: tuple[str, ...] = ()  # of its conversion

    @classmethod
    def open(cls, model: "ModelLike | ModelSource") -> "ModelSource":
        """Open one model. A container stands for the only model in it."""
        source = cls.open_whole(model)
        return source.select(None) if source.is_container else source

    @classmethod
    def open_whole(cls, model: "ModelLike | ModelSource") -> "ModelSource":
        """Open a model or a container. The path "CONTAINER#MODEL_TYPE" names one model of a container."""
        if isinstance(model, ModelSource):
            record_inputs(model.origin)
            return model
        if isinstance(model, bytes | bytearray | memoryview):
            return cls(bytes(model))
        if from_torch.is_torch(model):
            return cls(from_torch.convert(model), title=from_torch.NAME)
        if foreign.is_foreign(model):
            origin = foreign.origin_of(model)
            record_inputs(origin)
            return cls(foreign.convert(model), converted_from=origin)
        if not isinstance(model, str | os.PathLike):
            raise ModelError(f"a model is a path or bytes, not a {type(model).__name__}; pass a .tflite file")
        path = Path(model)
        if checkpoint.is_checkpoint(path):
            return cls._exported(path)
        if path.suffix in from_torch.FILE_SUFFIXES and _is_zip_or_pickle(path):
            fix = "load it yourself, and pass the module or the exported program to ai_quant.quantize"
            raise ModelError(f"{path}: loading a PyTorch file can run code, which ai_quant never does; {fix}")
        whole, _, selector = os.fspath(model).rpartition("#")
        if not os.path.exists(path) and os.path.isfile(whole):
            source = cls._map(Path(whole))
            if source.is_container:
                return source.select(selector)
        return cls._map(path)

    @classmethod
    def _exported(cls, model: Path) -> "ModelSource":
        folder = ScratchFolder()
        try:
            with blaming_scratch():
                path, warnings = checkpoint.export(model, folder.path)
        except BaseException:
            folder.remove()
            raise
        return replace(cls._map(path), converted_from=model, folder=folder, warnings=warnings)

    @classmethod
    def _map(cls, path: Path) -> "ModelSource":
        record_inputs(path)
        if os.path.exists(path) and not path.is_file():
            raise ModelError(f"{path}: not a regular file, a SavedModel or a checkpoint; pass a .tflite file")
        try:
            with path.open("rb") as file:
                is_empty = os.fstat(file.fileno()).st_size == 0
                return cls(b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), path)
        except OSError as cause:
            raise ModelError(f"{path}: cannot be read ({cause.strerror}); check the path") from None

    @property
    def name(self) -> str:
        name = str(self.origin or self.title)
        return f"{name}#{self.selector}" if self.selector else name

    @property
    def origin(self) -> Path | None:
        """The path that the user named, which no output may replace."""
        return self.converted_from or self.path

    @property
    def size(self) -> int:
        return len(self.content) + sum(map(len, self.weights.values()))

    @property
    def mapping(self) -> mmap.mmap | None:
        owner = self.content.obj if isinstance(self.content, memoryview) else self.content
        return owner if isinstance(owner, mmap.mmap) else None

    @property
    def fingerprint(self) -> str:
        """A short hash that tells models apart. Of a large file it reads evenly spaced pieces."""
        import hashlib

        digest = hashlib.sha256(str(self.size).encode())
        for raw in (np.frombuffer(content, np.uint8) for content in (self.content, *self.weights.values())):
            for start in range(0, len(raw), max(len(raw) // _FINGERPRINT_PIECES, _PIECE_BYTES)):
                piece = raw[start : start + _PIECE_BYTES]
                digest.update(piece.data)
                if self.mapping and self.size > _COPY_TO_MEMORY_BYTES:
                    release_pages(self.mapping, piece, ahead=True)
        return digest.hexdigest()[:16]

    @property
    def runnable(self) -> Path | bytes:
        """The model in a form that the interpreter takes."""
        if self.weights or (self.selector and self.size > _COPY_TO_MEMORY_BYTES):
            return self._extracted.path / "section.tflite"
        return self.path or bytes(self.content)

    def pieces(self) -> Iterator[memoryview]:
        """Yield all the bytes, of which only one piece is in memory at a time."""
        raw = np.frombuffer(self.content, np.uint8)
        pieces = Stored("uint8", raw.shape, None, raw, self.mapping).stored_bytes()
        return (piece.data for piece in track(pieces, "copying", "piece", -(-len(raw) // COPY_BYTES)))

    @property
    def is_container(self) -> bool:
        return self.suffix != MODEL_SUFFIX

    @property
    def suffix(self) -> str:
        return (self.selector is None and container_suffix(bytes(self.content[: len(MAGIC)]))) or MODEL_SUFFIX

    @cached_property
    def container(self) -> Container:
        if self.suffix == BUNDLE_SUFFIX:
            from ai_quant.litert.model.bundle import read_bundle

            return read_bundle(self.content, self.name)
        return read_container(self.content, self.name)

    def check_sums(self) -> None:
        """Refuse a container whose sections fail their checksums, as its result would get fresh ones."""
        for section in self.container.sections:
            pieces = () if section.crc is None else self.section(section).pieces()
            if reduce(lambda crc, piece: zlib.crc32(piece, crc), pieces, 0) != (section.crc or 0):
                raise ModelError(f"{self.name}: section {section.index} fails its checksum; get a fresh copy")

    def section(self, section: Section) -> "ModelSource":
        whole = memoryview(self.content)
        content, selector = whole[section.begin : section.end], self.container.selector(section)
        weights = {
            link.group: whole[slice(*place(link.weights))] for link in self.container.links if link.model == section
        }
        return ModelSource(content, converted_from=self.origin, selector=selector, whole=self, weights=weights)

    def select(self, selector: str | None) -> "ModelSource":
        """Return the one model of this container that has this type or index, or its only model if None."""
        models = self.container.models
        found = [s for s in models if selector is None or selector in (s.model_type, str(s.index))]
        if len(found) == 1:
            return self.section(found[0])
        if not models:
            raise ModelError(f"{self.name}: the container holds no TFLite model; check that it is the right file")
        selectors = listing((f"#{self.container.selector(section)}" for section in models), 8)
        problem = f"this takes one model, and it holds {len(found)}" if found else f'it has no model "{selector}"'
        raise ModelError(f"{self.name}: {problem}; end the path with one of {selectors}")

    @cached_property
    def _extracted(self) -> ScratchFolder:
        """A folder with this section as a file that holds all its weights. It goes when the source does."""
        folder = ScratchFolder()
        with blaming_scratch(), open_for_writing(folder.path / "section.tflite") as file:
            if self.weights:
                from ai_quant.litert.model.unpacking import graph_from_tables, unpack
                from ai_quant.litert.model.writer import write_model

                tables = unpack(self.content, self.name, self.weights)
                write_model(graph_from_tables(tables, self.name, self.mapping), file)
            else:
                file.writelines(self.pieces())
        return folder


def _is_zip_or_pickle(path: Path) -> bool:
    return os.path.isfile(path) and ModelSource._map(path).content[:2] in (b"PK", b"\x80\x02")
