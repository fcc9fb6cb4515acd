"""A model's own way from text to tokens: its tokenizer, its start token and its chat template."""

import importlib
import os
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ai_quant.base.files import PathLike, parse_json, read_text
from ai_quant.base.input_files import record_inputs
from ai_quant.errors import DataError, one_line
from ai_quant.language.documents import Chat, Document
from ai_quant.litert.model.container import HUGGING_FACE_TOKENIZER, LLM_METADATA, SENTENCEPIECE_TOKENIZER
from ai_quant.litert.model.source import ModelSource

Encode = Callable[[str], list[int]]
_MAX_BYTES = 256 << 20
_SIZE_PREFIX_BYTES = 8  # a container has the size of the JSON before its compressed bytes
# The numbers of fields in LiteRT-LM's llm_metadata.proto and token.proto.
_START_TOKEN, _AFFIXES, _JINJA_TEMPLATE = 1, 3, 7
_TOKEN_IDS, _TOKEN_TEXT = 1, 2
_AFFIX_FIELDS = {"user": 1, "assistant": 2, "system": 3}
_PREFIX, _SUFFIX = 1, 2


@dataclass(frozen=True, eq=False)
class Tokenizer:
    """Turns texts and chats into the tokens that the runtime would feed."""

    name: str  # in messages
    encode: Encode
    start: tuple[int, ...] = ()
    template: str | None = None  # in Jinja
    affixes: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # by role, where there is no template

    def tokens(self, document: Document, awaits_reply: bool = False) -> list[int]:
        """Return a document's tokens. With `awaits_reply`, a chat ends where the assistant is to write."""
        text = document if isinstance(document, str) else self._render(document, awaits_reply)
        tokens = self.encode(text.encode(errors="replace").decode())  # JSON can hold half of an emoji
        return tokens if tuple(tokens[: len(self.start)]) == self.start else [*self.start, *tokens]

    def _render(self, chat: Chat, awaits_reply: bool) -> str:
        if self.template is None:
            turns = [message["content"].join(self.affixes.get(message["role"], ("", "\n\n"))) for message in chat]
            if awaits_reply:
                turns.append(self.affixes.get("assistant", ("", ""))[0])
            return "".join(turns)
        from jinja2.sandbox import ImmutableSandboxedEnvironment  # the template comes with the model

        def refuse(message: str) -> None:
            raise ValueError(message)

        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        names = {"raise_exception": refuse, "strftime_now": lambda _: "", "bos_token": "", "eos_token": ""}
        try:
            return jinja.from_string(self.template).render(messages=chat, add_generation_prompt=awaits_reply, **names)
        except Exception as cause:
            fix = "correct the chat, or give plain text"
            raise DataError(f"{self.name}: the chat template refuses a chat ({one_line(cause)}); {fix}") from None


def tokenizer_of_container(whole: ModelSource) -> Tokenizer | None:
    """Return the tokenizer that a container holds, if any, with what its metadata says of prompts."""
    contents = {
        section.kind: whole.section(section).content
        for section in whole.container.sections
        if section.kind in (HUGGING_FACE_TOKENIZER, SENTENCEPIECE_TOKENIZER, LLM_METADATA)
    }
    if HUGGING_FACE_TOKENIZER in contents:
        packed = contents[HUGGING_FACE_TOKENIZER][_SIZE_PREFIX_BYTES:]
        encode = _hugging_face(lambda: zlib.decompressobj().decompress(packed, _MAX_BYTES).decode(), whole.name)
    elif SENTENCEPIECE_TOKENIZER in contents:
        encode = _sentencepiece(lambda: bytes(contents[SENTENCEPIECE_TOKENIZER]), whole.name)
    else:
        return None
    message = _library("google.protobuf.message", whole.name)
    try:
        return _with_metadata(whole.name, encode, _fields(bytes(contents.get(LLM_METADATA, b""))))
    except (message.DecodeError, UnicodeDecodeError):
        raise DataError(f"{whole.name}: its LLM metadata is damaged; get a fresh copy") from None


def tokenizer_of_path(path: PathLike) -> Tokenizer:
    """Load a tokenizer.json, a SentencePiece model, the tokenizer of a container, or a folder that holds one."""
    file = Path(path)
    if file.is_dir():
        file = next((own for name in ("tokenizer.json", "tokenizer.model") if (own := file / name).is_file()), file)
    if not file.is_file():
        raise DataError(
            f"{os.fspath(path)}: no tokenizer is there; name a tokenizer.json or a SentencePiece .model file"
        )
    record_inputs(file)
    if file.suffix.lower() == ".litertlm":
        tokenizer = tokenizer_of_container(ModelSource.open_whole(file))
        if tokenizer is None:
            raise DataError(f"{file}: it holds no tokenizer; name a tokenizer.json or a SentencePiece .model file")
        return tokenizer
    if file.suffix.lower() == ".json":
        encode = _hugging_face(lambda: read_text(file, DataError, _MAX_BYTES), str(file))
    else:
        encode = _sentencepiece(file.read_bytes, str(file))
    return _with_files_beside(file, encode)


def _with_files_beside(file: Path, encode: Encode) -> Tokenizer:
    """Add the start token and the chat template from the files that Hugging Face saves beside a tokenizer."""
    config_file = file.with_name("tokenizer_config.json")
    template_file = file.with_name("chat_template.jinja")
    config = {}
    if config_file.is_file():
        config = parse_json(read_text(config_file, DataError, _MAX_BYTES), config_file, DataError)
    if not isinstance(config, dict):
        raise DataError(f"{config_file}: it is no JSON object; get a fresh copy")
    template = (
        read_text(template_file, DataError, _MAX_BYTES) if template_file.is_file() else config.get("chat_template")
    )
    start = config.get("bos_token") if config.get("add_bos_token") else None
    tokens = tuple(encode(start)) if isinstance(start, str) else ()
    return Tokenizer(str(file), encode, tokens, template if isinstance(template, str) else None)


def _with_metadata(name: str, encode: Encode, metadata: Mapping[int, Any]) -> Tokenizer:
    start = _fields(metadata.get(_START_TOKEN, b""))
    tokens = encode(start[_TOKEN_TEXT].decode()) if _TOKEN_TEXT in start else _packed_ids(start.get(_TOKEN_IDS, b""))
    roles = _fields(metadata.get(_AFFIXES, b""))
    affixes = {}
    for role, number in _AFFIX_FIELDS.items():
        if number in roles:
            own = _fields(roles[number])
            affixes[role] = own.get(_PREFIX, b"").decode(), own.get(_SUFFIX, b"").decode()
    return Tokenizer(name, encode, tuple(tokens), metadata.get(_JINJA_TEMPLATE, b"").decode() or None, affixes)


def _fields(message: bytes) -> dict[int, bytes]:
    """Return the strings and the nested messages of a protocol buffer, by their numbers."""
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.unknown_fields import UnknownFieldSet

    found = UnknownFieldSet(Empty.FromString(message))
    return {own.field_number: own.data for own in found if isinstance(own.data, bytes)}


def _packed_ids(message: bytes) -> list[int]:
    """Return the integers in field 1 of a protocol buffer."""
    from google.protobuf.descriptor_pb2 import SourceCodeInfo

    return list(SourceCodeInfo.Location.FromString(message).path)  # a message of that very layout


def _hugging_face(read: Callable[[], str], name: str) -> Encode:
    library = _library("tokenizers", name)
    try:
        tokenizer = library.Tokenizer.from_str(read())
        if hasattr(tokenizer, "compile"):  # from version 1.0; the exporter's environment has an older one
            tokenizer.truncation = tokenizer.padding = None
            tokenizer = tokenizer.compile()
        else:
            tokenizer.no_truncation()
            tokenizer.no_padding()
    except DataError:
        raise
    except Exception as cause:  # the library raises no narrower kind
        raise _unreadable(name, cause) from None
    return lambda text: [int(token) for token in tokenizer.encode(text, add_special_tokens=False).ids]


def _sentencepiece(read: Callable[[], bytes], name: str) -> Encode:
    library = _library("sentencepiece", name)
    try:
        processor = library.SentencePieceProcessor()
        processor.LoadFromSerializedProto(read())
    except (RuntimeError, OSError, ValueError) as cause:
        raise _unreadable(name, cause) from None
    return lambda text: list(processor.encode(text))


def _unreadable(name: str, cause: Exception) -> DataError:
    return DataError(f"{name}: the tokenizer cannot be read ({one_line(cause, 120)}); name a sound one (--tokenizer)")


def _library(module: str, name: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise DataError(
            f'{name}: its tokenizer needs {module}; run `pip install ".[text]"` in ai_quant\'s folder'
        ) from None
