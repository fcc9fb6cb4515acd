"""Text for a language model, with the tokenizer that reads it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ai_quant.base.files import PathLike
from ai_quant.data.sources.base import DataSource, Part, Wanted
from ai_quant.errors import DataError


@dataclass(frozen=True)
class TextFile(DataSource):
    """Plain text, JSON Lines of texts or chats, or a folder of either.

    `tokenizer` is a tokenizer.json, a SentencePiece model, or a folder with one. A container has its own.
    """

    tokenizer: PathLike | None = None

    @property
    def side_files(self) -> tuple[PathLike, ...]:
        return (self.tokenizer,) if self.tokenizer else ()

    def open(self, wanted: Wanted) -> Callable[[], Iterable[Part]]:
        """Refuse: a language model reads its text as a `Text`, so only other models come here."""
        raise DataError(
            f"{self.path}: it is text, and {wanted.graph.source} does not turn tokens into logits for the next token; "
            "pass one array for each input, in a .npz file"
        )
