"""A Hugging Face checkpoint, as a folder or as `hf:NAME`, and its export as a float .litertlm container.

Only safetensors are read, and no code of the checkpoint runs. The exporter works offline, in a child process.
"""

import importlib.util
import os
import subprocess
from pathlib import Path
from typing import Any

from ai_quant.base.files import PathLike, parse_json, read_text
from ai_quant.base.input_files import record_inputs
from ai_quant.base.progress import announce
from ai_quant.base.spawn import output_of, spawn
from ai_quant.base.text import printable
from ai_quant.errors import ModelError, ResourceError, one_line

HUB_PREFIX = "hf:"
_CONFIG, _ADAPTER = "config.json", "adapter_config.json"
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SAFETENSORS = ".safetensors"
_DOWNLOADED = ["model*.safetensors", "*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt"]
_LIBRARIES = ("litert_torch", "transformers", "tensorflow")
_MAX_JSON_BYTES = 64 << 20
_KILLED = -9  # as by a system that is out of memory


def hub_name(model: object) -> str | None:
    """Return what follows "hf:", unless a file has that very name."""
    if not isinstance(model, str | os.PathLike) or os.path.exists(model):
        return None
    name = Path(model).as_posix()
    return name.removeprefix(HUB_PREFIX) if name.startswith(HUB_PREFIX) else None


def folder_of(model: object) -> Path | None:
    """Return the folder of a checkpoint. One of its files of weights stands for it."""
    if not isinstance(model, str | os.PathLike):
        return None
    path = Path(model)
    if path.suffix.lower() == _SAFETENSORS and os.path.isfile(path):
        return path.parent
    if not any(os.path.isfile(path / name) for name in (_CONFIG, _ADAPTER)):
        return None
    return path if any(any(path.glob(own)) for own in (f"*{_SAFETENSORS}*", "pytorch_model*.bin")) else None


def is_checkpoint(model: object) -> bool:
    return hub_name(model) is not None or folder_of(model) is not None


def place_of(model: PathLike) -> Path | None:
    """Return the path beside which, and after whose name, a checkpoint's results go. For `hf:NAME` it is here."""
    if (name := hub_name(model)) is not None:
        return Path(name.partition("@")[0].rpartition("/")[2])
    folder = folder_of(model)
    return Path(os.path.abspath(folder)) if folder and folder.name in ("", "..") else folder


def export(model: PathLike, scratch: Path) -> tuple[Path, tuple[str, ...]]:
    """Write the float container into the folder `scratch`. Return its path, and warnings on what it lacks."""
    name = os.fspath(model)
    if folder := folder_of(model):
        record_inputs(folder)
        _sound_config(folder, name)  # before the advice to install gigabytes
    if not all(map(importlib.util.find_spec, _LIBRARIES)):
        raise ModelError(
            f"{name}: exporting a checkpoint needs litert-torch and transformers; "
            'run pip install "ai-quant[hf]", or pass a .litertlm file'
        )
    folder = folder or _download(name)
    config = _sound_config(folder, name)
    announce(f"exporting {printable(name)}, which takes minutes")
    _run_exporter(folder, scratch, name)
    towers = [kind for kind in ("vision", "audio") if config.get(f"{kind}_config")]
    warning = f"its {' and '.join(towers)} encoder is left out; for that, export it with litert-torch and pass the file"
    return scratch / "model.litertlm", (warning,) if towers else ()


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    repository, _, revision = (hub_name(name) or "").partition("@")
    try:
        folder = snapshot_download(
            repository, revision=revision or None, allow_patterns=_DOWNLOADED, ignore_patterns="*/*"
        )
    except Exception as cause:  # those of the hub, of the network and of the disk share no narrower kind
        fix = "check the name, and for a gated model run `hf auth login`"
        raise ModelError(f"{name}: it cannot be downloaded ({one_line(cause, 160)}); {fix}") from None
    record_inputs(folder)
    return Path(folder)


def _sound_config(folder: Path, name: str) -> dict[str, Any]:
    """Return the config of a checkpoint that holds all its weights, as floats in safetensors."""
    if (folder / _ADAPTER).exists():
        raise ModelError(f"{name}: it is an adapter, such as a LoRA; merge it into its model, and save that")
    if not (folder / _CONFIG).is_file():
        raise ModelError(f"{name}: it has no {_CONFIG}; pass the whole folder that save_pretrained wrote")
    config = _json_object(folder / _CONFIG)
    is_sharded = not (folder / _WEIGHTS).is_file() and (folder / _INDEX).is_file()
    shards = _json_object(folder / _INDEX).get("weight_map") if is_sharded else None
    files = [*(shards.values() if isinstance(shards, dict) else [_WEIGHTS]), config.get("transformers_weights")]
    for file in sorted({str(file) for file in files if file is not None}):
        if not file.endswith(_SAFETENSORS) or Path(file).name != file or not (folder / file).is_file():
            raise ModelError(
                f"{name}: it has no safetensors named {file}, and other files of weights can run code as they load; "
                "get the whole checkpoint, or load it yourself and call save_pretrained"
            )
    if config.get("quantization_config"):
        raise ModelError(f"{name}: another tool has quantized it; pass the checkpoint that it was made from")
    return config


def _json_object(path: Path) -> dict[str, Any]:
    values = parse_json(read_text(path, ModelError, _MAX_JSON_BYTES), path, ModelError)
    if not isinstance(values, dict):
        raise ModelError(f"{path}: it is no JSON object; get a fresh copy")
    return values


def _run_exporter(folder: Path, scratch: Path, name: str) -> None:
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "-1", "TMPDIR": str(scratch)}
    environment["PYTHONHASHSEED"] = "0"  # it lists the stop tokens from a set, and a killed fit resumes by the bytes
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    child = spawn("ai_quant.litert.model.exporter", (folder.absolute(), scratch), environment, **streams)
    _, log = output_of(child)
    if child.returncode == _KILLED:
        raise ResourceError(f"{name}: its export was killed, most likely for lack of memory; free some, and try again")
    if child.returncode:
        last_words = one_line(log.decode(errors="replace").strip().rpartition("\n")[2], 240)
        fix = "check that it is a whole chat model, or export it yourself and pass the .litertlm file"
        raise ModelError(f"{name}: litert-torch cannot export it ({last_words}); {fix}")
