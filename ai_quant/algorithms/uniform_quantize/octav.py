"""OCTAV, in litert-quantizer's form."""

from functools import partial

from ai_quant.algorithms.registry import AlgorithmName
from ai_quant.algorithms.uniform_quantize.tensor_algorithms import quant_params

ALGORITHM_KEY = AlgorithmName.OCTAV
get_tensor_quant_params = partial(quant_params, ALGORITHM_KEY)
