"""What an algorithm is asked, and what it answers."""

from collections.abc import Callable, Mapping
from dataclasses import field
from typing import Any

import numpy as np

from ai_quant.algorithms.transforms import Transform
from ai_quant.base.frozen import frozen
from ai_quant.model.constants import Constant
from ai_quant.model.qparams import QParams
from ai_quant.numerics import dtypes

HESSIAN, MU2 = "hessian", "mu2"  # the keys of an input's moments in the statistics
DEFAULT_MEMORY = 10**9


@frozen
class WeightFormat:
    dtype: str
    axis: int | None = None  # one scale per slice along this axis, or else one in all
    symmetric: bool = True
    block: int = 0  # one scale per this many values along the last axis

    @property
    def narrow(self) -> bool:
        """LiteRT's int8 kernels assume that symmetric weights never use the code -128."""
        return self.symmetric and self.dtype == "int8"

    @property
    def quantized_range(self) -> tuple[int, int]:
        low, high = dtypes.integer_range(self.dtype)
        return low + self.narrow, high


@frozen(eq=False)
class Hessian:
    """Second moments of a layer's input x, over all samples. Matrices come on demand, for a run of columns."""

    mu2: np.ndarray  # the mean of x * x
    hessian: Callable[[slice], np.ndarray] | None = None  # the mean of outer(x, x), as a new array


@frozen(eq=False)
class WeightRequest:
    weights: Constant
    format: WeightFormat
    min_scale: np.ndarray | float = 0.0  # per channel: what the bias and the kernel's multiplier need
    params: Mapping[str, Any] = field(default_factory=dict)  # the rule's algorithm_params
    moments: Hessian | None = None
    memory: int = DEFAULT_MEMORY  # bytes that the algorithm may work in
    skip_checks: bool = False


@frozen(eq=False)
class Encoding:
    """How an op sees one operand. The codes of a constant are made when the writer asks for them."""

    dtype: str
    qparams: QParams | None = None
    data: Constant | None = None
    symmetric: bool = True
    block_scales: Constant | None = None
    transform: Transform | None = None  # what the weights went through before they were rounded
    note: str = ""  # what the algorithm did, for `explain`
    is_warned: bool = False  # the user would not expect that
    pending: WeightRequest | None = None  # set on a stand-in, which the layer-by-layer run replaces

    @property
    def block(self) -> int:
        return self.data.shape[-1] // self.block_scales.shape[-1] if self.data and self.block_scales else 0


@frozen
class Algorithm:
    key: str
    encode: Callable[[WeightRequest], Encoding]
    operations: tuple[str, ...] | None = None  # those that it takes, if not all
    reads: str | None = None  # the moment of a layer's input that it uses
    symmetric_only: bool = False
    transforms: bool = False  # it may put a float op beside the layer, so the layer's activations stay float
    is_layerwise: bool = False  # it runs the model itself, so it needs no statistics
    parameters: Mapping[str, type] = field(default_factory=dict)  # its algorithm_params, each a number from 0 up
