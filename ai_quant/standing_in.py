"""Let code that imports litert-quantizer, such as litert-torch's own quantization step, use ai_quant unchanged."""

import importlib
import sys

from ai_quant.errors import AiQuantError

PEER_PACKAGES = ("ai_edge_quantizer", "litert_quantizer")  # its former name, and its present one
SHARED_MODULES = (
    *("algorithm_manager", "algorithm_manager_api", "calibrator", "default_policy", "model_validator"),
    *("params_generator", "qtyping", "quantizer", "recipe", "recipe_manager"),
    *("algorithms", "algorithms.utils", "algorithms.utils.common_utils", "algorithms.uniform_quantize"),
    *(
        f"algorithms.uniform_quantize.{name}"
        for name in ("common_quantize", "mse", "naive_min_max_quantize", "octav", "uniform_quantize_tensor")
    ),
    *("utils", "utils.test_utils", "utils.tfl_flatbuffer_utils", "utils.tfl_interpreter_utils"),
    *(f"utils.{name}_utils" for name in ("calibration", "litertlm", "qsv", "recipe", "validation")),
)


def stand_in() -> None:
    """Make `import ai_edge_quantizer` and `import litert_quantizer` give ai_quant, for the rest of this process.

    Call it before anything imports either, as `import litert_torch` does.
    """
    package = importlib.import_module("ai_quant")
    for peer in PEER_PACKAGES:
        if sys.modules.get(peer, package) is not package:
            raise AiQuantError(f"{peer} is imported already; call stand_in before importing it, or litert_torch")
    for peer in PEER_PACKAGES:
        sys.modules[peer] = package
        for name in SHARED_MODULES:
            sys.modules[f"{peer}.{name}"] = importlib.import_module(f"ai_quant.{name}")
