"""What an algorithm is asked, and what it answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ai_quant.algorithms.transforms import Transform
from ai_quant.litert.model.constants import Constant
from ai_quant.litert.model.qparams import QParams
from ai_quant.numerics import dtypes

HESSIAN, MU2 = "hessian", "mu2"  # the keys of an input's Hessian and its diagonal in the statistics
DEFAULT_MEMORY = 10**9  # bytes for work that goes piece by piece, unless the setting `memory` gives others


@dataclass(frozen=True)
class WeightFormat:
    """The type of quantized weights, and which of them share a scale."""

    dtype: str
    axis: int | None = None  # one scale per slice along this axis, or else one in all
    symmetric: bool = True
    block: int = 0  # one scale per this many values along the last axis
    narrow_int4: bool = False  # its kernel cannot read -8
    lattice: int = 0  # so many columns share a spare one, as `Widening` tells

    @property
    def narrow(self) -> bool:
        """Whether the lowest value stays unused, as LiteRT's int8 kernels assume of symmetric weights."""
        return self.narrow_int4 or (self.symmetric and self.dtype == "int8")

    @property
    def layout(self) -> tuple[str, bool, int]:
        """What sets the size of the stored weights: their type, whether they have several scales, and the block."""
        return self.dtype, self.axis is not None, self.block

    @property
    def quantized_range(self) -> tuple[int, int]:
        low, high = dtypes.integer_range(self.dtype)
        return low + self.narrow, high

    @property
    def levels(self) -> float:
        """How many values a weight can take. A spare value multiplies those of its run by as many as it has itself."""
        low, high = self.quantized_range
        return float((high - low + 1) ** (1 + 1 / self.lattice if self.lattice else 1))


@dataclass(frozen=True, eq=False)
class Hessian:
    """The second moments of a layer's input x, over all samples. Matrices come on demand, for a run of columns."""

    mu2: np.ndarray  # the mean of x * x
    matrix: Callable[[slice], np.ndarray] | None = None  # the mean of outer(x, x), as a new array

    @classmethod
    def of(cls, whole: np.ndarray) -> "Hessian":
        """Return the Hessian whose whole matrix is at hand."""
        return cls(np.diagonal(whole).copy(), lambda columns: whole[columns, columns].copy())


@dataclass(frozen=True, eq=False)
class WeightRequest:
    """All that an algorithm is told about one weight tensor."""

    weights: Constant
    format: WeightFormat
    min_scale: np.ndarray | float = 0.0  # per channel: what the bias and the kernel's multiplier need
    params: Mapping[str, Any] = field(default_factory=dict)  # the rule's algorithm_params
    hessian: Hessian | None = None  # of the layer's input, if the algorithm reads it and the statistics have it
    memory: int = DEFAULT_MEMORY  # bytes that the algorithm may work in
    skip_checks: bool = False


@dataclass(frozen=True, eq=False)
class Encoding:
    """How an op sees one operand. A constant's quantized values are computed when the writer asks for them."""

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
        """The number of values that share a block scale, or 0 if it is not blockwise."""
        return self.data.shape[-1] // self.block_scales.shape[-1] if self.data and self.block_scales else 0


@dataclass(frozen=True)
class Algorithm:
    """A row of the registry: how to encode weights, and what that needs."""

    key: str
    encode: Callable[[WeightRequest], Encoding]
    operations: tuple[str, ...] | None = None  # those that it takes, if not all
    reads: str | None = None  # HESSIAN or MU2: calibration collects it, and the request carries it
    symmetric_only: bool = False
    transforms: bool = False  # it may put a float op beside the layer, so the layer's activations stay float
    is_layerwise: bool = False  # it runs the model itself, so it needs no statistics
    parameters: Mapping[str, type] = field(default_factory=dict)  # its algorithm_params, each a number from 0 up
