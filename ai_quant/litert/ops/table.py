"""One row per op: the roles of its operands, and the kernels that LiteRT has for it.

Versions follow LiteRT's op_version.cc. Each row's values are tested in the interpreter.
"""

from dataclasses import replace
from typing import Any

from ai_quant.litert.model.graph import INPUT, OUTPUT, Graph, Op
from ai_quant.litert.ops import limits
from ai_quant.litert.ops.roles import Act, Bias, CellState, Fixed, OpSpec, Role, Shared, Weight

ACT, SHARED = Act(), Shared()
# For kernels that fill with the quantized value 0, or test for it, whatever the zero point.
CENTRED = Shared(symmetric=True)
PROBABILITY = Fixed(qparams_by_type={"int8": (1 / 256, -128), "int16": (1 / 32768, 0)})
UNIT = Fixed(qparams_by_type={"int8": (1 / 128, 0), "int16": (1 / 32768, 0)})
LOG_PROBABILITY = Fixed(qparams_by_type={"int8": (16 / 256, 127)})
COMPUTED_FILTER = Act(dtype="int8", symmetric=True)

_ASYMMETRIC_INPUTS = {"dynamic": {"asymmetricQuantizeInputs": True}}
_ANY_SCALE = {"int16": {"potScaleInt16": False}}


def _row(name: str, inputs: tuple[Role, ...], outputs: tuple[Role, ...], /, **fields: Any) -> OpSpec:
    """Build a row. A keyword that is no field of `OpSpec` names a kernel, and gives the op version that it needs."""
    facts = {key: value for key, value in fields.items() if key in OpSpec.__annotations__}
    versions = {key: value for key, value in fields.items() if key not in facts}
    return OpSpec(name, inputs, outputs, versions, **facts)


def _unary(name: str, output: Role = ACT, **fields: Any) -> OpSpec:
    return _row(name, (ACT,), (output,), **fields)


def _binary(name: str, **fields: Any) -> OpSpec:
    return _row(name, (ACT, ACT), (ACT,), broadcasts=True, **fields)


def _moves(name: str, *inputs: Role, **fields: Any) -> OpSpec:
    """Build the row of an op that moves or picks values: those of its first input, unless `inputs` is given."""
    roles = inputs or (SHARED,)
    return _row(name, roles, (next(role for role in roles if role),), **{"keeps_values": True, **fields})


def _splits(name: str, *inputs: Role, **fields: Any) -> OpSpec:
    return _moves(name, *inputs, variadic=True, **fields)


def _compares(name: str, **fields: Any) -> OpSpec:
    return _row(name, (SHARED, SHARED), (), broadcasts=True, **fields)


def _calls(name: str) -> OpSpec:
    """Build the row of an op that hands tensors to a subgraph or a variable. `ops.links` ties the two sides."""
    return _row(name, (ACT,), (ACT,), int8=1, int16=1, variadic=True)


def _matmul_axis(graph: Graph, op: Op) -> int:
    return len(graph.tensors[op.inputs[1]].shape) - (2 if op.option("adjY") else 1)


def _is_grouped(graph: Graph, op: Op) -> bool:
    return graph.tensors[op.inputs[0]].shape[-1:] != graph.tensors[op.inputs[1]].shape[-1:]


def _layer(name: str, *inputs: Role, **fields: Any) -> OpSpec:
    return _row(name, inputs, (ACT,), min_output_scale=limits.product, is_layer=True, **fields)


def _recurrent(name: str, *inputs: Role, output: Role = None, **fields: Any) -> OpSpec:
    return _row(name, inputs, (output,), options=_ASYMMETRIC_INPUTS, **fields)


def _filter(axis: int, **fields: Any) -> Weight:
    return Weight(axis, if_computed=COMPUTED_FILTER, **fields)


def _lstm(name: str, dynamic: int) -> OpSpec:
    biases = (Bias(0, weight) for weight in range(1, 5))
    inputs = (ACT, *[_GATE] * 11, *biases, _GATE, None, SHARED, CellState())
    spec = _recurrent(name, *inputs, output=SHARED, int8=1, dynamic=dynamic, obstacle=limits.lstm_obstacle)
    return replace(spec, intermediates=5)


_GATE = Weight(None, int16=())
_LSTM_CELL = (*[_GATE] * 11, *[None] * 4, _GATE, None)
_RNN_CELL = (_GATE, _GATE, None, None)
_MEMORY = Act(dtype="int16", symmetric=True)
_ALL_BITS, _TWO_WIDTHS = (8, 4, 2), (8, 4)

_WEIGHTED = (
    _layer(
        "FULLY_CONNECTED",
        ACT, _filter(0, dynamic=_ALL_BITS, int8=_ALL_BITS, int16=_ALL_BITS, blockwise=(4,)), Bias(),
        int8=4, int16=7, dynamic=9, dynamic_per_channel=12, w4=10, int16_w4=13, w2=14, options=_ASYMMETRIC_INPUTS,
        weight_rank=2,
    ),
    _layer(
        "CONV_2D",
        ACT, _filter(0, dynamic=_TWO_WIDTHS, int8=_TWO_WIDTHS, int16=_TWO_WIDTHS, repeats_scale=_is_grouped), Bias(),
        int8=3, int16=4, dynamic=2, dynamic_per_channel=5, w4=7, weight_rank=4,
    ),
    _layer(
        "DEPTHWISE_CONV_2D",
        ACT, _filter(3, int8=_TWO_WIDTHS, repeats_scale=lambda graph, op: True, narrow_if_named=True), Bias(),
        int8=3, int16=5, dynamic=6, w4=7, weight_rank=4,
    ),
    _layer("TRANSPOSE_CONV", None, _filter(0), ACT, Bias(2, 1), int8=2, int16=2, dynamic=2, weight_rank=4),
    _layer(
        "BATCH_MATMUL",
        ACT, Weight(_matmul_axis, static_per_channel=False, if_computed=ACT),
        int8=2, int16=3, dynamic=4, options=_ASYMMETRIC_INPUTS,
    ),
    _row(
        "EMBEDDING_LOOKUP",
        (None, Weight(0, dynamic=_ALL_BITS, blockwise=(4, 2), whole_byte_rows=True)), (),
        dynamic=3, dynamic_per_channel=4, w4=4, w2=5,
    ),
    _lstm("LSTM", dynamic=4),
    _lstm("UNIDIRECTIONAL_SEQUENCE_LSTM", dynamic=3),
    _recurrent("BIDIRECTIONAL_SEQUENCE_LSTM", None, *_LSTM_CELL * 2, *[None] * 5, *[_GATE] * 8, dynamic=3),
    _recurrent("RNN", None, *_RNN_CELL, dynamic=3),
    _recurrent("UNIDIRECTIONAL_SEQUENCE_RNN", None, *_RNN_CELL, dynamic=3),
    _recurrent("BIDIRECTIONAL_SEQUENCE_RNN", None, *_RNN_CELL * 2, None, _GATE, _GATE, dynamic=3),
    _recurrent(
        "SVDF",
        ACT, _GATE, replace(_GATE, if_static=_MEMORY), Bias(4, 2), _MEMORY,
        output=ACT, int8=3, dynamic=4, obstacle=limits.svdf_obstacle,
    ),
)  # fmt: skip

_ARITHMETIC = (
    _binary("ADD", int8=2, int16=3, min_output_scale=limits.addition, options=_ANY_SCALE, exact_inputs=2),
    _binary("SUB", int8=2, int16=5, min_output_scale=limits.addition, options=_ANY_SCALE, exact_inputs=2),
    _binary("MUL", int8=3, int16=4, min_output_scale=limits.product, folds_at_load=True),
    _binary("DIV", int8=1, int16=1),
    _binary("SQUARED_DIFFERENCE", int8=2, min_output_scale=limits.squared_difference),
    _row("PRELU", (ACT, Act(dtype="int8")), (ACT,), int8=1, int16=1, exact_inputs=1, is_leaky=True),
    _unary("RELU", int8=2, int16=3, min_output_scale=limits.rescale, exact_inputs=1),
    _unary("RELU6", int8=2, int16=3, min_output_scale=limits.rescale, exact_inputs=1),
    _unary("RELU_N1_TO_1", int8=1, min_output_scale=limits.rescale),
    _unary("RELU_0_TO_1", int8=1, min_output_scale=limits.rescale),
    _unary("LEAKY_RELU", int8=1, int16=2, min_output_scale=limits.rescale, exact_inputs=1, is_leaky=True),
    _unary("HARD_SWISH", int8=1, min_output_scale=limits.rescale),
    _unary("ELU", int8=1),
    _unary("GELU", int8=2, int16=2),
    _unary("ABS", int8=2, int16=3),
    # The kernel negates quantized values, so the lowest wraps around. Lowering writes a MUL by -1 instead.
    _unary("NEG", int8=1, int16=1, min_output_scale=limits.rescale),
    _unary("EXP", int8=2, int16=2),
    _unary("LOG", int8=2, int16=2),
    _unary("SQRT", int8=2, int16=2),
    _unary("RSQRT", int8=2, int16=3),
    _unary("LOGISTIC", PROBABILITY, int8=2, int16=3),
    _unary("SOFTMAX", PROBABILITY, int8=2, int16=3),
    _unary("TANH", UNIT, int8=2, int16=3),
    _unary("L2_NORMALIZATION", UNIT, int8=2),
    _unary("LOG_SOFTMAX", LOG_PROBABILITY, int8=2),
    _unary("MEAN", int8=2, int16=3, min_output_scale=limits.rescale),
    _unary("SUM", int8=2, int16=2, min_output_scale=limits.rescale),
    _unary("REDUCE_PROD", int8=2, int16=2, folds_at_load=True),
    _moves("AVERAGE_POOL_2D", int8=2, int16=3, keeps_values=False),
    _moves("RESIZE_BILINEAR", int8=2, int16=4, keeps_values=False),
    _moves("SCATTER_ND", None, CENTRED, int8=1, keeps_values=False),
)

_MOVEMENT = (
    _moves("RESHAPE", int8=1, int16=1, folds_at_load=True, is_reshape=True),
    _moves("SQUEEZE", int8=1, int16=1, is_reshape=True),
    _moves("EXPAND_DIMS", int8=1, int16=1, is_reshape=True),
    _moves("TRANSPOSE", int8=2, int16=5),
    _moves("SLICE", int8=2, int16=4),
    _moves("STRIDED_SLICE", int8=2, int16=2, folds_at_load=True),
    _moves("GATHER", int8=2, int16=4, folds_at_load=True),
    _moves("GATHER_ND", int8=1, int16=3),
    _moves("HASHTABLE_LOOKUP", None, None, CENTRED, int8=1, int16=1),
    _moves("TILE", int8=3, int16=3, folds_at_load=True),
    _moves("BROADCAST_TO", int8=3, int16=3),
    _moves("FILL", None, SHARED, int8=3, int16=3),
    _moves("REVERSE_V2", int8=3, int16=1),
    _moves("REVERSE_SEQUENCE", int16=1),
    _moves("PAD", int8=2, int16=3),
    _moves("PADV2", SHARED, None, SHARED, int8=2, int16=3),
    _moves("MIRROR_PAD", int8=2, int16=3),
    _moves("DILATE", SHARED, None, SHARED, int8=1, int16=1),
    _moves("SPACE_TO_DEPTH", int8=2),
    _moves("DEPTH_TO_SPACE", int8=2),
    _moves("SPACE_TO_BATCH_ND", int8=2, int16=4),
    _moves("BATCH_TO_SPACE_ND", int8=2, int16=4),
    _moves("RESIZE_NEAREST_NEIGHBOR", int8=2, int16=4),
    _moves("MAX_POOL_2D", int8=2, int16=3),
    _moves("REDUCE_MAX", int8=2, int16=3),
    _moves("REDUCE_MIN", int8=2, int16=3),
    _moves("TOPK_V2", int8=2, int16=3),
    _moves("MAXIMUM", SHARED, SHARED, int8=2, int16=4, broadcasts=True),
    _moves("MINIMUM", SHARED, SHARED, int8=2, int16=4, broadcasts=True),
    _moves("SELECT", None, SHARED, SHARED, int8=2, int16=2),
    _moves("SELECT_V2", None, SHARED, SHARED, int8=1, int16=1, broadcasts=True),
    _moves("DYNAMIC_UPDATE_SLICE", SHARED, SHARED, int8=1, int16=4),
    _moves("ONE_HOT", None, None, SHARED, SHARED, int8=1),
    _moves("SPARSE_TO_DENSE", None, None, SHARED, SHARED, int8=3),
    _moves("MATRIX_DIAG", CENTRED, int8=1, int16=1),
    _moves("MATRIX_SET_DIAG", SHARED, SHARED, int8=1, int16=1),
    _moves("STABLEHLO_PAD", SHARED, SHARED, int8=1, int16=1),
    _moves("STABLEHLO_GATHER", int8=1, int16=1),
    _moves("STABLEHLO_MAXIMUM", SHARED, SHARED, int8=1, int16=1),
    _moves("STABLEHLO_MINIMUM", SHARED, SHARED, int8=1, int16=1),
    _splits("CONCATENATION", int8=2, int16=3, folds_at_load=True),
    _splits("PACK", int8=2, int16=3),
    _splits("UNPACK", int8=2, int16=4),
    _splits("SPLIT", None, SHARED, int8=2, int16=4),
    _splits("SPLIT_V", SHARED, None, int8=2, int16=2),
)

_WITHOUT_FLOAT_RESULT = (
    _compares("EQUAL", int8=2, int16=5),
    _compares("NOT_EQUAL", int8=2, int16=4),
    _compares("LESS", int8=2, int16=3),
    _compares("LESS_EQUAL", int8=2, int16=2),
    _compares("GREATER", int8=2, int16=2),
    _compares("GREATER_EQUAL", int8=2, int16=3),
    _unary("ARG_MAX", None, int8=2),
    _unary("ARG_MIN", None, int8=2),
    _unary("SHAPE", None, int8=1, int16=1),
    _unary("RANK", None, int8=1, int16=1),
)

_CALLS = tuple(map(_calls, ("WHILE", "IF", "STABLEHLO_COMPOSITE", "READ_VARIABLE", "ASSIGN_VARIABLE", INPUT, OUTPUT)))

OPS = {spec.name: spec for spec in (*_WEIGHTED, *_ARITHMETIC, *_MOVEMENT, *_WITHOUT_FLOAT_RESULT, *_CALLS)}
LAYERS = tuple(spec.name for spec in OPS.values() if spec.is_layer)
BIASED_LAYERS = tuple(spec.name for spec in OPS.values() if spec.weight_rank)  # convolutions and FULLY_CONNECTED
RESHAPES = tuple(spec.name for spec in OPS.values() if spec.is_reshape)
CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")
COMPARISONS = frozenset(spec.name for spec in _WITHOUT_FLOAT_RESULT if len(spec.inputs) == 2)
