"""The tiny chat model in the other forms that litert-torch exports, each with the structure of the real one."""

import functools

import numpy as np

from tests.support import chat
from tests.support.chat import CONTEXT, DEPTH, HEADS, LAYERS, PREFILL, VOCABULARY, WIDTH
from tests.support.containers import MODEL, container, contents
from tests.support.nets import Net, ints, options

WINDOW, RING, PAD, EXPERTS = 6, 16, 3, 4
PLAIN, WINDOWED = ("gpu", "split", "half"), ("ring",)  # which compute what `chat.decoder` does
FORMS = (*PLAIN, *WINDOWED, "per_layer", "convolution", "delta", "experts")
_TAKE_EMBEDDINGS = ("split", "half", "per_layer")
_EXECUTOR_METADATA = 9


def joined(net, axis, *parts, out="float32"):
    return net.op("CONCATENATION", *parts, options=options("Concatenation", axis=axis), out=out)


def cut(net, x, axis, begin, size):
    is_axis = np.arange(len(net.shape(x))) == axis
    bounds = np.int32(is_axis * begin), np.int32(np.where(is_axis, size, net.shape(x)))
    return net.op("SLICE", x, *bounds, out=net.tensors[x].dtype)


def written(net, cache, rows, position):
    start = joined(net, 0, ints(0, 0), position, ints(0), out="int32")
    return net.op("DYNAMIC_UPDATE_SLICE", cache, rows, start)


def delta_rule(net, *inputs, name="gated_delta_update"):
    shapes = [net.shape(inputs[2]), net.shape(inputs[5])]
    return net.op("CUSTOM", *inputs, custom_code=name, out=["float32"] * 2, shapes=shapes)


class _Exporter(chat._Exporter):
    def __init__(self, form):
        super().__init__(form in _TAKE_EMBEDDINGS)
        self.form = form

    def dense(self, x, layer, role):
        if self.form != "half":
            return super().dense(x, layer, role)
        net, weights = self.net, self.constant((layer, role))
        shape = *net.shape(x)[:-1], net.shape(weights)[0]
        table = options("FullyConnected", keepNumDims=True)
        x = net.op("CAST", x, out="float16")
        return net.op("CAST", net.op("FULLY_CONNECTED", x, weights, None, options=table, out="float16", shapes=[shape]))

    def signature(self, key, length):
        net, form = self.net, self.form
        self.length, self.results = length, {}
        if self.takes_embeddings:
            x = net.argument("embeddings", (1, length, WIDTH))
        else:
            self.tokens = net.argument("tokens", (1, length), "int32")
            rows = net.op(
                "EMBEDDING_LOOKUP", net.op("RESHAPE", self.tokens, ints(length), out="int32"), self.constant("table")
            )
            x = net.reshape(rows, 1, length, WIDTH)
        if form == "split":
            x = net.binary("MUL", x, net.reshape(net.argument("pos_emb_cos", (1, length, 1, 1)), 1, length, 1))
        else:
            self.positions = net.argument("input_pos", (length,), "int32")
            self.first = cut(net, self.positions, 0, 0, 1)
        if form in ("gpu", "ring"):
            parameters = net.op("RESHAPE", net.argument("param_tensor", (1, 1, 1, 7), "int32"), ints(7), out="int32")
            self.first, self.end = cut(net, parameters, 0, 0, 1), cut(net, parameters, 0, 1, 1)
        if form == "ring":
            self.mask = net.argument("local_mask", (1, 1, length, RING + (length if length > 1 else 0)), "bool")
            net.argument("mask", (1, 1, length, CONTEXT), "bool")
        else:
            width = CONTEXT + (length if form == "split" else 0)
            self.mask = net.argument("mask", (1, 1, length, width), "bool" if form == "gpu" else "float32")
        if form == "per_layer":
            own = net.argument("per_layer_embeddings", (1, length, LAYERS, WIDTH))
        for layer in range(LAYERS):
            if form == "per_layer":
                x = net.binary("ADD", x, net.reshape(cut(net, own, 2, layer, 1), 1, length, WIDTH))
            normed = self.norm(x, (layer, "first_norm"))
            parts = [self.dense(normed, layer, f"{part}_proj") for part in "qkv"]
            mix = self.attention
            if layer == 0 and form in ("convolution", "delta", "unknown"):
                mix = self.convolution if form == "convolution" else self.delta
            x = net.binary("ADD", x, self.dense(mix(layer, *parts), layer, "o_proj"))
            normed = self.norm(x, (layer, "second_norm"))
            gate = self.dense(normed, layer, "gate_proj")
            hidden = net.binary(
                "MUL", net.binary("MUL", gate, net.op("LOGISTIC", gate)), self.dense(normed, layer, "up_proj")
            )
            result = self.dense(hidden, layer, "down_proj")
            x = net.binary("ADD", x, net.binary("MUL", result, self.routed(normed)) if form == "experts" else result)
        if length == 1:
            self.results["logits"] = net.dense(self.norm(x, "norm"), weights=self.constant("table"), bias=None)
        net.end(signature=key, **self.results)

    def attention(self, layer, *parts):
        net, length = self.net, self.length
        queries, *new = (self.heads(part, length) for part in parts)
        keys, values = (self.remembered(f"{part}_{layer}", rows) for part, rows in zip("kv", new, strict=True))
        scores = net.matmul(queries, keys, transposed=True)
        if self.form == "split":
            scores = joined(net, 3, scores, net.matmul(queries, new[0], transposed=True))
        if self.form in ("gpu", "ring"):
            odds = net.softmax(net.op("SELECT_V2", self.mask, scores, -1e4))
        else:
            odds = net.softmax(net.binary("ADD", scores, self.mask))
        if self.form == "split":
            earlier, own = cut(net, odds, 3, 0, CONTEXT), cut(net, odds, 3, CONTEXT, length)
            return self.merged(net.binary("ADD", net.matmul(earlier, values), net.matmul(own, new[1])))
        return self.merged(net.matmul(odds, values))

    def merged(self, x):
        return self.net.reshape(self.net.op("TRANSPOSE", x, ints(0, 2, 1, 3)), 1, self.length, WIDTH)

    def remembered(self, part, rows):
        """What attention reads of a cache."""
        net, name = self.net, f"kv_cache_{part}"
        cache = net.argument(name, (1, HEADS, RING if self.form == "ring" else CONTEXT, DEPTH))
        if self.form == "split":
            self.results[f"kv_slice_{part}"] = rows
            return cache
        if self.form != "ring":
            self.results[name] = written(net, cache, rows, self.first)
            return self.results[name]
        positions = net.binary("ADD", self.first, ints(*range(self.length)), out="int32")
        places = net.op("FLOOR_MOD", positions, ints(RING), out="int32")
        spread = net.op("ONE_HOT", places, np.int32(RING), 1.0, 0.0, options=options("OneHot", axis=0))
        spread = net.binary("MUL", spread, net.op("CAST", net.op("LESS", positions, self.end, out="bool")))
        is_written = net.op("GREATER", net.reshape(net.reduce("SUM", spread, 1), 1, 1, RING, 1), 0.0, out="bool")
        self.results[name] = net.op("SELECT_V2", is_written, net.matmul(spread, rows), cache)
        return joined(net, 2, cache, rows) if self.length > 1 else self.results[name]

    def is_token(self):
        return self.net.op("CAST", self.net.op("NOT_EQUAL", self.tokens, np.int32(PAD), out="bool"))

    def convolution(self, layer, gate, x, other):
        net, length = self.net, self.length
        whole = joined(net, 1, net.argument("kv_cache_c_0", (1, 2, WIDTH)), net.binary("MUL", x, other))
        if length == 1:
            self.results["kv_cache_c_0"] = cut(net, whole, 1, 1, 2)
        else:
            count = net.op("CAST", net.reduce("SUM", self.is_token(), 1, keep=False), out="int32")
            last = net.binary("ADD", count, ints(0, 1), out="int32")
            self.results["kv_cache_c_0"] = net.op(
                "GATHER", whole, last, options=options("Gather", axis=1), shapes=[(1, 2, WIDTH)]
            )
        taps = Net(2).normal(1, 1, 3, WIDTH), np.zeros(WIDTH, np.float32)
        table = options("DepthwiseConv2D", padding=1, strideW=1, strideH=1, depthMultiplier=1)
        mixed = net.op("DEPTHWISE_CONV_2D", net.reshape(whole, 1, 1, length + 2, WIDTH), *taps, options=table)
        return net.binary("MUL", net.reshape(mixed, 1, length, WIDTH), gate)

    def delta(self, layer, *parts):
        net = self.net
        queries, keys, values = (self.heads(part, self.length) for part in parts)
        queries, keys = (net.binary("MUL", net.op("TANH", cut(net, own, 1, 0, 1)), 0.2) for own in (queries, keys))
        betas = net.binary("MUL", net.op("LOGISTIC", net.reduce("MEAN", values, 3, keep=False)), self.is_token())
        state = net.argument("kv_cache_r_0", (1, HEADS, DEPTH, DEPTH))
        inputs = queries, keys, values, betas, net.binary("MUL", betas, -0.2), state
        name = "gated_delta_update" if self.form == "delta" else "a_new_kernel"
        result, self.results["kv_cache_r_0"] = delta_rule(net, *inputs, name=name)
        return net.binary("MUL", self.merged(result), 8.0)

    def routed(self, x):
        """The weight of the one expert that is there."""
        net = self.net
        if "router" not in self.buffers:
            self.buffers["router"] = net.const(Net(3).normal(EXPERTS, WIDTH, scale=0.05))
        odds = net.softmax(net.dense(x, weights=net.alias(self.buffers["router"]), bias=None))
        best, chosen = net.op("TOPK_V2", odds, np.int32(EXPERTS - 1), out=["float32", "int32"])
        return net.reduce(
            "SUM", net.binary("MUL", best, net.op("CAST", net.op("EQUAL", chosen, ints(0), out="bool"))), 2
        )


def _per_layer_embedder():
    net = Net(4)
    tokens = net.op("RESHAPE", net.argument("token_ids", (1, 1), "int32"), ints(1), out="int32")
    rows = net.op("EMBEDDING_LOOKUP", tokens, net.normal(VOCABULARY, LAYERS * WIDTH, scale=0.02))
    return net.model(signature="per_layer_embedder", embeddings=net.reshape(rows, 1, 1, LAYERS, WIDTH))


def _auxiliary():
    net = Net()
    for key, length in (("prefill", PREFILL), ("decode", 1)):
        angles = net.binary("MUL", net.op("CAST", net.argument("input_pos", (length,), "int32")), 0.0)
        net.end(signature=f"{key}_rope", pos_emb_cos=net.reshape(net.op("COS", angles), 1, length, 1, 1))
        net.argument("input_tokens", (1, length), "int32")
        earlier = np.tile(ints(*range(CONTEXT)), (length, 1))
        is_earlier = net.op("LESS", earlier, net.argument("time_step", (), "int32"), out="bool")
        is_own = net.op(
            "LOGICAL_AND", np.tri(length, dtype=bool), net.argument("valid_mask", (1, length), "bool"), out="bool"
        )
        mask = net.op("SELECT_V2", joined(net, 1, is_earlier, is_own, out="bool"), 0.0, -100.0)
        net.end(signature=f"{key}_mask", mask=net.reshape(mask, 1, 1, length, -1))
        first, caches = cut(net, net.argument("input_pos", (length,), "int32"), 0, 0, 1), {}
        for name in (f"{part}_{layer}" for part in "kv" for layer in range(LAYERS)):
            cache = net.argument(f"kv_cache_{name}", (1, HEADS, CONTEXT, DEPTH))
            caches[f"kv_cache_{name}"] = written(
                net, cache, net.argument(f"kv_slice_{name}", (1, HEADS, length, DEPTH)), first
            )
        net.end(signature=f"{key}_cache_update", **caches)
    return net.model()


@functools.cache
def bundle(form, without=None):
    """A container of one of `FORMS`, or "unknown" for one with an op that nothing here can run."""
    metadata, tokenizer = contents(chat.bundle())[:2]
    sections = [(chat.METADATA, None, metadata), (chat.HUGGING_FACE, None, tokenizer)]
    sections.append((MODEL, chat.DECODER, _Exporter(form).model()))
    if form in _TAKE_EMBEDDINGS:
        sections.append((MODEL, chat.EMBEDDER, chat.embedder()))
    if form == "per_layer":
        sections.append((MODEL, "tf_lite_per_layer_embedder", _per_layer_embedder()))
    if form == "split":
        sections.append((MODEL, "tf_lite_aux", _auxiliary()))
    if form == "ring":
        sections.append((_EXECUTOR_METADATA, None, chat.field(1, chat.field(3, bytes([3 << 3, WINDOW])))))
    return container(*(section for section in sections if without is None or section[1] != without))
