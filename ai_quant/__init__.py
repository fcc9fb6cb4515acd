"""Post-training quantization for TFLite and LiteRT models."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from ai_quant.app.api.calibrate import calibrate
    from ai_quant.app.api.compare import compare
    from ai_quant.app.api.explain import explain
    from ai_quant.app.api.inspect import inspect
    from ai_quant.app.api.quantize import quantize
    from ai_quant.app.api.tune import tune
    from ai_quant.app.batch.run import run_batch
    from ai_quant.app.report.result import QuantizationResult
    from ai_quant.data.driven import Driven
    from ai_quant.data.sources.array_folder import ArrayFolder
    from ai_quant.data.sources.images import ImageFolder
    from ai_quant.data.sources.sounds import SoundFolder
    from ai_quant.data.sources.synthetic.source import SyntheticData
    from ai_quant.data.sources.table import CsvFile
    from ai_quant.data.sources.text import TextFile
    from ai_quant.errors import AiQuantError, QuantizationWarning
    from ai_quant.litert.runtime.kernels import custom_kernels
    from ai_quant.pipeline.calibration.statistics import Statistics
    from ai_quant.quantizer import Quantizer
    from ai_quant.recipes.custom_ops import CustomOps
    from ai_quant.standing_in import stand_in

__all__ = [
    "AiQuantError",
    "ArrayFolder",
    "CsvFile",
    "CustomOps",
    "Driven",
    "ImageFolder",
    "QuantizationResult",
    "QuantizationWarning",
    "Quantizer",
    "SoundFolder",
    "Statistics",
    "SyntheticData",
    "TextFile",
    "calibrate",
    "compare",
    "custom_kernels",
    "explain",
    "inspect",
    "quantize",
    "run_batch",
    "stand_in",
    "tune",
]

# Imported on first use, which keeps the start of the command and of the check's child process short.
_HOMES = {
    "AiQuantError": "errors",
    "QuantizationWarning": "errors",
    "CustomOps": "recipes.custom_ops",
    "custom_kernels": "litert.runtime.kernels",
    "ArrayFolder": "data.sources.array_folder",
    "CsvFile": "data.sources.table",
    "Driven": "data.driven",
    "ImageFolder": "data.sources.images",
    "SoundFolder": "data.sources.sounds",
    "SyntheticData": "data.sources.synthetic.source",
    "QuantizationResult": "app.report.result",
    "Quantizer": "quantizer",
    "Statistics": "pipeline.calibration.statistics",
    "TextFile": "data.sources.text",
    "calibrate": "app.api.calibrate",
    "compare": "app.api.compare",
    "explain": "app.api.explain",
    "inspect": "app.api.inspect",
    "quantize": "app.api.quantize",
    "run_batch": "app.batch.run",
    "stand_in": "standing_in",
    "tune": "app.api.tune",
}
_MODULES = (
    *("algorithm_manager", "algorithm_manager_api", "calibrator", "default_policy", "errors", "model_validator"),
    *("params_generator", "qtyping", "quantizer", "recipe", "recipe_manager", "utils"),
)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_MODULES]
