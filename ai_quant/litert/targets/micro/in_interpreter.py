"""A script for any Python that has the package tflite-micro: `in_interpreter.py MODEL FOLDER OUTPUT_COUNT`.

It runs the model on FOLDER/inputs.npz, which has an array for each input, with samples along the first axis. It writes
the outputs alike to FOLDER/results.npz, with the smallest arena that loads the model under the key "arena".
"""

import os
import sys
from bisect import bisect_left
from pathlib import Path

import numpy as np

_LARGEST_ARENA = 1 << 30  # only the pages that the runtime touches cost memory
_STEP = 16


def main(path: str, folder: str, output_count: str) -> None:
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    model = Path(path).read_bytes()

    def loads(size: int) -> bool:
        child = os.fork()  # some kernels crash where memory runs out
        if not child:
            try:
                Interpreter.from_bytes(model, arena_size=size)
                os._exit(0)
            finally:
                os._exit(1)
        return os.waitpid(child, 0)[1] == 0

    interpreter = Interpreter.from_bytes(model, arena_size=_LARGEST_ARENA)
    rows = []
    for feed in zip(*np.load(Path(folder, "inputs.npz")).values(), strict=True):
        for index, value in enumerate(feed):
            interpreter.set_input(np.asarray(value), index)
        interpreter.invoke()
        rows.append([interpreter.get_output(index) for index in range(int(output_count))])
    sizes = range(_STEP, _LARGEST_ARENA + 1, _STEP)
    arena = sizes[bisect_left(sizes, True, key=loads)]
    np.savez(Path(folder, "results.npz"), *map(np.stack, zip(*rows, strict=True)), arena=arena)


if __name__ == "__main__":
    main(*sys.argv[1:])
