"""A small encoder-decoder in the forms that exporters give it. All forms have the same weights."""

import numpy as np

from tests.support.litert import call
from tests.support.nets import Net, ints

VOCABULARY, WIDTH, CONTEXT, FRAMES, BANDS = 48, 32, 12, 6, 16
PROMPT, STOP = (1, 2), 0
DECODING = {"prompt": PROMPT, "stop": STOP}

_random = np.random.default_rng(0)
_WEIGHTS = {name: _random.normal(0, WIDTH**-0.5, (WIDTH, WIDTH)) for name in ("q", "k", "v", "cq", "ck", "cv", "out")}
_WEIGHTS |= {"in": _random.normal(0, 0.5, (WIDTH, BANDS)), "table": _random.normal(0, 1, (VOCABULARY, WIDTH))}
# Late positions point at the stop token, so transcripts end.
_WEIGHTS["places"] = _random.normal(0, 0.3, (CONTEXT, WIDTH))
_WEIGHTS["ends"] = np.outer(np.linspace(-0.6, 1.2, CONTEXT), _WEIGHTS["table"][STOP])
_WEIGHTS["never"] = np.outer(np.full(CONTEXT, -0.6), _WEIGHTS["table"][STOP])


def features(count=16, seed=1):
    return np.random.default_rng(seed).standard_normal((count, 1, FRAMES, BANDS)).astype(np.float32)


class Model:
    """`names` renames inputs and outputs. With `padded`, both halves take a mask of the encoder's frames."""

    def __init__(self, names=None, padded=False, head_factor=None, stops=True):
        self.net = Net()
        self._names, self._padded, self._head_factor = names or {}, padded, head_factor
        self._constants, self._ends = {}, "ends" if stops else "never"

    def encoder(self, key="encode"):
        hidden = self.net.op("TANH", self._dense(self._input("features", (1, FRAMES, BANDS)), "in"))
        if self._padded:
            hidden = self.net.binary("MUL", hidden, self.net.reshape(self._input("mask", (1, FRAMES)), 1, FRAMES, 1))
        self._end(key, cross_k=self._dense(hidden, "ck"), cross_v=self._dense(hidden, "cv"))
        return self

    def decoder(self, cached=True, key="decode"):
        net, length, caches = self.net, 1 if cached else CONTEXT, {}
        tokens = self._input("tokens", (1, length), "int32")
        cross = [self._input(f"in_cross_{kind}", (1, FRAMES, WIDTH)) for kind in "kv"]
        places = self._input("input_pos", (1,), "int32") if cached else net.const(ints(*range(CONTEXT)))
        x = net.op("EMBEDDING_LOOKUP", net.op("RESHAPE", tokens, ints(length), out="int32"), self._constant("table"))
        x = net.binary("ADD", x, net.op("EMBEDDING_LOOKUP", places, self._constant("places")))
        x = net.reshape(x, 1, length, WIDTH)
        own = [self._dense(x, kind) for kind in "kv"]
        if cached:
            start = net.op("PAD", places, np.array([[1, 1]], np.int32), out="int32")
            for name, rows in zip(("kv_cache_k", "kv_cache_v"), own, strict=True):
                caches[name] = net.op("DYNAMIC_UPDATE_SLICE", self._input(name, (1, CONTEXT, WIDTH)), rows, start)
        x = self._attend(x, "q", *(caches.values() or own), self._input("causal_mask", (1, length, CONTEXT)))
        padding = None
        if self._padded:
            padding = net.binary("MUL", net.binary("SUB", self._input("mask", (1, FRAMES)), 1.0), 30.0)
        x = net.op("TANH", self._dense(self._attend(x, "cq", *cross, padding), "out"))
        x = net.binary("ADD", x, net.op("EMBEDDING_LOOKUP", places, self._constant(self._ends)))
        head = self._constant("table")
        if self._head_factor:
            head = net.const(self._head_factor * _WEIGHTS["table"].astype(np.float32), "head")
        self._end(key, logits=net.dense(x, weights=head, bias=None, name="head"), **caches)
        return self

    def content(self):
        return self.net.model()

    def _attend(self, x, name, keys, values, mask):
        net = self.net
        scores = net.binary("MUL", net.matmul(self._dense(x, name), keys, transposed=True), 0.4)
        weights = net.softmax(scores if mask is None else net.binary("ADD", scores, mask))
        return net.binary("ADD", x, net.binary("MUL", net.matmul(weights, values), 2.0))

    def _input(self, name, shape, dtype="float32"):
        return self.net.argument(self._names.get(name, name.removeprefix("in_")), shape, dtype)

    def _end(self, key, **outputs):
        self.net.end(signature=key, **{self._names.get(f"out_{name}", name): y for name, y in outputs.items()})

    def _dense(self, x, name):
        return self.net.dense(x, weights=self._constant(name), bias=None, name=f"{name}/out")

    def _constant(self, name):
        if name in self._constants:
            return self.net.alias(self._constants[name], name)
        return self._constants.setdefault(name, self.net.const(_WEIGHTS[name].astype(np.float32), name))


def step(token, position):
    mask = np.where(np.arange(CONTEXT) <= position, 0, -1e9).astype(np.float32).reshape(1, 1, -1)
    return {"tokens": ints(token)[None], "input_pos": ints(position), "causal_mask": mask}


def transcribe(model, sample, forced=None):
    """The tokens and the logits that LiteRT alone gives, for the cached form with its usual names."""
    (cross,) = call(model, [{"features": sample}], signature="encode")
    tokens = list(forced or PROMPT)
    empty = {f"kv_cache_{kind}": np.zeros((1, CONTEXT, WIDTH), np.float32) for kind in "kv"}

    def feed(position):
        def after(last):
            if position == len(tokens):
                tokens.append(int(last["logits"].argmax()))
            return cross | (last or empty) | step(tokens[position], position)

        return after

    logits = [result["logits"].ravel() for result in call(model, map(feed, range(CONTEXT)), signature="decode")]
    tokens = forced or [*tokens, int(logits[-1].argmax())]
    count = tokens.index(STOP) if STOP in tokens else CONTEXT
    return tokens[: count + 1], np.array(logits[len(PROMPT) - 1 : count], np.float64)
