"""The window that a convolution or a pool slides over the height and the width of an image."""

from dataclasses import dataclass
from typing import Any

from ai_quant.litert.model.constants import Shape
from ai_quant.litert.model.graph import Graph, Op, Tensor
from ai_quant.litert.model.schema import schema


@dataclass(frozen=True)
class Window:
    """Each pair is a height and a width. The methods take the shape of the image, [batch, height, width, channels]."""

    size: Shape
    strides: Shape
    dilations: Shape
    is_same: bool  # its padding is SAME, and not VALID

    @classmethod
    def of(cls, graph: Graph, op: Op) -> "Window | None":
        return cls.from_options(op.options, graph.tensors.get(op.input(1)))

    @classmethod
    def from_options(cls, options: Any, weights: Tensor | None) -> "Window | None":
        """Return the window of an op with these options and this second input, or None if it has none."""
        if hasattr(options, "filterHeight"):
            size = options.filterHeight, options.filterWidth
        elif hasattr(options, "strideH") and weights and len(weights.shape) == 4:
            size = weights.shape[1], weights.shape[2]
        else:
            return None
        strides = max(options.strideH, 1), max(options.strideW, 1)
        dilations = tuple(max(getattr(options, f"dilation{axis}Factor", 1), 1) for axis in "HW")
        return cls(size, strides, dilations, options.padding == schema.Padding.SAME)

    @property
    def extent(self) -> Shape:
        """How many rows and columns it covers, with the gaps of its dilation."""
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.size, self.dilations, strict=True))

    def overhang(self, image: Shape) -> list[int]:
        """Return how many rows and columns it reads beyond the image. A negative number counts unread ones."""
        found = []
        for length, extent, stride in zip(image[1:3], self.extent, self.strides, strict=True):
            last_start = (length - 1 if self.is_same else max(length - extent, 0)) // stride * stride
            found.append(last_start + extent - length)
        return found

    def is_padded(self, image: Shape) -> bool:
        return max(self.overhang(image)) > 0

    def padding(self, image: Shape) -> list[list[int]]:
        """Return what it adds before and after each of the four axes, as a PAD takes that."""
        totals = (0, *(max(total, 0) for total in self.overhang(image)), 0)
        return [[total // 2, total - total // 2] for total in totals]
