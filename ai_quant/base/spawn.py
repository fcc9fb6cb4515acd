"""Start other processes: a Python that runs one of this package's modules, or an outside program."""

import os
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ai_quant.base.children import PARENT_VARIABLE, can_fork, end_with_thread
from ai_quant.base.cleanup import Cleanup

if TYPE_CHECKING:
    import subprocess

# As `python -P -m`, which Python 3.10 lacks: no file in the working folder may stand in for a module.
_RUN_MODULE = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "import runpy; runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def spawn(
    module: str, arguments: Sequence[str | os.PathLike[str]], environment: Mapping[str, str], **options: Any
) -> "subprocess.Popen[bytes]":
    """Start `python -m module` with these environment variables. `options` are those of `subprocess.Popen`."""
    import subprocess

    # The child must import this copy of the package, however the parent found it.
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))
    command = [sys.executable, "-c", _RUN_MODULE, module, *arguments]
    environment = {**environment, "PYTHONPATH": search_path, PARENT_VARIABLE: str(os.getpid())}
    return subprocess.Popen(command, env=environment, **options)


def run_program(command: Sequence[str | os.PathLike[str]], environment: Mapping[str, str], seconds: float) -> bytes:
    """Run an outside program, and return all that it printed. Raises `subprocess.TimeoutExpired` after `seconds`."""
    from subprocess import DEVNULL, PIPE, Popen

    # It has no `Watchdog`, so only Linux can end it if this process is killed outright.
    tie = partial(end_with_thread, os.getpid()) if can_fork() else None
    child = Popen(command, env=environment, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, preexec_fn=tie)
    return b"".join(output_of(child, seconds))


def output_of(child: "subprocess.Popen[bytes]", seconds: float | None = None) -> tuple[bytes, bytes]:
    """Wait for a child, and return its output and its error output. It ends if the wait does."""
    kill = Cleanup(child.kill)
    with child:
        try:
            return child.communicate(timeout=seconds)
        finally:
            kill()
