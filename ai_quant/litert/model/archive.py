"""The ZIP of label files that LiteRT's metadata tools append to a model."""

import copy
import io
import shutil
import struct
import zipfile
from dataclasses import dataclass
from typing import BinaryIO

from ai_quant.errors import ModelError
from ai_quant.litert.model.bundle import ZIP_DAMAGE
from ai_quant.litert.model.source import ModelSource

MAX_UNPACKED_BYTES = 1 << 30
_END_RECORD = b"PK\x05\x06"  # it starts the record that ends a ZIP
_END_RECORD_BYTES = 22  # the last two give the length of a comment, which follows
_MAX_COMMENT = 0xFFFF


@dataclass(frozen=True)
class Archive:
    """A ZIP at the end of a model's file, with the names of the files in it."""

    source: ModelSource
    names: tuple[str, ...]

    def append_to(self, file: BinaryIO) -> None:
        """Write the archive at the file's position. Its offsets are absolute, so it is built anew."""
        with _reopen(self.source) as stream, zipfile.ZipFile(stream) as old, zipfile.ZipFile(file, "w") as new:
            new.comment = old.comment
            for entry in old.infolist():
                with old.open(entry) as reader, new.open(copy.copy(entry), "w") as writer:
                    shutil.copyfileobj(reader, writer)


def find_archive(source: ModelSource) -> Archive | None:
    """Return the ZIP that ends the file, if there is one. A damaged one is an error."""
    tail = bytes(source.content[-(_END_RECORD_BYTES + _MAX_COMMENT) :])
    record = tail[tail.rfind(_END_RECORD) :]
    if len(record) < _END_RECORD_BYTES:
        return None
    # Weights can hold the record's four bytes by chance. A real one ends the file with its comment.
    (comment_bytes,) = struct.unpack_from("<H", record, _END_RECORD_BYTES - 2)
    if len(record) != _END_RECORD_BYTES + comment_bytes:
        return None
    try:
        with _reopen(source) as stream, zipfile.ZipFile(stream) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise zipfile.BadZipFile("it unpacks to more than the limit of 1 GiB")
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"{damaged} is damaged")
            return Archive(source, tuple(archive.namelist()))
    except ZIP_DAMAGE as cause:
        raise ModelError(f"{source.name}: its appended ZIP cannot be read ({cause}); get a fresh copy") from None


def _reopen(source: ModelSource) -> BinaryIO:
    model = bytes(source.content) if source.weights else source.runnable
    return io.BytesIO(model) if isinstance(model, bytes) else model.open("rb")
