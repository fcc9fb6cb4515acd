"""The entry point of the command. It takes charge of signals before it imports anything slow."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence

from ai_quant.app.cli import console

_OBJECTS_PER_COLLECTION = 100_000


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit status. Without `argv`, it is that of this process."""
    words = list(sys.argv[1:] if argv is None else argv)
    as_json = "--json" in words
    interruption = _own_the_process(as_json) if argv is None else None

    from ai_quant.app.cli.outcome import run

    outcome = run(words, as_json)
    if interruption:
        interruption.prints_json = False  # or the output would hold two objects
    return outcome.deliver()


def _own_the_process(as_json: bool) -> console.Interruption | None:
    """Set up streams, garbage collection and signals, which only the program itself may change."""
    console.open_streams()
    # Modules and graphs are many objects that stay alive. Searching them for garbage took a third of the time.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    # Idle threads of BLAS sleep at once. They would spin for a tenth of a second, at the start and after each product.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    atexit.register(gc.freeze)
    # Windows removes no file that is open, so there Ctrl-C must unwind. It has no other signal that can be caught.
    return None if sys.platform == "win32" else console.Interruption(as_json)
