"""Random small graphs with shared buffers, under random recipes: each result runs and stays close."""

import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import ai_quant
from ai_quant.errors import NothingToQuantizeError
from tests.support import litert, rules
from tests.support.nets import RELU, RELU6, SAME, Net, ints, options

CHANNELS = 8
SHAPE = (1, 4, 4, CHANNELS)


def shared(net, pool, pick, shape):
    """Weights that are new, an earlier tensor, or a new tensor on an earlier buffer."""
    earlier = pool.setdefault(shape, [])
    if earlier and pick % 3:
        return earlier[pick % len(earlier)] if pick % 3 == 1 else net.alias(earlier[pick % len(earlier)])
    fan_in = np.prod(shape[1:]) if len(shape) > 1 else 16
    earlier.append(net.const(net.normal(*shape, scale=fan_in**-0.5)))
    return earlier[-1]


def halves(net, a, b):
    first = net.op("SLICE", a, ints(0, 0, 0, 0), ints(1, 4, 4, CHANNELS // 2))
    _, second = net.op("SPLIT", np.int32(3), b, options=options("Split", numSplits=2), out=["float32"] * 2)
    return net.concat(first, second)


# Each step keeps the shape and, roughly, the size of the values.
STEPS = {
    "dense": lambda net, a, b, w, n: net.dense(a, weights=w(CHANNELS, CHANNELS), bias=w(CHANNELS) if n % 2 else None),
    "conv": lambda net, a, b, w, n: net.conv(
        a, weights=w(CHANNELS, 3, 3, CHANNELS), bias=w(CHANNELS), activation=n % 2
    ),
    "depthwise": lambda net, a, b, w, n: net.depthwise(a),
    "matmul": lambda net, a, b, w, n: net.matmul(a, w(CHANNELS, CHANNELS), transposed=bool(n % 2)),
    "add": lambda net, a, b, w, n: net.binary("ADD", a, b, (0, RELU, RELU6)[n % 3]),
    "bias": lambda net, a, b, w, n: net.binary(("ADD", "SUB")[n % 2], a, w(CHANNELS)),
    "scale": lambda net, a, b, w, n: net.binary("MUL", a, 1 + net.normal(CHANNELS, scale=0.2)),
    "gate": lambda net, a, b, w, n: net.binary("MUL", a, net.op("LOGISTIC", b)),
    "unary": lambda net, a, b, w, n: net.op(("TANH", "RELU", "ABS", "NEG", "SIN", "HARD_SWISH")[n % 6], a),
    "prelu": lambda net, a, b, w, n: net.op("PRELU", a, w(CHANNELS)),
    "pool": lambda net, a, b, w, n: net.pool(("MAX_POOL_2D", "AVERAGE_POOL_2D")[n % 2], a, 2, 1, SAME),
    "maximum": lambda net, a, b, w, n: net.op("MAXIMUM", a, b if n % 2 else w(CHANNELS)),
    "transpose": lambda net, a, b, w, n: net.op("TRANSPOSE", a, ints(0, 2, 1, 3)),
    "concat": lambda net, a, b, w, n: halves(net, a, b),
}

picks = st.integers(0, 59)
steps = st.lists(st.tuples(st.sampled_from(["dense", "conv"] * 2 + list(STEPS)), picks, picks), min_size=2, max_size=7)
regexes = st.sampled_from([".*", "dense", "conv", r"[02468];", r"[1357];", "^x", "add|mul"])
granularities = st.sampled_from(["CHANNELWISE", "TENSORWISE"])


def any_rule(regex):
    return st.one_of(
        st.builds(rules.static, st.sampled_from([8, 16]), st.just(8), granularities, regex, symmetric=st.booleans()),
        st.builds(rules.static, regex=regex),
        st.builds(rules.dynamic, st.just(8), granularities, regex),
        st.builds(rules.weight_only, st.just(8), granularities, regex, symmetric=st.booleans()),
        st.builds(rules.fp16, regex),
    )


narrow_rule = st.one_of(
    st.builds(rules.dynamic, st.just(4)), st.builds(rules.static, st.sampled_from([8, 16]), st.just(4))
)
later_rules = st.lists(any_rule(regexes) | st.builds(rules.skip, regexes), max_size=3)
io_types = st.sampled_from([None, None, "float", "int8", "uint8"])


def build(seed, plan):
    net, pool = Net(seed), {}
    tensors = [net.feed("x", SHAPE, -2, 2)]
    for name, first, second in plan:
        a, b = tensors[-1 - first % min(2, len(tensors))], tensors[second % len(tensors)]
        tensors.append(STEPS[name](net, a, b, lambda *shape, pick=first: shared(net, pool, pick, shape), second))
    # With the input added, no output can cancel to nothing, where an SNR would have no meaning.
    return net.model(*(net.concat(tensor, tensors[0]) for tensor in tensors[-2:])), net.data


def check(seed, plan, recipe, io, rewrites, floor_db):
    model, data = build(seed, plan)
    try:
        result = ai_quant.quantize(model, recipe, data, io=io, rewrites=rewrites)
    except NothingToQuantizeError:
        assume(False)
    assert result.report.verdict.status == "verified"
    assert litert.worst_snr(model, result, data) > floor_db
    dequantized = {op.outputs[0].name for op in litert.ops(result, "DEQUANTIZE") if op.inputs[0].dtype == "int8"}
    assert not any(op.inputs[0].name in dequantized for op in litert.ops(result, "QUANTIZE"))


@settings(max_examples=100)
@given(st.integers(0, 999), steps, any_rule(st.just(".*")), later_rules, io_types, st.sampled_from(["all", "off"]))
def test_eight_bit_recipes(seed, plan, base, later, io, rewrites):
    check(seed, plan, [base, *later], io, rewrites, floor_db=28)


@settings(max_examples=25)
@given(st.integers(0, 999), steps, narrow_rule, later_rules, io_types)
def test_four_bit_recipes(seed, plan, base, later, io):
    check(seed, plan, [base, *later], io, "large", floor_db=12)
