"""Write a Graph as a .tflite file, encoding its constants piece by piece, on all cores.

The flatbuffer's tables come first, and all data follows. While the file fits in 2 GB, each buffer's
`data` field points forward to its bytes, which is an ordinary inline flatbuffer that TFLite Micro and
MediaPipe read. Past that, the buffers of tensors use the schema's `offset` and `size`.

Every piece has its place before any is made, so the file is the same in whatever order they are done.
"""

import io
import struct
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ai_quant.base.files import PathLike, open_for_writing, reserve
from ai_quant.base.parallel import for_each
from ai_quant.base.progress import track
from ai_quant.errors import ModelError
from ai_quant.litert.model.constants import Constant
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.model.one_pass import OnePass
from ai_quant.litert.model.tables import Payload, Reference, build_tables

MAX_INLINE_BYTES = 2**31 - 1
ALIGNMENT = 16
_LENGTH_BYTES = 4
_SLACK_BYTES = 16  # XNNPACK's kernels may read this far past a buffer
_PIECE_ELEMENTS = 1 << 20  # its quantized values stay in the cache until they are written
_THREADED_FROM_ELEMENTS = 1 << 16  # a smaller constant is encoded sooner than a thread takes it over


class _Piece(NamedTuple):
    """A run of rows that one thread encodes and writes."""

    data: Constant
    position: int  # of the whole constant
    start: int
    stop: int


class _Layout(NamedTuple):
    """The place of everything in a file, which is known before any weight is encoded."""

    tables: bytearray
    payloads: list[Payload]
    positions: list[int]  # of each payload
    end: int  # of the last payload


class _CountingFile(io.BytesIO):
    """A seekable file that keeps only its position and its size."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = self.seek(size)

    def write(self, content: Any, /) -> int:
        count = memoryview(content).nbytes
        self.size = max(self.size, self.seek(count, io.SEEK_CUR))
        return count


def save_model(graph: Graph, path: PathLike) -> None:
    with open_for_writing(path) as file:
        write_model(graph, file)


def model_bytes(graph: Graph) -> bytes:
    stream = io.BytesIO()
    write_model(graph, stream)
    return stream.getvalue()


def size_of(graph: Graph, max_inline_bytes: int = MAX_INLINE_BYTES) -> int:
    """Return the exact size of the file that `write_model` gives, without reading or encoding the weights."""
    file = _CountingFile(_lay_out(graph, max_inline_bytes).end + _SLACK_BYTES)
    if graph.archive:
        graph.archive.append_to(file)
    return file.size


def write_model(graph: Graph, file: BinaryIO, max_inline_bytes: int = MAX_INLINE_BYTES) -> None:
    """Write the model to `file`, which must be empty and seekable."""
    layout = _lay_out(graph, max_inline_bytes)
    reserve(file, layout.end + _SLACK_BYTES)
    file.write(layout.tables)
    _write_payloads(file, layout.payloads, layout.positions)
    file.seek(layout.end)
    file.write(bytes(_SLACK_BYTES))
    if graph.archive:
        graph.archive.append_to(file)


def _lay_out(graph: Graph, max_inline_bytes: int) -> _Layout:
    """Build the tables, with inline buffers if the file stays within `max_inline_bytes`, and else with offsets."""
    tables, payloads = build_tables(graph, use_offsets=False)
    if _size_bound(tables, payloads) > max_inline_bytes:
        tables, payloads = build_tables(graph, use_offsets=True)
        # Inline data must lie within reach of a 32-bit offset, so it goes first.
        inline = [payload for payload in payloads if payload.reference is not Reference.FILE_OFFSET]
        by_offset = [payload for payload in payloads if payload.reference is Reference.FILE_OFFSET]
        if _size_bound(tables, inline) > MAX_INLINE_BYTES:
            raise ModelError(f"{graph.source}: its tables and metadata pass the format's limit of 2 GB; shrink them")
        payloads = inline + by_offset
    return _link(tables, payloads)


def _size_bound(tables: bytearray, payloads: Sequence[Payload]) -> int:
    """Return a size that the tables and these payloads cannot exceed, whatever padding they need."""
    return len(tables) + sum(payload.data.nbytes + 2 * ALIGNMENT for payload in payloads) + _SLACK_BYTES


def _link(tables: bytearray, payloads: list[Payload]) -> _Layout:
    """Give each payload its place after the tables, and point its fields there."""
    positions = []
    end = len(tables)
    for payload in payloads:
        position = -(-(end + _LENGTH_BYTES) // ALIGNMENT) * ALIGNMENT
        for from_end in payload.fields:
            field = len(tables) - from_end
            if payload.reference is Reference.FILE_OFFSET:
                struct.pack_into("<Q", tables, field, position)
            else:
                struct.pack_into("<I", tables, field, position - _LENGTH_BYTES - field)
        positions.append(position)
        end = position + payload.data.nbytes
    return _Layout(tables, payloads, positions, end)


def _write_payloads(file: BinaryIO, payloads: Sequence[Payload], positions: Sequence[int]) -> None:
    """Write the small constants and those that threads may not share, in order, and then the rest on all cores."""
    threaded = [payload.data for payload in payloads if _is_threaded(payload.data)]
    # The scales of these come with their quantized values, so only their positions are noted at first.
    by_products: dict[Hashable, list[int]] = {data.scales.key: [] for data in threaded if isinstance(data, OnePass)}
    pieces: list[_Piece] = []
    end = file.tell()
    for payload, position in track(zip(payloads, positions, strict=True), "writing", "buffer", len(payloads)):
        data = payload.data
        file.write(struct.pack("<I", _vector_length(payload)).rjust(position - end, b"\0"))
        end = position + data.nbytes
        if data.key in by_products:
            by_products[data.key].append(position)
            file.seek(end)
        elif _is_threaded(data):
            pieces += (_Piece(data, position, *rows) for rows in data.row_runs(_PIECE_ELEMENTS))
            file.seek(end)
        else:
            written = sum(file.write(piece.data) for piece in data.stored_bytes())
            if written != data.nbytes:
                raise AssertionError(f"a constant of {data.nbytes} bytes gave {written}")
    if pieces:
        _write_pieces(file, pieces, by_products)


def _vector_length(payload: Payload) -> int:
    """Return the length that precedes a payload. Data behind a file offset is no vector, and gets zero."""
    if payload.reference is Reference.BYTES:
        return payload.data.nbytes
    return payload.data.size if payload.reference is Reference.VALUES else 0


def _is_threaded(data: Constant) -> bool:
    return data.size >= _THREADED_FROM_ELEMENTS and data.is_thread_safe and not data.is_verbatim


def _write_pieces(file: BinaryIO, pieces: Sequence[_Piece], by_products: Mapping[Hashable, list[int]]) -> None:
    lock = threading.Lock()  # file systems let one thread write to a file at a time anyway

    def put(position: int, content: np.ndarray) -> None:
        with lock:
            file.seek(position)
            file.write(content.data)

    def write(piece: _Piece) -> None:
        data, position, start, stop = piece
        if isinstance(data, OnePass):
            content, scales = data.encode(start, stop)
            for scales_position in by_products[data.scales.key]:
                put(scales_position + data.scales.bytes_before(start), scales)
        else:
            content = data.stored_rows(start, stop)
        if len(content) != data.bytes_before(stop) - data.bytes_before(start):
            raise AssertionError(
                f"rows {start} to {stop} of a constant of shape {data.shape} gave {len(content)} bytes"
            )
        put(position + data.bytes_before(start), content)
        data.release(start, stop)

    for_each(write, track(pieces, "encoding", "piece", len(pieces)))
