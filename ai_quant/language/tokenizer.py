"""A model's own way from text to tokens: its tokenizer, its start token and its chat template."""

import importlib
import os
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ai_quant.base.files import PathLike, parse_json, read_text
from ai_quant.base.input_files import record_inputs
from ai_quant.errors import DataError, one_line
from ai_quant.language.documents import Chat, Document
from ai_quant.litert.model.file_names import CONTAINER_SUFFIXES
from ai_quant.litert.model.sections import HUGGING_FACE_TOKENIZER, LLM_METADATA, SENTENCEPIECE_TOKENIZER
from ai_quant.litert.model.source import ModelSource

Encode = Callable[[str], list[int]]
_MAX_BYTES = 256 << 20
_SIZE_PREFIX_BYTES = 8  # a container has the size of the JSON before its compressed bytes
# The numbers of fields in LiteRT-LM's llm_metadata.proto and token.proto.
_START_TOKEN, _AFFIXES, _JINJA_TEMPLATE = 1, 3, 7
_TOKEN_IDS, _TOKEN_TEXT = 1, 2
_AFFIX_FIELDS = {"user": 1, "assistant": 2, "system": 3}
_PREFIX, _SUFFIX = 1, 2
# Those in MediaPipe's llm_params.proto, which most .task bundles hold instead, and in its prompt_template.proto.
_TASK_START_ID, _TASK_STOPS, _TASK_START_TEXT, _TASK_NORMALIZATIONS, _TASK_TURN, _TASK_AFFIXES = 4, 5, 6, 7, 8, 17
_TASK_PREFIX, _TASK_SUFFIX = 2, 3
_BYTES_TO_UNICODE = b"\x01"  # among the normalizations


class Vocabulary(NamedTuple):
    """A tokenizer of a library."""

    encode: Encode
    piece_id: Callable[[str], int | None] = lambda text: None  # where `encode` would spell a special token out

    def special(self, text: str) -> tuple[int, ...]:
        """Return a special token as LiteRT-LM finds it: as one piece, or else as text."""
        piece = self.piece_id(text)
        return tuple(self.encode(text)) if piece is None else (piece,)


class _Parts(list[dict[str, str]]):
    """A message's content, which a template that expects a string must not print."""

    def __repr__(self) -> str:
        raise TypeError("the content is a list of parts")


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
        # LiteRT-LM gives each content as a list of parts. Some templates read only that, and others only a string.
        in_parts = [{**message, "content": _Parts([{"type": "text", "text": message["content"]}])} for message in chat]
        texts, causes = [], []
        for messages in (in_parts, chat):
            try:
                template = jinja.from_string(self.template)
                texts.append(template.render(messages=messages, add_generation_prompt=awaits_reply, **names))
            except Exception as cause:
                causes.append(one_line(cause))
        if not texts:
            fix = "correct the chat, or give plain text"
            raise DataError(f"{self.name}: the chat template refuses a chat ({causes[-1]}); {fix}")
        return max(texts, key=lambda text: sum(message["content"].strip() in text for message in chat))


def tokenizer_of_container(whole: ModelSource) -> Tokenizer | None:
    """Return the tokenizer that a container holds, if any, with what its metadata says of prompts."""
    contents = {
        section.kind: whole.section(section).content
        for section in whole.container.sections
        if section.kind in (HUGGING_FACE_TOKENIZER, SENTENCEPIECE_TOKENIZER, LLM_METADATA)
    }
    if HUGGING_FACE_TOKENIZER in contents:
        packed = contents[HUGGING_FACE_TOKENIZER][_SIZE_PREFIX_BYTES:]
        vocabulary = _hugging_face(lambda: zlib.decompressobj().decompress(packed, _MAX_BYTES).decode(), whole.name)
    elif SENTENCEPIECE_TOKENIZER in contents:
        vocabulary = _sentencepiece(lambda: bytes(contents[SENTENCEPIECE_TOKENIZER]), whole.name)
    else:
        return None
    message = _library("google.protobuf.message", whole.name)
    try:
        metadata = _fields(bytes(contents.get(LLM_METADATA, b"")))
        is_mediapipes = isinstance(metadata.get(_TASK_STOPS), bytes)  # LiteRT-LM has a number there
        return (_with_task_metadata if is_mediapipes else _with_metadata)(whole.name, vocabulary, metadata)
    except (message.DecodeError, UnicodeDecodeError, TypeError, AttributeError):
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
    if file.suffix.lower() in CONTAINER_SUFFIXES:
        tokenizer = tokenizer_of_container(ModelSource.open_whole(file))
        if tokenizer is None:
            raise DataError(f"{file}: it holds no tokenizer; name a tokenizer.json or a SentencePiece .model file")
        return tokenizer
    if file.suffix.lower() == ".json":
        vocabulary = _hugging_face(lambda: read_text(file, DataError, _MAX_BYTES), str(file))
    else:
        vocabulary = _sentencepiece(file.read_bytes, str(file))
    return _with_files_beside(file, vocabulary)


def _with_files_beside(file: Path, vocabulary: Vocabulary) -> Tokenizer:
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
    template = template if isinstance(template, str) else None
    start = config.get("bos_token") if config.get("add_bos_token") or "bos_token" in (template or "") else None
    start = start.get("content") if isinstance(start, dict) else start
    return Tokenizer(
        str(file), vocabulary.encode, vocabulary.special(start) if isinstance(start, str) else (), template
    )


def _with_metadata(name: str, vocabulary: Vocabulary, metadata: Mapping[int, Any]) -> Tokenizer:
    start = _fields(metadata.get(_START_TOKEN, b""))
    ids = tuple(_packed_ids(start.get(_TOKEN_IDS, b"")))
    tokens = vocabulary.special(start[_TOKEN_TEXT].decode()) if _TOKEN_TEXT in start else ids
    affixes = _affixes(_fields(metadata.get(_AFFIXES, b"")), _PREFIX, _SUFFIX)
    return Tokenizer(name, vocabulary.encode, tokens, metadata.get(_JINJA_TEMPLATE, b"").decode() or None, affixes)


def _with_task_metadata(name: str, vocabulary: Vocabulary, metadata: Mapping[int, Any]) -> Tokenizer:
    ids = (metadata[_TASK_START_ID],) if _TASK_START_ID in metadata else ()
    tokens = vocabulary.special(metadata[_TASK_START_TEXT].decode()) if _TASK_START_TEXT in metadata else ids
    # The older form has one pair, whose suffix also opens the assistant's turn.
    turn = {_AFFIX_FIELDS["user"]: metadata[_TASK_TURN]} if _TASK_TURN in metadata else {}
    affixes = _affixes(_fields(metadata.get(_TASK_AFFIXES, b"")) or turn, _TASK_PREFIX, _TASK_SUFFIX)
    if _BYTES_TO_UNICODE not in metadata.get(_TASK_NORMALIZATIONS, b""):
        return Tokenizer(name, vocabulary.encode, tokens, None, affixes)
    # As in GPT-2, a byte that is no visible character of Latin-1 stands for the next free one after those.
    hidden = (byte for byte in range(256) if not chr(byte).isprintable() or chr(byte) == " ")
    visible = {byte: 256 + number for number, byte in enumerate(hidden)}

    def encode(text: str) -> list[int]:
        return vocabulary.encode(text.encode().decode("latin-1").translate(visible))

    return Tokenizer(name, encode, tokens, None, affixes)


def _affixes(roles: Mapping[int, bytes], prefix: int, suffix: int) -> dict[str, tuple[str, str]]:
    found = {role: _fields(roles[number]) for role, number in _AFFIX_FIELDS.items() if number in roles}
    return {role: (own.get(prefix, b"").decode(), own.get(suffix, b"").decode()) for role, own in found.items()}


def _fields(message: bytes) -> dict[int, Any]:
    """Return the integers, the strings and the nested messages of a protocol buffer, by their numbers."""
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.unknown_fields import UnknownFieldSet

    return {own.field_number: own.data for own in UnknownFieldSet(Empty.FromString(message))}


def _packed_ids(message: bytes) -> list[int]:
    """Return the integers in field 1 of a protocol buffer."""
    from google.protobuf.descriptor_pb2 import SourceCodeInfo

    return list(SourceCodeInfo.Location.FromString(message).path)  # a message of that very layout


def _hugging_face(read: Callable[[], str], name: str) -> Vocabulary:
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
    return Vocabulary(lambda text: [int(token) for token in tokenizer.encode(text, add_special_tokens=False).ids])


def _sentencepiece(read: Callable[[], bytes], name: str) -> Vocabulary:
    library = _library("sentencepiece", name)
    try:
        processor = library.SentencePieceProcessor()
        processor.LoadFromSerializedProto(read())
    except (RuntimeError, OSError, ValueError) as cause:
        raise _unreadable(name, cause) from None

    def piece_id(text: str) -> int | None:
        piece: int = processor.piece_to_id(text)
        return piece if processor.id_to_piece(piece) == text else None  # and not the id for unknown pieces

    return Vocabulary(lambda text: list(processor.encode(text)), piece_id)


def _unreadable(name: str, cause: Exception) -> DataError:
    return DataError(f"{name}: the tokenizer cannot be read ({one_line(cause, 120)}); name a sound one (--tokenizer)")


def _library(module: str, name: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise DataError(
            f'{name}: its tokenizer needs {module}; run `pip install ".[text]"` in ai_quant\'s folder'
        ) from None


def sliding_window_of(whole: ModelSource) -> int | None:
    """Return the window by which LiteRT-LM fills a local mask, if the container's executor metadata gives one."""
    found: Any = next(
        (whole.section(s).content for s in whole.container.sections if s.kind == "executor metadata"), b""
    )
    message = _library("google.protobuf.message", whole.name)
    try:
        for number in (1, 3, 3):  # in executor_metadata.proto: the language model's, its masks' settings, their window
            found = _fields(bytes(found)).get(number, b"")
    except message.DecodeError:
        raise DataError(f"{whole.name}: its executor metadata is damaged; get a fresh copy") from None
    return found if isinstance(found, int) and found > 0 else None
