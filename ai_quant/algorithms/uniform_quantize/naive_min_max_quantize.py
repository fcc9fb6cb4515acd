"""Min-max quantization, in litert-quantizer's form."""

from functools import partial
from typing import Any

from ai_quant.algorithms.registry import AlgorithmName
from ai_quant.algorithms.uniform_quantize.tensor_algorithms import quant_params
from ai_quant.pipeline.params.plugins import init_qsvs as init_qsvs
from ai_quant.pipeline.params.plugins import min_max_calibrate as min_max_calibrate

ALGORITHM_KEY = AlgorithmName.MIN_MAX_UNIFORM_QUANT
get_tensor_quant_params = partial(quant_params, ALGORITHM_KEY)


def check_if_quantized(tensor: Any) -> bool:
    return tensor.quantization is not None and tensor.quantization.scale is not None
