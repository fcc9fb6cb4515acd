"""The types of litert-quantizer's API, under its names."""

import enum
import os
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ai_quant.base.enums import StrEnum
from ai_quant.litert.model.schema import schema
from ai_quant.recipes.config import (
    ComputePrecision,
    OpQuantizationConfig,
    QuantGranularity,
    TensorDataType,
    TensorQuantizationConfig,
)
from ai_quant.recipes.parsing import OPERATIONS
from ai_quant.recipes.rules import ALL_OPS

__all__ = [
    "QSV",
    "BufferType",
    "ComputePrecision",
    "ConfigCheckPolicyDict",
    "GetTensorQuantParamsFuncSignature",
    "GraphInfo",
    "IOOperator",
    "ModelQuantizationRecipe",
    "NonLinearQuantParams",
    "OpExecutionMode",
    "OpInfo",
    "OpQuantizationConfig",
    "OpToTensorParams",
    "Path",
    "QuantGranularity",
    "QuantTransformation",
    "QuantizeMode",
    "TFLOperationName",
    "TensorDataType",
    "TensorQuantizationConfig",
    "TensorTransformationParams",
    "UniformQuantParams",
]

QSV = MutableMapping[str, Any]
Path = str | os.PathLike[str]
BufferType = bytes | bytearray | memoryview
ConfigCheckPolicyDict = dict[Any, list[OpQuantizationConfig]]  # the configs that each operation may take
# It takes an op's `OpInfo`, a tensor's config, its content or None, and its statistics or None.
GetTensorQuantParamsFuncSignature = Callable[[Any, TensorQuantizationConfig, Any, Any], "UniformQuantParams"]
ModelQuantizationRecipe = list[dict[str, Any]]
TFLOperationName: Any = StrEnum(  # type: ignore[call-overload]
    "TFLOperationName", {"ALL_SUPPORTED" if name == ALL_OPS else name: name for name in OPERATIONS}
)


def __getattr__(name: str) -> Any:
    """Return a class of the schema, such as `ModelT` or `TensorType`, which litert-quantizer exports here too."""
    if name[:1].isupper() and hasattr(schema, name):
        return getattr(schema, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


class OpExecutionMode(StrEnum):
    """The modes that early recipes named. A config now says the same with `compute_precision`."""

    WEIGHT_ONLY = "WEIGHT_ONLY"
    DRQ = "DRQ"
    SRQ = "SRQ"


class QuantizeMode(enum.Enum):
    """Which of an algorithm's functions is asked for."""

    CALIBRATE = 2
    MATERIALIZE = 3


class QuantTransformation(enum.Enum):
    """What is done to a tensor on behalf of one op."""

    NO_QUANTIZE = 0  # the op reads or writes floats
    ADD_QUANTIZE = 1  # the op reads a float tensor through a QUANTIZE
    ADD_DEQUANTIZE = 2  # the tensor is stored quantized, and whoever wants floats gets a DEQUANTIZE
    QUANTIZE_TENSOR = 3  # the constant is stored quantized, and the op reads the quantized values
    # Named for scripts that look for them. The planner splits shared constants itself, and never gives these.
    EMULATED_SUBCHANNEL = 4
    DUPLICATE_BUFFER = 5
    DUPLICATE_TENSOR = 6
    # A float op undoes the change of basis of the op's weights, on its input or on a lookup's result.
    INSERT_HADAMARD_ROTATION = 7
    INSERT_DECOMPOSED_HADAMARD_ROTATION = 8
    INSERT_MULTIPLY = 9


class _EqualByValue:
    """A base for dataclasses with arrays, which compare by their values."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and _equal(vars(self), vars(other))


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_equal(value, second[key]) for key, value in first.items())
    return np.array_equal(first, second)


@dataclass(frozen=True, eq=False)
class UniformQuantParams(_EqualByValue):
    """The scales and zero points of a tensor, with its quantized values if it is a constant."""

    @dataclass(frozen=True, eq=False)
    class HadamardRotationParams(_EqualByValue):
        random_binary_vector: np.ndarray  # all ones: LiteRT's kernel ignores it
        hadamard_size: int

    num_bits: int
    quantized_dimension: int | None
    scale: np.ndarray
    zero_point: np.ndarray
    symmetric: bool = True
    quantized_data: np.ndarray | None = None
    block_size: int = 0
    hadamard: HadamardRotationParams | None = None
    custom_algorithm_param: dict[str, Any] | None = None  # OSCAR's "multiplier"
    signed: bool = True

    @classmethod
    def from_tfl_tensor_details(cls, tensor_detail: Mapping[str, Any]) -> "UniformQuantParams":
        """Return the parameters in an entry of the interpreter's `get_tensor_details()`."""
        qparams = tensor_detail["quantization_parameters"]
        dtype = np.dtype(tensor_detail["dtype"])
        zero_points = qparams["zero_points"]
        return cls(
            8 * dtype.itemsize,
            qparams["quantized_dimension"],
            qparams["scales"],
            zero_points,
            symmetric=not np.any(zero_points),
            signed=dtype.kind == "i",
        )


@dataclass(frozen=True, eq=False)
class NonLinearQuantParams(_EqualByValue):
    """The values of a constant that is cast to a narrower float."""

    num_bits: int
    quantized_data: np.ndarray | None
    data_type: TensorDataType = TensorDataType.FLOAT


@dataclass(frozen=True)
class OpToTensorParams:
    """What one op asks of one of its tensors."""

    subgraph_op_id: int  # -1 for the virtual INPUT and OUTPUT
    transformations: list[QuantTransformation]
    parameters: UniformQuantParams | NonLinearQuantParams | None = None


@dataclass
class TensorTransformationParams:
    """What the producer and the consumers of one tensor ask of it."""

    tensor_name: str
    producer: OpToTensorParams | None = None
    consumers: list[OpToTensorParams] | None = None


@dataclass(frozen=True)
class GraphInfo:
    """The tables of the model that a registered function can look tensors up in."""

    subgraph_tensors: list[Any]  # the schema's TensorT
    buffers: list[Any]  # the schema's BufferT


@dataclass(frozen=True)
class IOOperator:
    """The stand-in for an `OperatorT` where the op is the virtual INPUT or OUTPUT."""

    inputs: list[int]
    outputs: list[int]
    op_key: Any


@dataclass(frozen=True)
class OpInfo:
    """The op that a registered function is called for, with its config."""

    op: Any  # the schema's OperatorT, or an IOOperator
    op_name: Any
    subgraph_op_index: int
    op_quant_config: OpQuantizationConfig
