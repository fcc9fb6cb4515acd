"""Measure tensor arenas in TFLite Micro's interpreter. It needs the environment of third_party/judges.txt.

    python -m benchmarks.tools.micro_arena QUESTIONS.json ANSWERS.json

The questions map each model's path to sizes. An answer has the bytes that the runtime reports as used, and for each
size whether the model loads in an arena of it.
"""

import json
import os
import re
import sys
import tempfile
from pathlib import Path

from tflite_micro.python.tflite_micro.runtime import Interpreter

AMPLE_BYTES = 1 << 28


def used_bytes(model: str, arena: int) -> int | None:
    """Return what the runtime says that it uses, or None if the model does not load. A failure may be a crash."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        if not os.fork():
            try:
                os.dup2(log.fileno(), 2)
                Interpreter.from_file(model, arena_size=arena).print_allocations()
            finally:
                os._exit(0)
        os.wait()
        log.seek(0)
        found = re.search(r"Arena allocation total (\d+)", log.read())
    return int(found[1]) if found else None


def main(questions: Path, answers: Path) -> None:
    found = {
        model: {"used": used_bytes(model, AMPLE_BYTES), "loads": [bool(used_bytes(model, size)) for size in sizes]}
        for model, sizes in json.loads(questions.read_text()).items()
    }
    answers.write_text(json.dumps(found))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
