"""The user's own kernels for custom ops. They are named in the environment, so child processes load them too."""

import ctypes
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from ai_quant.base.files import PathLike
from ai_quant.errors import InterpreterError, one_line

DELEGATES = "AI_QUANT_DELEGATES"
REGISTERERS = "AI_QUANT_REGISTERERS"
_SYMBOL_MARK = "="


@contextmanager
def custom_kernels(
    delegates: Iterable[PathLike] | PathLike = (), registerers: Iterable[tuple[PathLike, str]] = ()
) -> Iterator[None]:
    """Within this block, every interpreter of the process loads these libraries.

    A delegate exports `tflite_plugin_create_delegate`. A registerer is a library and the name of its
    function that adds ops to a `MutableOpResolver`.
    """
    paths = [delegates] if isinstance(delegates, str | os.PathLike) else delegates
    added = {
        DELEGATES: [_existing(path) for path in paths],
        REGISTERERS: [f"{_existing(path)}{_SYMBOL_MARK}{symbol}" for path, symbol in registerers],
    }
    before = {name: os.environ.get(name) for name in added if added[name]}
    os.environ.update({name: os.pathsep.join([*_listed(name), *added[name]]) for name in before})
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def interpreter_options() -> dict[str, Any]:
    """Return the keywords that make an `InterpreterWithCustomOps` load the user's kernels, if there are any."""
    delegates = _listed(DELEGATES)
    registerers = _listed(REGISTERERS)
    if not delegates and not registerers:
        return {}
    from ai_edge_litert.interpreter import load_delegate

    for path in delegates:
        _load(path, "tflite_plugin_create_delegate")
    symbols = []
    for registerer in registerers:
        path, _, symbol = registerer.rpartition(_SYMBOL_MARK)
        symbols.append(_load(path, symbol))
    return {"experimental_delegates": list(map(load_delegate, delegates)), "custom_op_registerers": symbols}


def _listed(variable: str) -> list[str]:
    return [item for item in os.environ.get(variable, "").split(os.pathsep) if item]


def _existing(path: PathLike) -> str:
    if not os.path.isfile(path):
        raise InterpreterError(f"{path}: no such library; check the path")
    return os.path.abspath(path)


@cache
def _load(path: str, symbol: str) -> str:
    try:
        # LiteRT looks a registerer up among the process's global symbols.
        getattr(ctypes.CDLL(path, ctypes.RTLD_GLOBAL), symbol)
    except (OSError, AttributeError) as cause:
        raise InterpreterError(f"{path}: cannot load {symbol} from it ({one_line(cause)}); check the build") from None
    return symbol
