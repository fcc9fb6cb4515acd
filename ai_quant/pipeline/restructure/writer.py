"""Write float ops whose results are calibrated afterwards.

A new tensor's label follows from those of the file alone. So one calibration serves every recipe that makes it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ai_quant.litert.model.constants import Shape
from ai_quant.litert.model.edit import Emitter, Operand
from ai_quant.litert.model.graph import REWRITTEN, Op
from ai_quant.litert.model.schema import schema
from ai_quant.pipeline.equalization.calibrated_graph import CalibratedEdit

_OPTIONS = {"ADD": schema.AddOptionsT, "SUB": schema.SubOptionsT, "MUL": schema.MulOptionsT}
_KEEPS_DIMENSIONS = 5  # the version of FULLY_CONNECTED that can


class Rewrite(CalibratedEdit):
    """An edit in which tensors get other values, and so need other labels and new statistics."""

    def mark(self, tensor: int, how: str) -> None:
        """Rename a tensor whose values are no longer those of the float model."""
        old = self.tensors[tensor]
        self.change_tensor(tensor, name=f"{old.name}~{how}{REWRITTEN}", label=f"{old.label}~{how}{REWRITTEN}")

    def add_part(self, like: int, label: str, shape: Shape | None = None) -> int:
        """Add an activation like `like`. A given `shape` has the same rank, and each size that it changes is fixed."""
        model = self.tensors[like]
        signature = model.shape_signature
        if shape and signature:
            sizes = zip(shape, model.shape, signature, strict=True)
            signature = tuple(stated if size == old else size for size, old, stated in sizes)
        tensor = self.copy_tensor(model, "part", shape=shape or model.shape, shape_signature=signature)
        self.change_tensor(tensor, name=label + REWRITTEN, label=label + REWRITTEN)
        return tensor


class OpWriter:
    """Collects the ops that take the place of `replaced`. `form` tells apart the ways to write that op."""

    def __init__(self, edit: Rewrite, replaced: Op, form: str) -> None:
        self._edit = edit
        self._emitter = Emitter(edit, replaced)
        self._replaced = replaced
        self._stem = f"{form}_{replaced.origin}_"

    @property
    def last(self) -> int:
        """The result of the latest op."""
        return self._emitter.ops[-1].outputs[0]

    @contextmanager
    def standing_for(self, origin: Op) -> Iterator[None]:
        """Put the ops of this block under the rule of another op."""
        self._emitter.origin = origin
        yield
        self._emitter.origin = self._replaced

    def add(
        self, kind: str, inputs: Sequence[Operand], options: Any = None, channels: int | None = None, **fields: Any
    ) -> int:
        """Append an op, and return its result. That has the shape of the first input, unless `channels` differ."""
        like = inputs[0]
        assert isinstance(like, int)
        shape = (*self._edit.tensors[like].shape[:-1], channels) if channels else None
        return self.add_shaped(kind, inputs, like, shape, options, **fields)

    def add_shaped(
        self, kind: str, inputs: Sequence[Operand], like: int, shape: Shape | None, options: Any = None, **fields: Any
    ) -> int:
        """Append an op whose result is like the tensor `like`, but for a given `shape`. Return that result."""
        result = self._edit.add_part(like, f"{self._stem}{len(self._emitter.ops)}", shape)
        if options is None and kind in _OPTIONS:
            options = _OPTIONS[kind]()
        return self._emitter.emit(kind, inputs, result, options=options, **fields).id

    def dense(self, source: int, weights: Operand, bias: Operand) -> int:
        """Append a FULLY_CONNECTED with square weights, and return its result."""
        options = schema.FullyConnectedOptionsT(keepNumDims=True)
        return self.add("FULLY_CONNECTED", [source, weights, bias], options, version=_KEEPS_DIMENSIONS)

    def finish(self, why: str, main: int = -1) -> None:
        """Put the ops in place. The last one writes the result of the replaced op, and that at `main` takes its id."""
        ops = self._emitter.ops
        ops[-1] = replace(ops[-1], outputs=self._replaced.outputs)
        self._edit.substitute(self._emitter, why, main)
