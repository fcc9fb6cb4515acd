"""A tiny chat model built as litert-torch exports them: two signatures, KV caches, composites, a tokenizer."""

import functools
import json
import struct
import zlib

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from ai_quant.litert.model.schema import schema
from tests.support.containers import MODEL, container, contents
from tests.support.nets import Net, ints, options

VOCABULARY, WIDTH, HEADS, HIDDEN, CONTEXT, PREFILL, LAYERS = 1024, 64, 2, 96, 48, 16, 2
DEPTH = WIDTH // HEADS
DECODER, EMBEDDER = "tf_lite_prefill_decode", "tf_lite_embedder"
HUGGING_FACE, SENTENCEPIECE, METADATA = 6, 4, 5
WORDS = ["<unk>", "<s>", "</s>", "user", "assistant", *(f"w{number}" for number in range(5, VOCABULARY))]
TEMPLATE = (
    "{% for m in messages %}{{ m['role'] }} {{ m['content'] if m['content'] is string else m['content'][0]['text'] }}"
    " </s> {% endfor %}{% if add_generation_prompt %}assistant {% endif %}"
)
TOKENIZER = json.dumps(
    {
        "version": "1.0",
        **dict.fromkeys(["truncation", "padding", "normalizer", "post_processor", "decoder"]),
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": {word: i for i, word in enumerate(WORDS)}, "unk_token": "<unk>"},
    }
)


def field(number, content):
    """One string or nested message of a protocol buffer."""
    size = len(content)
    return bytes([number << 3 | 2, *([size] if size < 128 else [size & 127 | 128, size >> 7])]) + content


START_AND_STOP = field(1, field(1, field(1, b"\x01"))) + field(2, field(1, field(1, b"\x02")))
LLM_METADATA = START_AND_STOP + bytes([5 << 3, CONTEXT]) + field(6, field(1, b"")) + field(7, TEMPLATE.encode())


def text(words, seed=0):
    ranks = np.minimum(np.random.default_rng(seed).zipf(1.2, words) + 4, VOCABULARY - 1)
    return " ".join(WORDS[rank] for rank in ranks)


@functools.cache
def weights():
    """Trained models have loud channels, heavy tails, a direction that all tokens share, and unequal layers."""
    net = Net(1)
    table = net.normal(VOCABULARY, 16) @ net.normal(16, WIDTH, scale=0.06) + net.normal(VOCABULARY, WIDTH, scale=0.05)
    found = {"table": table + net.normal(WIDTH, scale=0.4)}
    shapes = {"gate_proj": (HIDDEN, WIDTH), "up_proj": (HIDDEN, WIDTH), "down_proj": (WIDTH, HIDDEN)}
    for layer in range(LAYERS):
        for role in ("q_proj", "k_proj", "v_proj", "o_proj", *shapes):
            shape = shapes.get(role, (WIDTH, WIDTH))
            scale = (0.3, 0.1)[layer] * shape[1] ** -0.5
            found[layer, role] = (net.random.standard_t(4, shape) * scale).astype(np.float32)
        for role in ("first_norm", "second_norm"):
            found[layer, role] = np.exp(net.normal(WIDTH, scale=0.8))
    found["norm"] = 0.3 * np.exp(net.normal(WIDTH, scale=0.6))
    return found


class _Exporter:
    def __init__(self, takes_embeddings, window=0):
        self.net, self.takes_embeddings, self.window = Net(), takes_embeddings, window
        self.buffers, self.norm_shapes = {}, []

    def model(self):
        net = self.net
        self.signature(f"prefill_{PREFILL}", PREFILL)
        self.signature("decode", 1)
        for shape in self.norm_shapes:
            x, gain = net.argument("x", shape), net.argument("gain", (WIDTH,))
            power = net.binary("ADD", net.reduce("MEAN", net.binary("MUL", x, x), 2), 1e-5)
            net.end(net.binary("MUL", net.binary("MUL", x, net.op("RSQRT", power)), gain))
        return net.model()

    def constant(self, key):
        if key in self.buffers:
            return self.net.alias(self.buffers[key], "arith.constant")
        return self.buffers.setdefault(key, self.net.const(weights()[key], "arith.constant"))

    def norm(self, x, key):
        self.norm_shapes.append(self.net.shape(x))
        table = schema.StableHLOCompositeOptionsT("odml.rms_norm", 1 + len(self.norm_shapes), [0, 0, 1], 0, 1)
        return self.net.op("STABLEHLO_COMPOSITE", x, self.constant(key), options=table, shapes=[self.net.shape(x)])

    def dense(self, x, layer, role):
        block = f"tiny.Model/tiny.DecoderLayer_{layer}"
        linear = f"{block}/torch.nn.modules.linear.Linear"
        name = f"{block};;{linear}_q_proj;;{linear}_{role};"  # the exporter joins the names of neighbouring ops
        return self.net.dense(x, weights=self.constant((layer, role)), bias=None, name=name)

    def heads(self, x, length):
        return self.net.op("TRANSPOSE", self.net.reshape(x, 1, length, HEADS, DEPTH), ints(0, 2, 1, 3))

    def signature(self, key, length):
        net, caches = self.net, {}
        if self.takes_embeddings:
            x = net.argument("embeddings", (1, length, WIDTH))
        else:
            tokens = net.op("RESHAPE", net.argument("tokens", (1, length), "int32"), ints(length), out="int32")
            x = net.reshape(net.op("EMBEDDING_LOOKUP", tokens, self.constant("table")), 1, length, WIDTH)
        positions = net.argument("input_pos", (length,), "int32")
        mask = net.argument("mask", (1, 1, length, CONTEXT))
        if self.window:
            oldest = net.binary(
                "SUB", net.op("RESHAPE", positions, ints(length, 1), out="int32"), ints(self.window), out="int32"
            )
            is_near = net.op("GREATER", ints(*range(CONTEXT)), oldest, out="bool")
            mask = net.binary("ADD", net.op("SELECT_V2", is_near, 0.0, -1e4), mask)
        first = net.op("SLICE", positions, ints(0), ints(1), out="int32")
        joined = options("Concatenation", axis=0)
        start = net.op("CONCATENATION", ints(0, 0), first, ints(0), options=joined, out="int32")
        for layer in range(LAYERS):
            normed = self.norm(x, (layer, "first_norm"))
            for part in "kv":
                name = f"kv_cache_{part}_{layer}"
                rows = self.heads(self.dense(normed, layer, f"{part}_proj"), length)
                caches[name] = net.op(
                    "DYNAMIC_UPDATE_SLICE", net.argument(name, (1, HEADS, CONTEXT, DEPTH)), rows, start
                )
            if length > 1 and layer == LAYERS - 1:  # a prefill only fills the caches
                return net.end(signature=key, **caches)
            queries = self.heads(self.dense(normed, layer, "q_proj"), length)
            scores = net.binary("ADD", net.matmul(queries, caches[f"kv_cache_k_{layer}"], transposed=True), mask)
            attended = net.matmul(net.softmax(scores), caches[f"kv_cache_v_{layer}"])
            attended = net.reshape(net.op("TRANSPOSE", attended, ints(0, 2, 1, 3)), 1, length, WIDTH)
            x = net.binary("ADD", x, self.dense(attended, layer, "o_proj"))
            normed = self.norm(x, (layer, "second_norm"))
            gate = self.dense(normed, layer, "gate_proj")
            gate = net.binary("MUL", gate, net.op("LOGISTIC", gate))
            hidden = net.binary("MUL", gate, self.dense(normed, layer, "up_proj"))
            x = net.binary("ADD", x, self.dense(hidden, layer, "down_proj"))
        logits = net.dense(self.norm(x, "norm"), weights=self.constant("table"), bias=None, name="lm_head")
        return net.end(signature=key, logits=logits, **caches)


@functools.cache
def decoder(takes_embeddings=False, window=0):
    return _Exporter(takes_embeddings, window).model()


def embedder():
    net = Net()
    tokens = net.op("RESHAPE", net.argument("token_ids", (1, 1), "int32"), ints(1), out="int32")
    rows = net.op("EMBEDDING_LOOKUP", tokens, weights()["table"])
    return net.model(signature="embedder", embeddings=net.reshape(rows, 1, 1, WIDTH))


@functools.cache
def bundle(separate_embedder=False):
    packed = struct.pack("<Q", len(TOKENIZER)) + zlib.compress(TOKENIZER.encode())
    sections = [
        (METADATA, None, LLM_METADATA),
        (HUGGING_FACE, None, packed),
        (MODEL, DECODER, decoder(separate_embedder)),
    ]
    return container(*sections, *([(MODEL, EMBEDDER, embedder())] if separate_embedder else []))


def log_probabilities(content, tokens):
    """The predictions after one prefill, from a container or a lone decoder, without the code under test."""
    main, *others = contents(content)[2:] if content.startswith(b"LITERTLM") else [content]
    interpreter = Interpreter(model_content=main)
    embed = Interpreter(model_content=others[0]).get_signature_runner() if others else None
    ports = interpreter.get_signature_runner("decode").get_input_details()
    caches = {name: np.zeros(port["shape"], port["dtype"]) for name, port in ports.items() if "kv_cache" in name}
    logits = []
    for start, stop in [(0, PREFILL), *((i, i + 1) for i in range(PREFILL, len(tokens)))]:
        positions = np.arange(start, stop, dtype=np.int32)
        feed = {"tokens": np.int32(tokens[None, start:stop])}
        if embed:
            feed = {"embeddings": np.hstack([embed(token_ids=ints([i]))["embeddings"] for i in tokens[start:stop]])}
        mask = np.where(np.arange(CONTEXT) <= positions[:, None], 0, -1e30).astype("f4")[None, None]
        runner = interpreter.get_signature_runner("decode" if start else f"prefill_{PREFILL}")
        outputs = runner(**feed, **caches, input_pos=positions, mask=mask)
        logits += [outputs.pop("logits").ravel()] if start else []
        caches = outputs
    shifted = np.float64(logits) - np.max(logits, 1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def divergence(original, quantized):
    """The KL divergence on tokens that no fit has seen."""
    passages = [np.array([WORDS.index(word) for word in text(CONTEXT, seed).split()]) for seed in range(100, 106)]
    p, q = (np.concatenate([log_probabilities(model, own) for own in passages]) for model in (original, quantized))
    return float((np.exp(p) * (p - q)).sum(1).mean())
