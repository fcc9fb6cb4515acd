"""Start another Python process that runs one of this package's modules."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ai_quant.base.children import PARENT_VARIABLE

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
