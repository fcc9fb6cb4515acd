"""Write a runnable float32 model of any size, for tests of speed, memory and scale.

    python -m benchmarks.tools.synthetic wide --gigabytes 1 OUT.tflite
    python -m benchmarks.tools.synthetic deep --ops 20000 OUT.tflite

`wide` has a transformer's weight shapes: an embedding table with about a fifth of the bytes, then
residual pairs of FULLY_CONNECTED layers. Its weights are streamed out after the flatbuffer, so it may
pass 2 GB. `deep` is a chain of small ops. The same arguments give the same bytes. The weights are
Gaussian and repeat, so these models say nothing about accuracy. A gigabyte is 2**30 bytes.
Needs numpy, flatbuffers and ai-edge-litert.
"""

import argparse
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

Op = schema.BuiltinOperator
Shape = tuple[int, ...]

WIDTH, HIDDEN, TOKENS = 2048, 8192, 8
DEEP_WIDTH = 16
CHUNK = 1 << 20  # floats written at a time
ALIGNMENT = 64


class Graph:
    """One subgraph under construction. Its constants have shapes but no data until it is written."""

    def __init__(self) -> None:
        self.tensors: list[schema.TensorT] = []
        self.operators: list[schema.OperatorT] = []
        self.codes: list[int] = []
        self.constants: list[tuple[int, float]] = []  # element count, standard deviation

    def tensor(self, name: str, shape: Shape, kind: int = schema.TensorType.FLOAT32) -> int:
        self.tensors.append(schema.TensorT(name=name, shape=list(shape), type=kind))
        return len(self.tensors) - 1

    def constant(self, name: str, shape: Shape, deviation: float) -> int:
        index = self.tensor(name, shape)
        self.constants.append((math.prod(shape), deviation))
        self.tensors[index].buffer = len(self.constants)  # buffer 0 is the empty one
        return index

    def op(self, code: int, name: str, inputs: list[int], shape: Shape) -> int:
        if code not in self.codes:
            self.codes.append(code)
        output = self.tensor(name, shape)
        operator = schema.OperatorT(opcodeIndex=self.codes.index(code), inputs=inputs, outputs=[output])
        if code == Op.FULLY_CONNECTED:
            operator.builtinOptionsType = schema.BuiltinOptions.FullyConnectedOptions
            operator.builtinOptions = schema.FullyConnectedOptionsT()
        elif code == Op.ADD:
            operator.builtinOptionsType = schema.BuiltinOptions.AddOptions
            operator.builtinOptions = schema.AddOptionsT()
        self.operators.append(operator)
        return output

    def dense(self, name: str, source: int, units: int) -> int:
        rows, depth = self.tensors[source].shape
        weights = self.constant(f"{name}/weights", (units, depth), depth**-0.5)
        bias = self.constant(f"{name}/bias", (units,), 0.02)
        return self.op(Op.FULLY_CONNECTED, name, [source, weights, bias], (rows, units))

    def flatbuffer(self, buffers: list[schema.BufferT]) -> bytearray:
        """The model, whose input is the first tensor and whose output is the last."""
        last = len(self.tensors) - 1
        subgraph = schema.SubGraphT(
            name="main", tensors=self.tensors, operators=self.operators, inputs=[0], outputs=[last]
        )
        signature = schema.SignatureDefT(
            signatureKey="serving_default",
            inputs=[schema.TensorMapT(name=self.tensors[0].name, tensorIndex=0)],
            outputs=[schema.TensorMapT(name="output", tensorIndex=last)],
        )
        model = schema.ModelT(
            version=3,
            operatorCodes=[schema.OperatorCodeT(deprecatedBuiltinCode=c, builtinCode=c) for c in self.codes],
            subgraphs=[subgraph],
            buffers=[schema.BufferT(), *buffers],
            signatureDefs=[signature],
        )
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return builder.Output()


def wide(gigabytes: float) -> Graph:
    """An embedding table, then attention-sized and feed-forward-sized pairs while they fit."""
    graph, total, shape = Graph(), int(gigabytes * 2**30) // 4, (TOKENS, WIDTH)
    room, pairs = total * 4 // 5, []
    for units in itertools.cycle((WIDTH, WIDTH, HIDDEN)):
        if room < 2 * WIDTH * WIDTH:
            break
        if room >= 2 * units * WIDTH:
            room -= 2 * units * WIDTH
            pairs.append(units)
    vocabulary = max(total // WIDTH - 2 * sum(pairs), TOKENS)
    tokens = graph.tensor("tokens", (TOKENS,), schema.TensorType.INT32)
    table = graph.constant("embedding/table", (vocabulary, WIDTH), 1.0)
    state = graph.op(Op.EMBEDDING_LOOKUP, "embedding", [tokens, table], shape)
    for index, units in enumerate(pairs):
        branch = graph.dense(f"layer_{index}/up", state, units)
        branch = graph.op(Op.TANH, f"layer_{index}/tanh", [branch], (TOKENS, units))
        branch = graph.dense(f"layer_{index}/down", branch, WIDTH)
        state = graph.op(Op.ADD, f"layer_{index}/add", [state, branch], shape)
    return graph


def deep(ops: int) -> Graph:
    """FULLY_CONNECTED, ADD of a constant and TANH in turn, `ops` of them in all."""
    graph, shape = Graph(), (1, DEEP_WIDTH)
    state = graph.tensor("input", shape)
    for index in range(ops):
        name = f"op_{index}"
        if index % 3 == 0:
            state = graph.dense(name, state, DEEP_WIDTH)
        elif index % 3 == 1:
            state = graph.op(Op.ADD, name, [state, graph.constant(f"{name}/addend", shape, 0.5)], shape)
        else:
            state = graph.op(Op.TANH, name, [state], shape)
    return graph


def chunks(graph: Graph, seed: int) -> Iterator[np.ndarray]:
    """The data of all constants in order, as scaled random windows of one random block."""
    rng = np.random.default_rng(seed)
    block = rng.standard_normal(2 * CHUNK, dtype=np.float32)
    for count, deviation in graph.constants:
        for done in range(0, count, CHUNK):
            start, gain = rng.integers(CHUNK), np.float32(deviation * rng.uniform(0.75, 1.25))
            yield block[start : start + min(CHUNK, count - done)] * gain


def write_inline(graph: Graph, seed: int, out: Path) -> None:
    """Keep the constants inside the flatbuffer. Each must fit in one chunk."""
    buffers = [schema.BufferT(data=chunk.view(np.uint8)) for chunk in chunks(graph, seed)]
    out.write_bytes(graph.flatbuffer(buffers))


def write_appended(graph: Graph, seed: int, out: Path) -> None:
    """Stream the constants after the flatbuffer. Each size must be a multiple of ALIGNMENT."""
    # A zero offset would be left out of the flatbuffer, so its length is measured with ones.
    buffers = [schema.BufferT(offset=1, size=4 * count) for count, _ in graph.constants]
    start = offset = math.ceil(len(graph.flatbuffer(buffers)) / ALIGNMENT) * ALIGNMENT
    for buffer in buffers:
        buffer.offset, offset = offset, offset + buffer.size
    with out.open("wb") as file:
        file.write(graph.flatbuffer(buffers).ljust(start, b"\0"))
        file.writelines(chunk.data for chunk in chunks(graph, seed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=("wide", "deep"))
    parser.add_argument("out", type=Path)
    parser.add_argument("--gigabytes", type=float, default=1, help="size of a wide model")
    parser.add_argument("--ops", type=int, default=2000, help="length of a deep model")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.gigabytes <= 0 or args.ops <= 0:
        parser.error("--gigabytes and --ops must be positive")
    if args.kind == "wide":
        write_appended(wide(args.gigabytes), args.seed, args.out)
    else:
        write_inline(deep(args.ops), args.seed, args.out)


if __name__ == "__main__":
    main()
