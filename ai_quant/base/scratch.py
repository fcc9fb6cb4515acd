"""Temporary files and folders."""

import tempfile
from typing import Any

PREFIX = "ai_quant_"


class SpooledFile(tempfile.SpooledTemporaryFile):  # type: ignore[type-arg]
    """A file that stays in memory up to `max_bytes`, and is a nameless temporary file from then on."""

    def __init__(self, max_bytes: int) -> None:
        super().__init__(max_bytes, prefix=PREFIX)

    def readinto(self, buffer: Any) -> int:
        """Fill the buffer. The base class has this only from Python 3.11."""
        return self._file.readinto(buffer)  # type: ignore[attr-defined]
