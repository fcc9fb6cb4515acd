"""The last line of defence against damaged models: no reader can check all that each kernel asks of its operands."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from ai_quant.errors import AiQuantError
from ai_quant.model.reader import damaged
from ai_quant.model.source import ModelSource
from ai_quant.runtime.isolated import RunRequest, sandbox

_OWN_CODE = {"ai_quant", "numpy", *sys.stdlib_module_names}


@contextmanager
def blaming_damage(source: ModelSource) -> Iterator[None]:
    """If a stage trips over a model that LiteRT refuses too, raise a `ModelError` with LiteRT's reason."""
    try:
        yield
    except (AiQuantError, OSError):
        raise
    except Exception as error:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
        if all(name.partition(".")[0] in _OWN_CODE for name in modules) and (reason := _refusal(source)):
            raise damaged(source.name, f"LiteRT refuses it: {reason}") from error
        raise


def _refusal(source: ModelSource) -> str | None:
    with sandbox(()) as box:
        (outcome,) = box.run(RunRequest(box.file_of(source.runnable), (), xnnpack=False, load_only=True))
    # A model with a custom op may well be sound.
    return None if "custom op" in (outcome.error or "") else outcome.error
