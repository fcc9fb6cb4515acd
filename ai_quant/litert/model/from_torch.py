"""PyTorch modules and exported programs, as float .tflite bytes. No other module imports litert-torch."""

import contextlib
import copy
import importlib.util
import io
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from ai_quant.errors import ModelError, one_line

NAME = "the PyTorch model"
FILE_SUFFIXES = (".pt", ".pt2", ".pth", ".ckpt")


class TorchModel(Protocol):
    """A module or an exported program."""

    def named_parameters(self) -> Any: ...


def is_module(model: object) -> bool:
    return _is_a(model, "torch", "Module")


def is_torch(model: object) -> bool:
    """Return whether this is a module, an exported program, or what `litert_torch.convert` has made of one."""
    return is_module(model) or _is_a(model, "torch", "ExportedProgram") or _is_a(model, "litert_torch", "LiteRTModel")


def convert(model: Any) -> bytes:
    """Return the .tflite bytes of a model that brings the shapes of its inputs, as a plain module does not."""
    if _is_a(model, "litert_torch", "LiteRTModel"):
        return bytes(model.model_content())
    if is_module(model) or not model.example_inputs:
        raise ModelError(
            f"{NAME}: the shapes of its inputs are unknown; pass tensors or a loader as data, "
            "or pass torch.export.export(module.eval(), example_inputs) as the model"
        )
    return convert_module(model.module(), *model.example_inputs)


def convert_module(module: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> bytes:
    """Convert a module for inputs like these."""
    if importlib.util.find_spec("litert_torch") is None:
        raise ModelError(f'{NAME}: reading it needs litert-torch; run pip install "ai-quant[torch]", or pass a .tflite')
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import litert_torch

        try:
            return bytes(litert_torch.convert(module, tuple(arguments), dict(keywords)).model_content())
        except Exception as cause:
            fix = "see that torch.export.export takes it, or convert it yourself and pass the result"
            raise ModelError(f"{NAME}: litert-torch cannot convert it ({one_line(cause, 200)}); {fix}") from cause


@contextlib.contextmanager
def for_inference(module: Any) -> Iterator[Any]:
    """Yield the module in evaluation mode, in float32 and on the CPU. The user's own is as before afterwards."""
    import torch

    tensors = itertools.chain(module.parameters(), module.buffers())
    if any(t.device.type != "cpu" or (t.is_floating_point() and t.dtype != torch.float32) for t in tensors):
        module = copy.deepcopy(module).cpu().float()
    modes = {part: part.training for part in module.modules()}
    try:
        for part in modes:  # `eval` itself is refused by the module of an exported program
            part.training = False
        with torch.no_grad():
            yield module
    finally:
        for part, was_training in modes.items():
            part.training = was_training


def _is_a(model: object, package: str, name: str) -> bool:
    """Tell a class by its name, since importing its package takes seconds."""
    return any(kind.__name__ == name and kind.__module__.split(".")[0] == package for kind in type(model).__mro__)
