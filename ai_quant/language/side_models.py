"""The sections of a container that compute inputs of its decoder: embedders, and the rotations and masks for an NPU."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ai_quant.language.batched import BatchedGraph
from ai_quant.litert.model.calls import Feed
from ai_quant.litert.model.graph import Graph, Signature
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.source import ModelSource
from ai_quant.litert.ops.composites import inline_composites
from ai_quant.litert.runtime.limits import run_seconds
from ai_quant.litert.runtime.ports import signature_specs
from ai_quant.litert.runtime.session import Session
from ai_quant.litert.runtime.worker import in_child
from ai_quant.pipeline.passes.expand import in_floats

EMBEDDER_TYPE, PER_LAYER_TYPE, AUXILIARY_TYPE = "tf_lite_embedder", "tf_lite_per_layer_embedder", "tf_lite_aux"
SIDE_TYPES = EMBEDDER_TYPE, PER_LAYER_TYPE, AUXILIARY_TYPE


@dataclass(eq=False)
class SideModel:
    """One such section. It runs in NumPy where it can, which spares each step of writing text a child process."""

    source: ModelSource
    is_dequantized: bool = False  # its weights are read as floats, however they are stored
    _programs: dict[int, BatchedGraph] = field(default_factory=dict, repr=False)

    @classmethod
    def beside(cls, decoder: ModelSource, model_type: str, is_dequantized: bool = False) -> "SideModel | None":
        """Return the section of this type in the decoder's container."""
        whole = decoder.whole
        found = [section for section in whole.container.models if section.model_type == model_type] if whole else []
        return cls(whole.section(found[0]), is_dequantized) if whole and found else None

    @cached_property
    def graph(self) -> Graph:
        return read_model(self.source)

    @cached_property
    def smallest(self) -> Signature:
        """The signature that takes the fewest values."""
        graph = self.graph
        return min(graph.entry_points, key=lambda own: sum(graph.tensors[i].size for i in own.inputs.values()))

    def giving(self, output: str, shape: tuple[int, ...]) -> Signature | None:
        """Return the signature that has an output of this name, and of this shape but for its last axis."""
        having = (own for own in self.graph.entry_points if output in own.outputs)
        return next((own for own in having if self.graph.tensors[own.outputs[output]].shape[:-1] == shape), None)

    def run(self, signature: Signature, output: str, feed: Feed) -> np.ndarray:
        """Return one output of many calls, which the first axis counts. Each call's values fill their input."""
        tensors = {name: self.graph.tensors[i] for name, i in signature.inputs.items()}
        count = max(map(len, feed.values()))
        filled = {}
        for name, tensor in tensors.items():
            values = feed.get(name, np.zeros(1))
            rows = np.broadcast_to(values.reshape(len(values), -1), (count, tensor.size))
            filled[name] = rows.reshape(count, *tensor.shape).astype(tensor.dtype)
        result = signature.outputs[output]
        if result not in self._programs:
            self._programs[result] = BatchedGraph(self._plain_graph, signature.subgraph, result)
        program = self._programs[result]
        if not program.unsupported():
            return program.run({tensors[name].id: values for name, values in filled.items()})[result]
        runnable = self.source.runnable

        def run_each(_: Iterator[None]) -> np.ndarray:
            session = Session(runnable, signature_specs(self.graph), xnnpack=False)
            feeds = ({name: np.asarray(values[call]) for name, values in filled.items()} for call in range(count))
            return np.stack([session.run(signature.key, own)[output] for own in feeds])

        return in_child(run_each, seconds=run_seconds())

    @cached_property
    def _plain_graph(self) -> Graph:
        graph = inline_composites(self.graph)
        return in_floats(graph) if self.is_dequantized else graph
