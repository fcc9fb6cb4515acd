"""Write a real pretrained text model as a float32 .tflite file, with samples for it.

    python -m benchmarks.tools.text_models minilm|smollm OUT_DIR [--mask-value=NUMBER]

minilm  all-MiniLM-L6-v2: input_ids and attention_mask [1, 64] to a mean-pooled embedding [1, 384].
smollm  SmolLM2-135M-Instruct: input_ids [1, 128] to logits [1, 128, 49152], with a tied embedding.

OUT_DIR gets model.tflite, calibration.npz and evaluation.npz (one array per input, samples along the
first axis). The samples are prose from the Python language reference, so they vary a little with the
Python version; no sentence is in both files. The model is then run in LiteRT as a check.
Needs numpy, ml-dtypes, flatbuffers, ai-edge-litert, huggingface-hub, safetensors and tokenizers>=1.0.
"""

import argparse
import json
import re
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16, the type of SmolLM2's weights)
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Padding, Tokenizer, Truncation

from benchmarks.tools.graph_builder import SIGNATURE, GraphBuilder, Tensor

SAMPLES_PER_FILE = 64
LOWEST_FLOAT = float(np.finfo(np.float32).min)
Samples = dict[str, np.ndarray]


@dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]
    weights: dict[str, np.ndarray]
    tokenizer: Tokenizer

    @classmethod
    def download(cls, repository: str) -> "Checkpoint":
        return cls(
            json.loads(Path(hf_hub_download(repository, "config.json")).read_text(encoding="utf-8")),
            load_file(hf_hub_download(repository, "model.safetensors")),
            Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json")),
        )


class Transformer:
    """The layers that both models have. A `path` is a layer's dotted name in the checkpoint."""

    repository: str
    length: int

    def __init__(self, mask_value: float) -> None:
        checkpoint = Checkpoint.download(self.repository)
        self.config, self.weights, self.tokenizer = checkpoint.config, checkpoint.weights, checkpoint.tokenizer
        self.mask_value = mask_value
        self.width: int = self.config["hidden_size"]
        self.heads: int = self.config["num_attention_heads"]
        self.head_width = self.width // self.heads
        self.graph = GraphBuilder()

    def parameter(self, path: str, name: str) -> Tensor:
        return self.graph.constant(name, self.weights[f"{path}.{name}"])

    def scope(self, path: str) -> AbstractContextManager[None]:
        return self.graph.scope(path.replace(".", "/"))

    def linear(self, x: Tensor, path: str) -> Tensor:
        with self.scope(path):
            bias = self.parameter(path, "bias") if f"{path}.bias" in self.weights else None
            return self.graph.fully_connected(x, self.parameter(path, "weight"), bias)

    def project_to_heads(self, x: Tensor, path: str) -> Tensor:
        """A linear layer whose result is laid out as [1, heads, length, head width]."""
        x = self.linear(x, path)
        with self.scope(path):
            x = self.graph.reshape(x, [1, self.length, x.shape[-1] // self.head_width, self.head_width])
            return self.graph.transpose(x, [0, 2, 1, 3])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        """Scaled dot-product attention. Query heads that share a key head are stacked as extra rows."""
        g, key_heads = self.graph, key.shape[1]

        def with_heads(x: Tensor, heads: int) -> Tensor:
            rows = x.shape[1] * x.shape[2] // heads
            return x if heads == x.shape[1] else g.reshape(x, [1, heads, rows, x.shape[3]])

        scores = with_heads(g.batch_matmul(with_heads(query, key_heads), key, transpose_b=True), self.heads)
        probabilities = g.softmax(g.add(g.mul(scores, self.head_width**-0.5), mask))
        context = with_heads(g.batch_matmul(with_heads(probabilities, key_heads), value), self.heads)
        return g.reshape(g.transpose(context, [0, 2, 1, 3]), [1, self.length, self.width])

    def scale_to_unit_rms(self, x: Tensor, epsilon: float) -> Tensor:
        g = self.graph
        return g.mul(x, g.unary("RSQRT", g.add(g.reduce("MEAN", g.mul(x, x), -1), epsilon)))


class MiniLM(Transformer):
    """A BERT encoder with a padding mask and mean pooling."""

    repository = "sentence-transformers/all-MiniLM-L6-v2"
    length = 64

    def build(self) -> dict[str, Tensor]:
        g = self.graph
        ids = g.input("input_ids", [1, self.length], "int32")
        attention_mask = g.input("attention_mask", [1, self.length], "int32")
        with g.scope("mask"):
            present = g.to_float(attention_mask)
            mask = g.mul(g.sub(1.0, g.reshape(present, [1, 1, 1, self.length])), self.mask_value)
        x = self.embed(ids)
        for layer in range(self.config["num_hidden_layers"]):
            x = self.block(x, mask, f"encoder.layer.{layer}")
        with g.scope("pooling"):
            total = g.reduce("SUM", g.mul(x, g.reshape(present, [1, self.length, 1])), 1, keep_dims=False)
            return {"embedding": g.div(total, g.reduce("SUM", present, 1))}

    def embed(self, ids: Tensor) -> Tensor:
        positions = self.weights["embeddings.position_embeddings.weight"][None, : self.length]
        first_segment = self.weights["embeddings.token_type_embeddings.weight"][0]
        with self.scope("embeddings"):
            words = self.graph.embedding_lookup(ids, self.parameter("embeddings.word_embeddings", "weight"))
            x = self.graph.add(words, positions + first_segment)
        return self.layer_norm(x, "embeddings.LayerNorm")

    def block(self, x: Tensor, mask: Tensor, path: str) -> Tensor:
        query, key, value = (self.project_to_heads(x, f"{path}.attention.self.{p}") for p in ("query", "key", "value"))
        with self.scope(f"{path}.attention.self"):
            context = self.attend(query, key, value, mask)
        x = self.project_add_norm(context, x, f"{path}.attention.output")
        hidden = self.linear(x, f"{path}.intermediate.dense")
        with self.scope(f"{path}.intermediate"):
            hidden = self.graph.gelu(hidden)
        return self.project_add_norm(hidden, x, f"{path}.output")

    def project_add_norm(self, x: Tensor, residual: Tensor, path: str) -> Tensor:
        x = self.linear(x, f"{path}.dense")
        with self.scope(path):
            x = self.graph.add(x, residual)
        return self.layer_norm(x, f"{path}.LayerNorm")

    def layer_norm(self, x: Tensor, path: str) -> Tensor:
        g = self.graph
        with self.scope(path):
            x = self.scale_to_unit_rms(g.sub(x, g.reduce("MEAN", x, -1)), self.config["layer_norm_eps"])
            return g.add(g.mul(x, self.parameter(path, "weight")), self.parameter(path, "bias"))

    def encode(self, sentences: list[str]) -> Samples:
        self.tokenizer.truncation = Truncation(max_length=self.length)
        self.tokenizer.padding = Padding(length=self.length, pad_id=self.config["pad_token_id"])
        encodings = self.tokenizer.compile().encode_batch(sentences)
        return {
            "input_ids": np.array([e.ids for e in encodings], np.int32),
            "attention_mask": np.array([e.attention_mask for e in encodings], np.int32),
        }

    def check(self, model: Path, evaluation: Samples) -> tuple[bool, str]:
        """A paraphrase must be close to its sentence, and an unrelated sentence far from it."""
        sentences = ["A man is playing a guitar.", "Someone plays the guitar.", "Interest rates rose last year."]
        embeddings = run(model, self.encode(sentences), len(sentences))
        embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
        close, far = embeddings[1:] @ embeddings[0]
        return close > 0.6 and far < 0.2, f"cosine {close:.3f} to a paraphrase, {far:.3f} to an unrelated sentence"


class SmolLM(Transformer):
    """A Llama decoder with grouped-query attention, run on a whole sequence without a cache."""

    repository = "HuggingFaceTB/SmolLM2-135M-Instruct"
    length = 128

    def build(self) -> dict[str, Tensor]:
        g = self.graph
        ids = g.input("input_ids", [1, self.length], "int32")
        mask = g.constant("mask/causal", np.triu(np.full((1, 1, self.length, self.length), self.mask_value), 1))
        frequencies = self.config["rope_theta"] ** -(np.arange(0, self.head_width, 2) / self.head_width)
        angles = np.tile(np.outer(np.arange(self.length), frequencies), (1, 1, 1, 2))
        rotation = g.constant("rotary/cos", np.cos(angles)), g.constant("rotary/sin", np.sin(angles))
        with self.scope("model.embed_tokens"):
            table = self.parameter("model.embed_tokens", "weight")
            x = g.embedding_lookup(ids, table)
        for layer in range(self.config["num_hidden_layers"]):
            x = self.self_attention(x, mask, rotation, f"model.layers.{layer}")
            x = self.feed_forward(x, f"model.layers.{layer}")
        x = self.rms_norm(x, "model.norm")
        with g.scope("lm_head"):
            return {"logits": g.fully_connected(x, g.alias("weight", table))}

    def self_attention(self, x: Tensor, mask: Tensor, rotation: tuple[Tensor, Tensor], path: str) -> Tensor:
        normed = self.rms_norm(x, f"{path}.input_layernorm")
        query, key, value = (self.project_to_heads(normed, f"{path}.self_attn.{p}_proj") for p in "qkv")
        with self.scope(f"{path}.self_attn"):
            context = self.attend(self.rotate(query, *rotation), self.rotate(key, *rotation), value, mask)
        update = self.linear(context, f"{path}.self_attn.o_proj")
        with self.scope(path):
            return self.graph.add(x, update)

    def feed_forward(self, x: Tensor, path: str) -> Tensor:
        g = self.graph
        normed = self.rms_norm(x, f"{path}.post_attention_layernorm")
        gate, up = self.linear(normed, f"{path}.mlp.gate_proj"), self.linear(normed, f"{path}.mlp.up_proj")
        with self.scope(f"{path}.mlp"):
            hidden = g.mul(g.mul(gate, g.unary("LOGISTIC", gate)), up)
        update = self.linear(hidden, f"{path}.mlp.down_proj")
        with self.scope(path):
            return g.add(x, update)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Rotary position embedding: channel i pairs with channel i + head width / 2."""
        g, half = self.graph, self.head_width // 2
        with g.scope("rotary"):
            first, second = g.slice_last_axis(x, 0, half), g.slice_last_axis(x, half, half)
            quarter_turn = g.concat_last_axis([g.unary("NEG", second), first])
            return g.add(g.mul(x, cos), g.mul(quarter_turn, sin))

    def rms_norm(self, x: Tensor, path: str) -> Tensor:
        with self.scope(path):
            x = self.scale_to_unit_rms(x, self.config["rms_norm_eps"])
            return self.graph.mul(x, self.parameter(path, "weight"))

    def encode(self, sentences: list[str]) -> Samples:
        """The running text, cut into sequences of full length."""
        ids = self.tokenizer.compile().encode(" ".join(sentences)).ids
        whole = len(ids) - len(ids) % self.length
        return {"input_ids": np.array(ids[:whole], np.int32).reshape(-1, self.length)}

    def check(self, model: Path, evaluation: Samples) -> tuple[bool, str]:
        """A wrongly wired model has a perplexity in the hundreds or more."""
        logits = run(model, evaluation, 4)[:, :-1]
        next_ids = evaluation["input_ids"][: len(logits), 1:, None]
        logits -= logits.max(axis=-1, keepdims=True)
        losses = np.log(np.exp(logits).sum(axis=-1, keepdims=True)) - np.take_along_axis(logits, next_ids, axis=-1)
        perplexity = float(np.exp(losses.mean()))
        return perplexity < 80, f"perplexity {perplexity:.1f} on {len(logits)} evaluation sequences"


MODELS: dict[str, type[MiniLM | SmolLM]] = {"minilm": MiniLM, "smollm": SmolLM}


def reference_sentences() -> list[str]:
    """Each distinct sentence of the unindented paragraphs of the language reference, in reading order."""
    sentences: list[str] = []
    for name in sorted(topics):
        for paragraph in topics[name].split("\n\n"):
            if re.match(r"[A-Z]", paragraph) and paragraph.endswith(".") and not re.search(r"[-=*~]{4}", paragraph):
                sentences += re.split(r"(?<=\.) (?=[A-Z])", " ".join(paragraph.split()))
    return list(dict.fromkeys(sentence for sentence in sentences if len(sentence.split()) >= 4))


def pick(samples: Samples) -> Samples:
    """SAMPLES_PER_FILE of the samples, shuffled so that the first few cover many topics too."""
    order = np.random.default_rng(0).permutation(len(samples["input_ids"]))[:SAMPLES_PER_FILE]
    return {name: array[order] for name, array in samples.items()}


def run(model: Path, samples: Samples, count: int) -> np.ndarray:
    """The model's only output for the first `count` samples."""
    runner = Interpreter(model_path=str(model)).get_signature_runner(SIGNATURE)
    results = (runner(**{name: array[i : i + 1] for name, array in samples.items()}) for i in range(count))
    return np.concatenate([output for result in results for output in result.values()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("out_dir", type=Path)
    parser.add_argument(
        "--mask-value", type=float, default=LOWEST_FLOAT, help="added to masked scores (default: float32's lowest)"
    )
    args = parser.parse_args()
    args.out_dir.mkdir(parents=True, exist_ok=True)

    model, model_path = MODELS[args.model](args.mask_value), args.out_dir / "model.tflite"
    model.graph.write(model_path, model.build())

    sentences = reference_sentences()
    middle = len(sentences) // 2
    calibration, evaluation = pick(model.encode(sentences[:middle])), pick(model.encode(sentences[middle:]))
    np.savez(args.out_dir / "calibration.npz", allow_pickle=False, **calibration)
    np.savez(args.out_dir / "evaluation.npz", allow_pickle=False, **evaluation)

    passed, measurement = model.check(model_path, evaluation)
    print(f"{model_path}: {model_path.stat().st_size / 1e6:.1f} MB, {measurement}")
    if not passed:
        raise SystemExit("The written model does not behave like the pretrained one.")


if __name__ == "__main__":
    main()
