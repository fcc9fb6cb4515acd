"""Convert Keras models and SavedModels to TFLite. No other module imports TensorFlow.

As a program it takes three paths: the model, the output, and a file for the message of a refusal.
"""

import contextlib
import io
import json
import os
import re
import sys
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ai_quant.base.children import Watchdog
from ai_quant.errors import ModelError, listing, one_line

MAX_CONFIG_BYTES = 256 << 20
_PASS_LIVE = "load it yourself and pass the Keras model to ai_quant, or save it with model.export(folder)"


def from_path(path: Path) -> bytes:
    """Convert a SavedModel folder or a Keras file."""
    if path.is_dir():
        return _from_saved_model(path)
    _refuse_code(path)
    import keras

    try:
        model = keras.saving.load_model(path.absolute(), compile=False, safe_mode=True)
    except Exception as cause:
        raise ModelError(f"{path}: Keras cannot load it ({one_line(cause, 160)}); {_PASS_LIVE}") from None
    return from_keras(model, str(path))


def from_keras(model: Any, name: str) -> bytes:
    """Convert a live Keras model. `name` is for messages."""
    import tensorflow as tf

    def convert(model: Any) -> bytes:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return bytes(tf.lite.TFLiteConverter.from_keras_model(model).convert())

    try:
        return convert(model)
    except Exception as cause:
        # Recurrent layers convert only where the batch size is fixed.
        with contextlib.suppress(Exception):
            return convert(_with_batch_of_one(model))
        raise _cannot_convert(name, cause) from None


def _with_batch_of_one(model: Any) -> Any:
    import keras

    inputs = [
        keras.Input(batch_shape=(x.shape[0] or 1, *x.shape[1:]), dtype=x.dtype, name=x.name) for x in model.inputs
    ]
    nested = inputs[0] if len(inputs) == 1 else keras.tree.pack_sequence_as(model.input, inputs)
    return keras.Model(nested, model(nested))


def _from_saved_model(path: Path) -> bytes:
    import tensorflow as tf

    try:
        return bytes(tf.lite.TFLiteConverter.from_saved_model(str(path.absolute())).convert())
    except Exception as cause:
        raise _cannot_convert(str(path), cause) from None


def _cannot_convert(name: str, cause: Exception) -> ModelError:
    if "TensorList" in str(cause):
        return ModelError(
            f"{name}: its loops need fixed shapes in LiteRT; export it with a fixed batch size and length"
        )
    if ops := sorted(set(re.findall(r"'tf\.(\w+)' op is neither a custom op nor a flex op", str(cause)))):
        return ModelError(
            f"{name}: LiteRT has no builtin op for {listing(ops)}; convert it yourself, and pass the file"
        )
    fix = "check that it is whole and built, or convert it yourself and pass the .tflite file"
    return ModelError(f"{name}: TensorFlow cannot convert it ({one_line(cause, 200)}); {fix}")


def _refuse_code(path: Path) -> None:
    """Refuse a Keras file that holds code. Safe mode does too, but older releases of Keras ignore it for .h5 files."""
    try:
        text = _config_text(path)
        kinds = set(_class_names(json.loads(text))) if text else None
    except (OSError, ValueError, KeyError, RuntimeError, zipfile.BadZipFile) as cause:
        raise ModelError(f"{path}: not a Keras model, or damaged ({one_line(cause, 80)}); save it again") from None
    if kinds is None:
        raise ModelError(f"{path}: it holds weights but no model; save the whole model with model.save")
    if kinds & {"Lambda", "__lambda__"}:
        raise ModelError(f"{path}: its Lambda layer holds code, which ai_quant never runs; {_PASS_LIVE}")


def _config_text(path: Path) -> str | bytes | None:
    """Return the JSON that describes a Keras file's layers, or None if it holds only weights."""
    import h5py

    if h5py.is_hdf5(path):
        with h5py.File(path, "r") as file:
            return file.attrs.get("model_config")
    with zipfile.ZipFile(path) as archive:
        if archive.getinfo("config.json").file_size > MAX_CONFIG_BYTES:
            raise ValueError("its config is over the limit of 256 MiB")
        if "model.weights.npz" in archive.namelist():  # which older releases of Keras unpickle
            raise ValueError("its weights are not in HDF5")
        return archive.read("config.json")


def _class_names(config: Any) -> Iterator[str]:
    """Yield every class name in a Keras config, at any depth."""
    if isinstance(config, dict):
        yield str(config.get("class_name"))
        config = list(config.values())
    if isinstance(config, list):
        for part in config:
            yield from _class_names(part)


if __name__ == "__main__":
    Watchdog()
    source, output, refusal = map(Path, sys.argv[1:])
    try:
        output.write_bytes(from_path(source))
    except ModelError as error:
        refusal.write_bytes(os.fsencode(str(error)))
        sys.exit(1)
