"""Turn the bytes of a user's text file into text."""

import codecs

_ENCODINGS = ["utf-8", "cp1252"]  # unless a byte-order mark names another; Excel writes the second on Western Windows
_ANY_BYTES = "iso-8859-1"  # it never fails, so the library does not go on to guess


def decoded(content: bytes) -> str | None:
    """Return the text in `content` without its byte-order mark, or None if it is not text."""
    if content in (b"", codecs.BOM_UTF8):  # of which the library logs a complaint
        return ""
    from bs4 import UnicodeDammit

    found = UnicodeDammit(content, user_encodings=[*_ENCODINGS, _ANY_BYTES])
    text = found.unicode_markup or ""
    # UTF-16 without a mark passes for UTF-8 with a zero beside each letter. A later zero may be a stray one.
    return None if found.original_encoding == _ANY_BYTES or "\0" in text[:4] else text
