"""Load a container in LiteRT-LM, the runtime of chat models, and prompt it."""

import importlib.util
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ai_quant.base.scratch import scratch_folder
from ai_quant.errors import InterpreterError, one_line
from ai_quant.litert.model.file_names import result_suffix
from ai_quant.litert.runtime.limits import run_seconds
from ai_quant.litert.runtime.session import quiet
from ai_quant.litert.runtime.worker import worker

PROMPT = "What is the capital of France?"
_REPLY_TOKENS = 24


def is_installed() -> bool:
    return importlib.util.find_spec("litert_lm") is not None


def reply_of(container: Path) -> str:
    """Return the start of the greedy reply to `PROMPT`. Like the others here, it raises `InterpreterError`."""
    return str(_ask(container, 1, "reply", PROMPT, _REPLY_TOKENS))


def answer_of(container: Path, length: int, request: str) -> list[int]:
    """Return the tokens of the greedy answer."""
    return list(_ask(container, length // _REPLY_TOKENS, "answer", request, length))


def log_likelihoods(container: Path, texts: Sequence[tuple[str, str]]) -> list[float]:
    """Return the logarithm of the probability of each token in the second part of each text."""
    return list(_ask(container, 4 * len(texts), "score", [list(parts) for parts in texts]))


def _ask(container: Path, runs: int, *arguments: Any) -> Any:
    """Call a method of `Chat` in a child process, which gets the time of so many runs."""
    with scratch_folder() as folder:
        if container.suffix != (suffix := result_suffix(container)):  # by which alone the runtime knows the format
            container = Path(shutil.copyfile(container, folder / f"model{suffix}"))
        with worker(Chat, runs * run_seconds(), str(container)) as child:
            return child.call("run", *arguments)


class Chat:
    """The child's side."""

    def __init__(self, path: str) -> None:
        self._path = path

    def run(self, method: str, *arguments: Any) -> Any:
        try:
            with quiet():
                import litert_lm

                self._greedy = litert_lm.SamplerConfig(top_k=1)
                # Without ":nocache" it would leave its packed weights beside the model.
                with litert_lm.Engine(
                    self._path, litert_lm.Backend.CPU(thread_count=1), cache_dir=":nocache"
                ) as engine:
                    return getattr(self, method)(engine, *arguments)
        except (RuntimeError, ValueError, OSError) as cause:
            raise InterpreterError(one_line(cause)) from None

    def reply(self, engine: Any, prompt: str, length: int) -> str:
        with engine.create_conversation(sampler_config=self._greedy, max_output_tokens=length) as conversation:
            return "".join(part.get("text", "") for part in conversation.send_message(prompt).get("content", ()))

    def answer(self, engine: Any, request: str, length: int) -> list[int]:
        reply = self.reply(engine, request, length)
        return list(engine.tokenize(reply)) if reply else []

    def score(self, engine: Any, texts: list[list[str]]) -> list[float]:
        scores = []
        for read, scored in texts:
            with engine.create_session(apply_prompt_template=False) as session:
                session.run_prefill([read])
                scores += session.run_text_scoring([scored], store_token_lengths=True).token_scores[0]
        return scores
