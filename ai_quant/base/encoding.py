"""Turn the bytes of a user's text file into text."""

from typing import BinaryIO

# The library takes "utf_16" only after a byte-order mark. Windows-1252 is what Excel writes on Western Windows.
_NARROW_ENCODINGS = ["utf_16", "cp1252"]
_WIDE_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
_UTF_8 = "utf_8_sig"  # it reads text with a byte-order mark or without
_PIECE_BYTES = 1 << 20
_CODE_UNIT_BYTES = 4  # of UTF-32, and a whole number of the others' units


def encoding_of(content: bytes) -> str | None:
    """Return the codec that reads `content` and drops its byte-order mark, or None if it is not text.

    The library goes by which letters are likely, and a short file has too few: left to choose among all the encodings,
    it reads "25°C" in UTF-8 as Windows-1252, and "café" in Windows-1252 as UTF-16. So it is asked only what the bytes
    leave open. That also keeps its import out of the start-up.
    """
    is_wide = _is_wide(content)
    if not is_wide and _is_utf_8(content):
        return _UTF_8
    from charset_normalizer import from_bytes

    candidates = _WIDE_ENCODINGS if is_wide else _NARROW_ENCODINGS
    # Under the usual threshold, a short file with one odd character counts as no text.
    match = from_bytes(content, cp_isolation=candidates, threshold=1.0, preemptive_behaviour=False).best()
    return None if match is None else match.encoding


def encoding_of_stream(file: BinaryIO) -> str | None:
    """Return the codec of a file that may be too large for memory. Its first piece that is not ASCII decides."""
    while piece := bytearray(file.read(_PIECE_BYTES)):
        if piece.isascii() and not _is_wide(piece):
            continue
        # The piece must not end within a character.
        while piece[-1] >= 0x80 and len(piece) < 2 * _PIECE_BYTES:
            more = file.read(_CODE_UNIT_BYTES)
            if not more:
                break
            piece += more
        return encoding_of(bytes(piece))
    return _UTF_8


def _is_wide(content: bytes | bytearray) -> bool:
    """Return whether text starts as UTF-16 or UTF-32 does, with a zero byte. A later zero may be a stray one."""
    return 0 in content[:_CODE_UNIT_BYTES]


def _is_utf_8(content: bytes) -> bool:
    try:
        content.decode(_UTF_8)
    except UnicodeDecodeError:
        return False
    return True
