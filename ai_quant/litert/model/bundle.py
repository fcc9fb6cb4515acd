"""MediaPipe's .task bundle: a ZIP whose files are stored as they are, so that a runtime can map them."""

import copy
import io
import mmap
import struct
import zipfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO, cast

from ai_quant.errors import ModelError, listing, one_line
from ai_quant.litert.model.flat.reader import Damage
from ai_quant.litert.model.schema import FILE_IDENTIFIER
from ai_quant.litert.model.sections import (
    BINARY,
    LLM_METADATA,
    MAGIC,
    MODEL,
    SENTENCEPIECE_TOKENIZER,
    ZIP_MAGIC,
    Container,
    PiecesOf,
    Section,
    check_count,
    check_places,
)

ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError, RuntimeError, OSError)

_KINDS = {"TOKENIZER_MODEL": SENTENCEPIECE_TOKENIZER, "METADATA": LLM_METADATA}
_LOCAL_HEADER = struct.Struct("<4s22x2H")  # the magic, and the lengths of the name and of the extra field
_ALIGNMENT = 16  # as within a model; MediaPipe asks for 4
_PADDING = struct.Struct("<2H")  # the id of an extra field, and its length
_PADDING_ID = 0xD935  # which Android's tools use for the same purpose
_ZIP64_BYTES = 20  # of the extra field in the local header of a large file
_MOST_ENTRY_BYTES = 30 + 46 + 2 * (_PADDING.size + _ALIGNMENT + 28)  # both headers with their extra fields
_MOST_END_BYTES = 22 + 56 + 20
_ENCRYPTED = 1  # among an entry's flags


@dataclass(frozen=True)
class Bundle(Container):
    """The files of a bundle, one for each section."""

    lead: bytes  # the zeros that MediaPipe's bundler writes before the ZIP
    entries: tuple[zipfile.ZipInfo, ...]
    comment: bytes

    def write(self, file: BinaryIO, pieces_of: PiecesOf, change: Callable[[], str]) -> None:
        file.write(self.lead)
        with zipfile.ZipFile(file, "w") as archive:
            archive.comment = self.comment
            for section in self._in_order():
                entry = copy.copy(self.entries[section.index])
                is_large = 2 * entry.file_size > zipfile.ZIP64_LIMIT  # the new size is not known yet
                entry.extra, entry.file_size = b"", 0
                header_end = file.tell() + len(entry.FileHeader(False)) + _ZIP64_BYTES * is_large + _PADDING.size
                padding = bytes(-header_end % _ALIGNMENT)
                entry.extra = _PADDING.pack(_PADDING_ID, len(padding)) + padding
                with archive.open(entry, "w", force_zip64=is_large) as stream:
                    stream.writelines(pieces_of(section) or ())

    def _size(self, sizes: Mapping[Section, int]) -> int:
        names = sum(2 * len(entry.filename.encode()) + len(entry.comment) for entry in self.entries)
        headers = len(self.lead) + names + _MOST_ENTRY_BYTES * len(sizes) + _MOST_END_BYTES + len(self.comment)
        return headers + sum(sizes.values())


def read_bundle(content: Any, name: str) -> Bundle:
    """Read and check the directory of a bundle. `name` is for messages."""
    try:
        stream = cast(BinaryIO, content) if isinstance(content, mmap.mmap) else io.BytesIO(content)
        with zipfile.ZipFile(stream) as archive:
            entries, comment = tuple(archive.infolist()), archive.comment
        check_count(len(entries))
        if len({entry.filename for entry in entries}) < len(entries):
            raise Damage("two of its files have one name")
        packed = [e.filename for e in entries if e.compress_type != zipfile.ZIP_STORED or e.flag_bits & _ENCRYPTED]
        sections = () if packed else tuple(_section(index, entry, content) for index, entry in enumerate(entries))
        check_places(sections, 0, len(content))
    except (Damage, struct.error, *ZIP_DAMAGE) as cause:
        raise ModelError(f"{name}: the ZIP is truncated or damaged ({one_line(cause, 80)}); get a fresh copy") from None
    if packed:
        raise ModelError(
            f"{name}: not a TFLite model, it is a ZIP archive with compressed or encrypted files ({listing(packed)}); "
            "extract the model, or for a .task bundle store them as they are (zip -0)"
        )
    lead = bytes(content[: len(MAGIC)]).partition(ZIP_MAGIC)[0]
    bundle = Bundle("a task bundle", sections, (), lead, entries, comment)
    if not bundle.models:
        files = listing(entry.filename for entry in entries)
        raise ModelError(
            f"{name}: not a TFLite model, it is a ZIP archive of {files}; extract or convert the model in it"
        )
    return bundle


def _section(index: int, entry: zipfile.ZipInfo, content: Any) -> Section:
    magic, *lengths = _LOCAL_HEADER.unpack_from(content, entry.header_offset)
    if magic != ZIP_MAGIC or entry.header_offset < 0 or entry.file_size != entry.compress_size:
        raise Damage(f"file {index} is not where its directory says")
    begin = entry.header_offset + _LOCAL_HEADER.size + sum(lengths)
    is_model = entry.file_size >= 8 and content[begin + 4 : begin + 8] == FILE_IDENTIFIER
    # A chat model's file is named after its model type, in capitals.
    title = entry.filename.lower() if entry.filename.startswith("TF_LITE_") else entry.filename
    kind = MODEL if is_model else _KINDS.get(entry.filename, BINARY)
    return Section(index, kind, None if entry.filename in _KINDS else title, begin, begin + entry.file_size, entry.CRC)
