"""The types of the functions that an algorithm registers, and the registry as an object, as in litert-quantizer."""

from collections.abc import Callable

from ai_quant import algorithm_manager
from ai_quant.qtyping import QSV, TensorTransformationParams

CheckOpQuantConfigFunc = Callable[..., None]
InitQSVFunc = Callable[..., QSV]
UpdateQSVFunc = Callable[..., QSV]
CalibrationFunc = Callable[..., dict[str, QSV]]
MaterializeFunc = Callable[..., list[TensorTransformationParams]]


class AlgorithmManagerApi:
    """The functions of `algorithm_manager` as methods. All instances share the one registry that recipes use."""

    check_op_quantization_config = staticmethod(algorithm_manager.check_op_quantization_config)
    get_init_qsv_func = staticmethod(algorithm_manager.get_init_qsv_func)
    get_quantization_func = staticmethod(algorithm_manager.get_quantization_func)
    get_supported_ops = staticmethod(algorithm_manager.get_supported_ops)
    get_update_qsv_func = staticmethod(algorithm_manager.get_update_qsv_func)
    is_algorithm_registered = staticmethod(algorithm_manager.is_algorithm_registered)
    is_op_registered = staticmethod(algorithm_manager.is_op_registered)
    register_config_check_policy = staticmethod(algorithm_manager.register_config_check_policy_func)
    register_op_quant_config_validation_func = staticmethod(algorithm_manager.register_op_quant_config_validation_func)
    register_quantized_op = staticmethod(algorithm_manager.register_quantized_op)
