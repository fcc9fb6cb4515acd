"""Find layer norms and RMS norms by what their ops compute, whichever exporter wrote them and in whatever order.

The ops around each square root are evaluated on random rows. A result that is `gamma * norm(x) + beta` is a norm.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.ops.table import RESHAPES
from ai_quant.pipeline.equalization.calibrated_graph import CalibratedGraph

ROOTS = ("RSQRT", "SQRT")
_MAX_OPS = 32  # exporters spell a norm in 6 to 16 ops
_MAX_VALUES = 1 << 21  # a larger tensor takes too long to probe
_PROBES = 3  # two rows fix a channel's gamma and beta, and a third tests them
_TOLERANCE = 1e-5
# The new ops leave epsilon out. It must be under one of these shares of a variance.
_EPSILON_OF_LARGEST = 1e-4  # int8 cannot tell smaller rows from zero anyway
_EPSILON_OF_SMALLEST = 1e-2  # no row then changes by more than half a percent
_ROUGH_EPSILON = 1e-1  # or by five percent, which is still less than int8 loses in the norm's own ops

_ELEMENTWISE: dict[str, Callable[..., np.ndarray]] = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "DIV": np.divide,
    "POW": np.power,
    "NEG": np.negative,
    "SQUARE": np.square,
    "SQRT": np.sqrt,
    "RSQRT": lambda x: x**-0.5,
    "SQUARED_DIFFERENCE": lambda x, y: np.square(x - y),
}
_REDUCTIONS: dict[str, Callable[..., np.ndarray]] = {"MEAN": np.mean, "SUM": np.sum}
_KINDS = (*_ELEMENTWISE, *_REDUCTIONS, *RESHAPES)

Values = dict[int, np.ndarray]  # by tensor: [probe, *shape]


@dataclass(frozen=True)
class Norm:
    """`last` gives gamma * x / rms(x) + beta over the last axis, where x is `source`, less its mean if `mean`."""

    source: int
    last: Op
    root: Op  # takes the square root
    gamma: np.ndarray
    beta: np.ndarray
    mean: Op | None  # an op that computes each row's mean, if that is still to be subtracted
    ops: tuple[Op, ...]  # all that lie between the source and the result
    has_flat_rows: bool  # in some sample, a row's variance was no larger than epsilon
    is_rough: bool  # leaving its epsilon out would show in int16


def find_norms(calibrated: CalibratedGraph) -> Iterator[Norm]:
    """Yield each norm that the file spells out in elementary ops."""
    return filter(None, (norm_around(calibrated, root) for root in calibrated.graph.ops(*ROOTS)))


def norm_around(calibrated: CalibratedGraph, root: Op) -> Norm | None:
    """Return the norm of the file whose square root this op takes. It runs the norm's ops, so ask it last."""
    sources = _sources(calibrated.graph, root) if root.made_from is None else []
    return next(filter(None, (_match(calibrated, root, source) for source in sources)), None)


def centring_ops(graph: Graph, tensor: int) -> list[Op]:
    """Return the SUB that makes a tensor by taking each row's mean from it, and the ops that find that mean."""
    difference = graph.producers.get(tensor)
    if difference is None or difference.kind != "SUB" or difference.fused_activation:
        return []
    source, means = (graph.tensors[i] for i in difference.inputs)
    ops = list(islice(graph.upstream([means.id], through=lambda op: op.kind == "RESHAPE"), 2))
    axes = graph.constant(ops[-1].input(1)) if ops and ops[-1].kind == "MEAN" else None
    if not axes or ops[-1].inputs[0] != source.id or means.shape != (*source.shape[:-1], 1):
        return []
    rank = len(source.shape)
    averaged = {axis for axis in axes.values().reshape(-1) % rank if source.stated_shape[axis] != 1}
    return [difference, *ops] if averaged == {rank - 1} else []


def _is_plain(op: Op) -> bool:
    return op.kind in _KINDS and not op.fused_activation


def _sources(graph: Graph, root: Op) -> list[int]:
    """Return the tensors before `root` that have a row for each of its values, the nearest first."""
    rows = graph.tensors[root.outputs[0]].size
    ops = filter(_is_plain, islice(graph.upstream(root.inputs, through=_is_plain), _MAX_OPS))
    tensors = [graph.tensors[i] for i in dict.fromkeys(i for op in ops for i in op.inputs)]
    wide = [tensor for tensor in tensors if tensor.is_float and not tensor.is_constant and tensor.size > rows]
    return [tensor.id for tensor in wide if rows * tensor.shape[-1] == tensor.size <= _MAX_VALUES]


def _match(calibrated: CalibratedGraph, root: Op, source: int) -> Norm | None:
    graph = calibrated.graph
    if graph.tensors[root.inputs[0]].label not in calibrated.ranges:
        return None
    shape = graph.tensors[source].shape
    smallest_variance, largest_variance = calibrated.ranges[graph.tensors[root.inputs[0]].label]
    ops = _ops_fed_by(graph, source)
    # The rows are so large that epsilon does not show. One more probe, of zeros, then gives epsilon itself.
    random = np.random.default_rng(0)
    probes = random.normal(size=(_PROBES + 1, *shape)) + random.normal(size=(_PROBES + 1, *shape[:-1], 1))
    probes *= 1e3 * np.sqrt(abs(largest_variance))
    probes[-1] = 0
    if root not in ops or not (values := _evaluate(graph, ops, source, probes)):
        return None
    epsilon = np.abs(values[root.inputs[0]][-1]).max()
    is_rough = not epsilon <= max(_EPSILON_OF_LARGEST * largest_variance, _EPSILON_OF_SMALLEST * smallest_variance)
    if is_rough and not epsilon <= _ROUGH_EPSILON * smallest_variance:
        return None
    has_flat_rows = bool(smallest_variance <= 2 * epsilon)  # the root's input includes epsilon
    values = {tensor: value[:_PROBES] for tensor, value in values.items()}
    rows = values[source].reshape(-1, shape[-1])
    means = rows.mean(1, keepdims=True)
    for is_centred in (False, True):
        inner = rows - means if is_centred else rows
        found = _last_affine(graph, ops, values, inner / np.sqrt(np.square(inner).mean(1, keepdims=True)))
        if not found:
            continue
        last, gamma, beta = found
        needed = set(graph.upstream(last.outputs, through=ops.__contains__, borders=(source,)))
        parts = tuple(op for op in ops if op in needed)
        if not is_centred:
            return Norm(source, last, root, gamma, beta, None, parts, has_flat_rows, is_rough)
        if centring := _giving(parts, values, inner):
            rest = parts[parts.index(centring) + 1 :]
            return Norm(centring.outputs[0], last, root, gamma, beta, None, rest, has_flat_rows, is_rough)
        if mean := _giving(parts, values, means):
            return Norm(source, last, root, gamma, beta, mean, parts, has_flat_rows, is_rough)
    return None


def _ops_fed_by(graph: Graph, source: int) -> list[Op]:
    """Return, in an order in which they can run, the plain ops that depend on nothing but `source` and constants."""
    known = {source}
    ops: list[Op] = []
    pending = [source]
    while pending and len(ops) < _MAX_OPS:
        for op in graph.consumers(pending.pop(0)):
            # The second operand of a reshape is only its shape, which the result's own shape gives.
            operands = op.inputs[:1] if op.kind in RESHAPES else op.inputs
            if _is_plain(op) and op not in ops and all(i in known or graph.constant(i) for i in operands):
                ops.append(op)
                known.add(op.outputs[0])
                pending.append(op.outputs[0])
    return ops


@np.errstate(all="ignore")
def _evaluate(graph: Graph, ops: list[Op], source: int, probes: np.ndarray) -> Values | None:
    """Return the result of each op on each probe, or None if the shapes in the file do not agree."""
    values = {source: probes}
    signature = graph.tensors[source].shape_signature or ()

    def operand(tensor: int, probe: int) -> np.ndarray:
        data = graph.constant(tensor)
        return data.values() if data else values[tensor][probe]

    def result(op: Op, probe: int) -> np.ndarray:
        if op.kind in RESHAPES:
            return operand(op.inputs[0], probe)
        operands = [operand(i, probe) for i in op.inputs]
        if op.kind in _REDUCTIONS:
            axes = tuple(operands[1].reshape(-1).tolist())
            # At the file's shapes a free axis has size 1, which hides that it is summed over.
            is_free = operands[0].ndim == len(signature) and -1 in np.take(signature, axes)
            return _REDUCTIONS[op.kind](operands[0], axes) * (np.nan if is_free else 1)
        return _ELEMENTWISE[op.kind](*operands)

    try:
        for op in ops:
            shape = graph.tensors[op.outputs[0]].shape
            values[op.outputs[0]] = np.stack([np.reshape(result(op, i), shape) for i in range(len(probes))])
    except (ValueError, TypeError, IndexError):
        return None
    return values


def _last_affine(
    graph: Graph, ops: list[Op], values: Values, normalized: np.ndarray
) -> tuple[Op, np.ndarray, np.ndarray] | None:
    """Return the op that ends the norm, with gamma and beta. The norm goes on while its result has one reader."""
    found = None
    for op in ops:
        is_next = found is None or graph.sole_consumer(found[0].outputs[0]) is op
        affine = _affine_map(normalized, values[op.outputs[0]]) if is_next and op.kind not in RESHAPES else None
        if affine:
            found = op, *affine
    return found


@np.errstate(all="ignore")
def _affine_map(rows: np.ndarray, result: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the gain and the offset of each channel that turn `rows` into `result`, if there are any."""
    if result.size != rows.size or result.shape[-1] != rows.shape[1]:
        return None
    result = result.reshape(rows.shape)
    centred = rows - rows.mean(0)
    gamma = (centred * result).sum(0) / np.square(centred).sum(0)
    beta = result.mean(0) - gamma * rows.mean(0)
    if not (gamma.any() and _is_close(gamma * rows + beta, result)):
        return None
    beta[np.abs(beta) < _TOLERANCE * np.abs(gamma)] = 0
    return gamma.astype(np.float32), beta.astype(np.float32)


def _giving(ops: tuple[Op, ...], values: Values, wanted: np.ndarray) -> Op | None:
    """Return the first op whose result is `wanted`."""
    for op in ops:
        result = values[op.outputs[0]]
        if result.size == wanted.size and _is_close(result.reshape(wanted.shape), wanted):
            return op
    return None


def _is_close(actual: np.ndarray, wanted: np.ndarray) -> bool:
    return bool(np.abs(actual - wanted).max() <= _TOLERANCE * np.abs(wanted).max())
