"""Tell what each input of a model holds, from its type, its shape, its name and the ops that read it."""

import enum
import math
import re
import weakref
from collections.abc import Mapping
from dataclasses import dataclass

from ai_quant.litert.model.graph import Graph, Op, Signature, Tensor
from ai_quant.litert.ops.table import LAYERS

CHANNEL_COUNTS = (1, 3, 4)
_LEAST_SIDE = 16  # of a picture; smaller maps are features
_MOST_ASPECT = 1.5  # of a picture with one channel; a longer one is a spectrogram
_LEAST_WAVEFORM = 1024  # values along one axis
_LEAST_BINS = 65  # of a Fourier transform
_LOOKUPS = {"EMBEDDING_LOOKUP": 0, "GATHER": 1, "GATHER_ND": 1, "ONE_HOT": 0}  # the position of the indices
_WAVEFORM = re.compile("audio|wave|wav$|pcm|speech", re.IGNORECASE)
_SPECTROGRAM = re.compile("spectr|(?<![a-z])mel|logmel|mfcc|fbank|stft", re.IGNORECASE)
_MASK = re.compile("mask", re.IGNORECASE)
_POSITION = re.compile("pos(?![et])", re.IGNORECASE)
_PLACE = re.compile("pos(?![et])|offset|index", re.IGNORECASE)
_EMBEDDINGS = re.compile("embed", re.IGNORECASE)
_SEGMENT = re.compile("type|segment", re.IGNORECASE)


class Kind(enum.Enum):
    """What an input holds. The values name the kinds in messages."""

    PICTURE = "pictures"
    WAVEFORM = "waveforms"
    SPECTROGRAM = "spectrograms"
    MAGNITUDES = "spectra"
    TOKENS = "token ids"
    EMBEDDINGS = "embeddings"
    MASK = "masks"
    POSITIONS = "positions"
    FEATURES = "features"
    OTHER = "zeros"


TEXT_KINDS = (Kind.TOKENS, Kind.EMBEDDINGS)


@dataclass(frozen=True)
class Role:
    """What one input holds."""

    kind: Kind
    vocabulary: int = 0  # of tokens: the rows of the smallest table that they index


_known: "weakref.WeakKeyDictionary[Graph, dict[int, Role]]" = weakref.WeakKeyDictionary()


def input_roles(graph: Graph) -> Mapping[int, Role]:
    """Return the role of each input of each signature, by the id of its tensor. `state_pairs` tells which are state."""
    if graph not in _known:
        _known[graph] = {i: role for own in graph.entry_points for i, role in _roles_in(graph, own).items()}
    return _known[graph]


def _roles_in(graph: Graph, signature: Signature) -> dict[int, Role]:
    roles = {i: _role_of(graph, name, graph.tensors[i]) for name, i in signature.inputs.items()}
    # Only beside a text do these looser names stand for its positions.
    places = [
        i
        for name, i in signature.inputs.items()
        if _PLACE.search(name) and roles[i].kind in (Kind.TOKENS, Kind.FEATURES, Kind.OTHER)
    ]
    if any(role.kind in TEXT_KINDS for i, role in roles.items() if i not in places):
        roles |= {i: Role(Kind.POSITIONS) for i in places if len(graph.tensors[i].shape) <= 2}
    return roles


def _role_of(graph: Graph, name: str, tensor: Tensor) -> Role:
    is_real = "float" in tensor.dtype or tensor.is_quantized
    if _MASK.search(name) and tensor.dtype != "string":
        return Role(Kind.MASK)
    if is_real and len(tensor.shape) > 1 and _EMBEDDINGS.search(name):
        return Role(Kind.EMBEDDINGS)
    is_named_sound = bool(_WAVEFORM.search(name) or _SPECTROGRAM.search(name))
    may_be_pixels = is_real or tensor.dtype in ("uint8", "int8")
    if channel_axis(tensor.stated_shape) is not None and may_be_pixels and not is_named_sound:
        return Role(Kind.PICTURE)
    if not is_real and _SEGMENT.search(name):
        return Role(Kind.OTHER)
    if "int" in tensor.dtype and not is_real and _POSITION.search(name):
        return Role(Kind.POSITIONS)
    if vocabulary := _vocabulary_of(graph, tensor):
        return Role(Kind.TOKENS, vocabulary)
    if tensor.dtype == "int16" and not is_real and tensor.size >= _LEAST_WAVEFORM:
        return Role(Kind.WAVEFORM)
    return Role(_kind_of_reals(graph, name, tensor) if is_real else Kind.OTHER)


def channel_axis(shape: tuple[int, ...]) -> int | None:
    """Return the axis of the channels, -1 or -3, if the shape is that of pictures or of a video."""
    if len(shape) < 3:
        return None
    for axis, sides in ((-1, shape[-3:-1]), (-3, shape[-2:])):
        is_large = all(side == -1 or side >= _LEAST_SIDE for side in sides)
        if shape[axis] not in CHANNEL_COUNTS or not is_large:
            continue
        # Of three axes, a first one of size 1 is the batch of some sequence, and a last one its only feature.
        is_grey_picture = len(shape) > 3 and (sides == (-1, -1) or 0 < max(sides) <= _MOST_ASPECT * min(sides))
        if shape[axis] > 1 or is_grey_picture:
            return axis
    return None


def _vocabulary_of(graph: Graph, tensor: Tensor) -> int:
    """Return the rows of the smallest table that the input indexes, as integers or as floats, or else 0."""

    def carries_ids(op: Op) -> bool:
        is_arithmetic = op.kind in ("ADD", "SUB", "MUL", "DIV") and graph.tensors[op.outputs[0]].is_float
        return not is_arithmetic and op.kind not in (*_LOOKUPS, *LAYERS, "SHAPE", "ARG_MAX", "ARG_MIN", "TOPK_V2")

    if tensor.dtype not in ("int32", "int64", "float32"):
        return 0
    readers = list(graph.downstream([tensor.id], carries_ids))
    ids = {tensor.id, *(i for op in readers if carries_ids(op) for i in op.outputs)}
    lookups = (op for op in readers if op.kind in _LOOKUPS and op.input(_LOOKUPS[op.kind]) in ids)
    return min((_table_rows(graph, op) for op in lookups), default=0)


def _table_rows(graph: Graph, lookup: Op) -> int:
    if lookup.kind == "ONE_HOT":
        depth = graph.constant(lookup.input(1))
        return max(int(depth.values().flat[0]), 0) if depth else 0
    shape = graph.tensors[lookup.inputs[1 - _LOOKUPS[lookup.kind]]].shape
    axis = lookup.option("axis")
    return max(shape[axis], 0) if -len(shape) <= axis < len(shape) else 0


def _kind_of_reals(graph: Graph, name: str, tensor: Tensor) -> Kind:
    shape = tensor.stated_shape
    axes = [size for size in (shape[1:] or shape) if size != 1]
    before_layers = {op.kind for op in graph.downstream([tensor.id], lambda op: op.kind not in LAYERS)}
    if "RFFT2D" in before_layers:
        return Kind.WAVEFORM
    if axes and axes[-1] >= _LEAST_BINS and math.log2(axes[-1] - 1).is_integer():
        return Kind.MAGNITUDES
    if _SPECTROGRAM.search(name):
        return Kind.MAGNITUDES if "LOG" in before_layers else Kind.SPECTROGRAM
    is_convolved = "CONV_2D" in before_layers or "DEPTHWISE_CONV_2D" in before_layers
    is_long = len(axes) == 1 and (axes[0] == -1 or axes[0] >= _LEAST_WAVEFORM)
    if (_WAVEFORM.search(name) and axes) or (is_long and is_convolved):
        return Kind.WAVEFORM
    return Kind.SPECTROGRAM if len(axes) == 2 and is_convolved else Kind.FEATURES
