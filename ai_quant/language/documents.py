"""Read a user's text: a plain file, JSON Lines of texts or chats, or a folder of either."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ai_quant.base.files import PathLike, files_under, parse_json, read_text
from ai_quant.base.input_files import record_inputs
from ai_quant.data.sources.base import DataSource
from ai_quant.data.sources.folders import ARRAY_SUFFIXES, RAW_SUFFIXES
from ai_quant.data.sources.text import TextFile
from ai_quant.errors import DataError

Chat = list[dict[str, str]]  # messages, each with a role and its content
Document = str | Chat

PLAIN_SUFFIXES = frozenset({".txt", ".text", ".md", ".rst"})
JSON_SUFFIXES = frozenset({".jsonl", ".ndjson", ".json"})
MAX_FILE_BYTES = 64 << 20
_ARRAYS = ARRAY_SUFFIXES | RAW_SUFFIXES
_TABLES = frozenset({".csv", ".tsv"})
_TEXT_KEYS = ("text", "content")
_CHAT_KEYS = ("messages", "conversations", "conversation")
_PROMPT_KEYS = ("prompt", "instruction", "question", "input")
_REPLY_KEYS = ("completion", "response", "answer", "output")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}


def is_text(data: Any) -> bool:
    """Tell whether a language model reads this data as text: a path that is no file or folder of arrays."""
    if isinstance(data, DataSource):
        return isinstance(data, TextFile)
    if not isinstance(data, str | os.PathLike):
        return False
    if os.path.isdir(data):
        suffixes = {file.suffix.lower() for file in files_under(data)}
        return suffixes.isdisjoint(_ARRAYS) and not suffixes.isdisjoint(PLAIN_SUFFIXES | JSON_SUFFIXES)
    return Path(data).suffix.lower() not in _ARRAYS | _TABLES


def read_documents(path: PathLike) -> list[Document]:
    """Return the documents of a file or a folder. Blank ones are left out."""
    record_inputs(path)
    documents: list[Document] = []
    for file in _text_files(path) if os.path.isdir(path) else [Path(path)]:
        content = read_text(file, DataError, MAX_FILE_BYTES).replace("\r\n", "\n").replace("\r", "\n")
        if "\0" in content:
            raise DataError(f"{file}: it is not text; pass plain text or JSON Lines")
        documents += _json_documents(content, file) if file.suffix.lower() in JSON_SUFFIXES else [content]
    documents = [document for document in documents if not isinstance(document, str) or document.strip()]
    if not documents:
        raise DataError(
            f"{os.fspath(path)}: it holds no text; give some, or leave it out for the model to write its own"
        )
    return documents


def _text_files(folder: PathLike) -> list[Path]:
    return sorted(file for file in files_under(folder) if file.suffix.lower() in PLAIN_SUFFIXES | JSON_SUFFIXES)


def _json_documents(content: str, file: Path) -> Iterator[Document]:
    """Yield the records of JSON Lines, or of a file that holds one list of them."""
    opening = content.lstrip().partition("\n")[0].rstrip()
    if opening == "[" or (file.suffix.lower() == ".json" and opening.startswith("[")):
        for number, record in enumerate(parse_json(content, file, DataError), 1):
            yield _document(record, f"{file}, record {number}")
        return
    for number, line in enumerate(content.split("\n"), 1):
        if line.strip():
            where = f"{file}, record on line {number}"
            yield _document(parse_json(line, where, DataError), where)


def _document(record: Any, where: str) -> Document:
    if isinstance(record, str):
        return record
    if isinstance(record, list) and record:
        return [_message(message, where) for message in record]
    if isinstance(record, Mapping):
        if record.get("text", "") is None and record.keys().isdisjoint(_CHAT_KEYS):
            return ""  # an empty cell of the table that it was exported from
        for key in (*_CHAT_KEYS, *_TEXT_KEYS):
            if isinstance(record.get(key), str | list):
                return _document(record[key], where)
        prompt, reply = (_joined(record, keys) for keys in (_PROMPT_KEYS, _REPLY_KEYS))
        if prompt:
            turns = {"user": prompt, "assistant": reply}
            return [{"role": role, "content": content} for role, content in turns.items() if content]
    raise DataError(f'{where}: it is neither a text nor a chat; give it the key "text", or "messages"')


def _joined(record: Mapping[str, Any], keys: tuple[str, ...]) -> str:
    return "\n\n".join(record[key] for key in keys if isinstance(record.get(key), str) and record[key])


def _message(message: Any, where: str) -> dict[str, str]:
    if isinstance(message, Mapping):
        role = message.get("role", message.get("from"))
        content = message.get("content", message.get("value")) or ""  # a call of a tool has none
        if isinstance(content, list):
            content = "".join(str(part.get("text", "")) if isinstance(part, Mapping) else str(part) for part in content)
        if isinstance(role, str) and isinstance(content, str):
            return {"role": _ROLES.get(role.lower(), role.lower()), "content": content}
    raise DataError(f'{where}: a message is not like {{"role": "user", "content": "Hello"}}; correct it there')
