"""Load a container in LiteRT-LM, the runtime of chat models, and prompt it."""

import importlib.util
import shutil
from pathlib import Path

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
    """Return the start of the greedy reply to `PROMPT`, from a child process. Raises `InterpreterError`."""
    with scratch_folder() as folder:
        if container.suffix != (suffix := result_suffix(container)):  # by which alone the runtime knows the format
            container = Path(shutil.copyfile(container, folder / f"model{suffix}"))
        with worker(Chat, run_seconds(), str(container)) as child:
            return str(child.call("reply", PROMPT))


class Chat:
    """The child's side."""

    def __init__(self, path: str) -> None:
        self._path = path

    def reply(self, prompt: str) -> str:
        try:
            with quiet():
                return self._reply(prompt)
        except (RuntimeError, ValueError, OSError) as cause:
            raise InterpreterError(one_line(cause)) from None

    def _reply(self, prompt: str) -> str:
        import litert_lm

        greedy = litert_lm.SamplerConfig(top_k=1)
        # Without ":nocache" it would leave its packed weights beside the model.
        with (
            litert_lm.Engine(self._path, litert_lm.Backend.CPU(thread_count=1), cache_dir=":nocache") as engine,
            engine.create_conversation(sampler_config=greedy, max_output_tokens=_REPLY_TOKENS) as conversation,
        ):
            return "".join(part.get("text", "") for part in conversation.send_message(prompt).get("content", ()))
