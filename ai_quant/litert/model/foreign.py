"""Keras models and SavedModels, as float .tflite bytes.

TensorFlow converts files in a child process: it is slow to import, holds much memory, and prints to both streams.
"""

import importlib.util
import os
import subprocess
from pathlib import Path
from typing import Any, Protocol

from absl import logging

from ai_quant.base.scratch import scratch_folder
from ai_quant.base.spawn import output_of, spawn
from ai_quant.errors import ModelError, one_line

KERAS_SUFFIXES = (".keras", ".h5", ".hdf5")
SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")


class KerasModel(Protocol):
    def count_params(self) -> int: ...


def is_foreign(model: object) -> bool:
    if not isinstance(model, str | os.PathLike):
        return any(kind.__name__ == "Model" and "keras" in kind.__module__ for kind in type(model).__mro__)
    path = Path(model)
    if os.path.isdir(path):
        return any((path / name).is_file() for name in SAVED_MODEL_FILES)
    return (path.suffix.lower() in KERAS_SUFFIXES or path.name in SAVED_MODEL_FILES) and os.path.isfile(path)


def origin_of(model: object) -> Path | None:
    """Return the file or folder that holds the model. A saved_model.pb stands for its folder."""
    if not isinstance(model, str | os.PathLike):
        return None
    return Path(model).parent if Path(model).name in SAVED_MODEL_FILES else Path(model)


def convert(model: Any) -> bytes:
    """Return the float .tflite bytes of a Keras model, a Keras file or a SavedModel."""
    origin = origin_of(model)
    name = str(origin or "the Keras model")
    if importlib.util.find_spec("tensorflow") is None:
        raise ModelError(
            f"{name}: reading Keras models and SavedModels needs TensorFlow; "
            'run pip install "ai-quant[tensorflow]", or pass a .tflite file'
        )
    logging.debug("converting %s with TensorFlow", name)
    if origin is None:
        from ai_quant.litert.model.converter import from_keras

        return from_keras(model, name)
    with scratch_folder() as folder:
        output = Path(folder, "model.tflite")
        refusal = Path(folder, "refusal.txt")
        environment = {**os.environ, "KERAS_BACKEND": "tensorflow", "CUDA_VISIBLE_DEVICES": "-1"}
        environment["TMPDIR"] = str(folder)  # TensorFlow leaves files there
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        child = spawn("ai_quant.litert.model.converter", (origin, output, refusal), environment, **streams)
        _, log = output_of(child)
        if child.returncode == 0:
            return output.read_bytes()
        if refusal.exists():
            raise ModelError(os.fsdecode(refusal.read_bytes()))
    last_words = one_line(log.decode(errors="replace").strip().rpartition("\n")[2])
    raise ModelError(f"{name}: TensorFlow stopped while converting it ({last_words}); check it and the installation")
