"""The last line of defence against damaged models: no reader can check all that each kernel asks of its operands."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from ai_quant.errors import AiQuantError
from ai_quant.litert.model.source import ModelSource
from ai_quant.litert.model.unpacking import damaged
from ai_quant.litert.runtime.model_process import RunRequest
from ai_quant.litert.runtime.recording import record

_OWN_CODE = {"ai_quant", "numpy", *sys.stdlib_module_names}


@contextmanager
def blaming_damage(source: ModelSource) -> Iterator[None]:
    """If a step trips over a model that LiteRT refuses too, raise a `ModelError` with LiteRT's reason."""
    try:
        yield
    except (AiQuantError, OSError):
        raise
    except Exception as error:
        reason = _refusal(source) if _is_from_own_code(error) else None
        if reason:
            raise damaged(source.name, f"LiteRT refuses it: {reason}") from error
        raise


def _is_from_own_code(error: Exception) -> bool:
    """Return whether the traceback is free of a user's code, whose errors are no sign of damage."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return all(name.partition(".")[0] in _OWN_CODE for name in modules)


def _refusal(source: ModelSource) -> str | None:
    """Return the reason for which LiteRT does not load the model, if that shows damage."""
    error = record(RunRequest(source.runnable, (), xnnpack=False, load_only=True)).error
    # A model with a custom op may well be sound.
    return None if error is None or "custom op" in error.reason else error.reason
