"""The names of model files. Tools go by the suffix, so no model is written under one that promises other content."""

import contextlib
import os
from pathlib import Path

from ai_quant.base.files import PathLike
from ai_quant.errors import OutputError
from ai_quant.litert.model import checkpoint, foreign
from ai_quant.litert.model.sections import BUNDLE_SUFFIX, CONTAINER_SUFFIX, MAGIC, container_suffix

MODEL_SUFFIX = ".tflite"
CONTAINER_SUFFIXES = (CONTAINER_SUFFIX, BUNDLE_SUFFIX)

_HEADERS = ".h .hh .hpp .hxx"
_SOURCES = ".c .cc .cpp .cxx"
_SUFFIXES_OF = {
    "a TFLite flatbuffer": MODEL_SUFFIX,
    "a LiteRT-LM container": CONTAINER_SUFFIX,
    "a task bundle": BUNDLE_SUFFIX,
    "C source": f"{_HEADERS} {_SOURCES} .inc .ino",
    "a model of another format": ".onnx .ort .pb .pbtxt .h5 .hdf5 .keras .ckpt .pt .pt2 .pth .pte .safetensors .gguf "
    ".mlmodel .mlpackage .dlc .engine .tosa .mlir",
    "an archive": ".zip .tar .gz .tgz .bz2 .xz .zst .7z",
    "a file of arrays": ".npy .npz .pkl",
    "text": ".txt .json .yaml .yml .xml .csv .html .md .py .js .hex",
    "compiled code": ".o .a .so .dll .elf .uf2 .wasm",
}
_CONTENTS = {suffix: content for content, suffixes in _SUFFIXES_OF.items() for suffix in suffixes.split()}


def check_model_name(path: PathLike | None, suffix: str, *other_suffixes: str) -> None:
    """Refuse a name that promises other content than these suffixes do. One that promises nothing, as .bin, passes."""
    given = Path(path or "").suffix.lower()
    if given not in _CONTENTS or given in (suffix, *other_suffixes):
        return
    if suffix == MODEL_SUFFIX and firmware_files(path):
        return
    fix = f"write it to {Path(path or '').with_suffix(suffix)}"
    raise OutputError(f"{path}: the name promises {_CONTENTS[given]}, but the result is {_CONTENTS[suffix]}; {fix}")


def firmware_files(path: PathLike | None) -> list[Path]:
    """Return the files that a name of C source asks for, with the header last, or none for any other name."""
    named = Path(path or "")
    if named.suffix.lower() in _SOURCES.split():
        return [named, named.with_suffix(".h")]
    return [named] if named.suffix.lower() in _HEADERS.split() else []


def result_suffix(model: PathLike) -> str:
    """Return the suffix for what is made from a model: by its first bytes, or by its name if it cannot be read."""
    if checkpoint.is_checkpoint(model):
        return CONTAINER_SUFFIX
    named = Path(model).suffix.lower()
    if os.path.isfile(model) and not foreign.is_foreign(model):  # a Keras file is a ZIP too
        with contextlib.suppress(OSError), open(model, "rb") as file:
            return container_suffix(file.read(len(MAGIC))) or MODEL_SUFFIX
    return named if named in CONTAINER_SUFFIXES else MODEL_SUFFIX


def default_output(model: PathLike, label: str, folder: PathLike | None = None) -> Path:
    """Return the path MODEL_LABEL with the result's suffix, in `folder` or else beside the model."""
    place = checkpoint.place_of(model)
    stem = place.name if place else Path(model).stem  # the dot in Qwen3-0.6B starts no suffix
    return Path(folder or (place or Path(model)).parent, f"{stem}_{label}{result_suffix(model)}")
