"""Run an exported container through prefill and decode in LiteRT's interpreter, as its runtime does."""

from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from ai_quant.litert.model.container import read_container

PREFILL = 128
WINDOW, WINDOWS = 2 * PREFILL, 8  # as llama.cpp's judge does, it scores the second half of each window
_EMBEDDERS = {"embeddings": "tf_lite_embedder", "per_layer_embeddings": "tf_lite_per_layer_embedder"}
_MASKED = -0.7 * float(np.finfo(np.float32).max)


class Decoder:
    """A container's signatures, and the KV cache that passes between them."""

    def __init__(self, container: Path) -> None:
        content = np.memmap(container, np.uint8, "r")
        models = {
            section.model_type: Interpreter(model_content=content[section.begin : section.end].tobytes(), num_threads=1)
            for section in read_container(content, str(container)).models
        }
        self._prefill = models["tf_lite_prefill_decode"].get_signature_runner(f"prefill_{PREFILL}")
        self._decode = models["tf_lite_prefill_decode"].get_signature_runner("decode")
        self._inputs = self._decode.get_input_details()
        self._cache: dict[str, np.ndarray] = {}
        self._embedders = {name: _of_one_token(models[kind]) for name, kind in _EMBEDDERS.items() if kind in models}

    def log_probabilities(self, window: np.ndarray, read: int = PREFILL) -> np.ndarray:
        """Return the predictions for `window[read + 1:]`, from an empty cache."""
        self._cache = {n: np.zeros(d["shape"], d["dtype"]) for n, d in self._inputs.items() if "kv_cache" in n}
        for start in range(0, read, PREFILL):
            self._call(window[start : start + PREFILL], start)
        logits = np.stack([self._call(window[i : i + 1], i)["logits"].ravel() for i in range(read, len(window) - 1)])
        logits -= logits.max(1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(1, keepdims=True))

    def _call(self, tokens: np.ndarray, start: int) -> dict[str, np.ndarray]:
        positions = np.arange(start, start + len(tokens), dtype=np.int32)
        is_seen = (np.arange(self._inputs["mask"]["shape"][-1]) <= positions[:, None])[None, None]
        is_boolean = self._inputs["mask"]["dtype"] == np.bool_
        feed = {"input_pos": positions, "mask": is_seen if is_boolean else np.where(is_seen, 0, _MASKED).astype("f4")}
        if "tokens" in self._inputs:
            feed["tokens"] = tokens[None]
        for name, embed in self._embedders.items():
            feed[name] = np.hstack([embed(token_ids=token.reshape(1, 1))["embeddings"] for token in tokens])
        if "param_tensor" in self._inputs:
            feed["param_tensor"] = np.zeros(self._inputs["param_tensor"]["shape"], np.int32)
            feed["param_tensor"].flat[:3] = start, start + len(tokens), start + len(tokens)
        outputs = (self._decode if len(tokens) == 1 else self._prefill)(**feed, **self._cache)
        self._cache = {name: outputs[name] for name in self._cache}
        return outputs


def _of_one_token(embedder: Interpreter) -> Any:
    runners = map(embedder.get_signature_runner, embedder.get_signature_list())
    return next(run for run in runners if run.get_input_details()["token_ids"]["shape"].prod() == 1)


def windows_of(tokens: list[int]) -> np.ndarray:
    if len(tokens) < WINDOWS * WINDOW:
        raise SystemExit(f"a text has {len(tokens)} tokens, and needs {WINDOWS * WINDOW}")
    return np.array(tokens[: WINDOWS * WINDOW], np.int32).reshape(WINDOWS, WINDOW)


def predictions(container: Path, windows: np.ndarray) -> np.ndarray:
    decoder = Decoder(container)
    return np.concatenate([decoder.log_probabilities(window) for window in windows])


def divergence(reference: np.ndarray, predicted: np.ndarray) -> float:
    """Return the mean KL divergence, in nats per token."""
    return float(np.einsum("ij,ij->i", np.exp(reference), reference - predicted).mean())
