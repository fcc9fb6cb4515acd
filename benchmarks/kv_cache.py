"""Measure what an int8 KV cache adds to the KL divergence, and what it does to memory and speed in LiteRT-LM.

    python -m benchmarks.kv_cache [--recipe NAME] [--context TOKENS] [--models FLOAT.litertlm...]

Each model is quantized without text, once with a float cache and once with int8. The long context is the same export
with longer caches and masks. Exports and float predictions in the folder are used again.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import ai_quant
from ai_quant.language.model import LanguageModel
from ai_quant.litert.model.constants import InMemory
from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.source import ModelSource
from ai_quant.litert.model.writer import model_bytes
from benchmarks.chat import JUDGED, TEXTS, Bench, in_runtime
from benchmarks.outside import ABSENT, PROJECT
from benchmarks.tools import chat_judge

MOST_ADDED = 0.01  # to the KL divergence
LEAST_SAVED = 0.85  # of what the cache itself shrinks by
LEAST_SPEED = 0.8  # of that with a float cache
_SCORED = 64  # tokens at the end of the long context


def quantized(original: Path, recipe: str, folder: Path) -> tuple[Path, Path, int]:
    """Return the results with a float cache and with int8, and the bytes by which the cache shrinks."""
    plain, small = (folder / f"{original.stem}_{recipe}_{dtype}_cache.litertlm" for dtype in ("float", "int8"))
    ai_quant.quantize(original, recipe, output=plain, overwrite=True)
    report = ai_quant.quantize(original, recipe, output=small, overwrite=True, kv_cache="int8").report
    assert report and report.kv_cache
    return plain, small, report.kv_cache.float_bytes - report.kv_cache.quantized_bytes


def lengthened(original: Path, context: int) -> Path:
    """Write the export with another context, without the exporter. No other size may equal the old one."""
    path = original.with_stem(f"{original.stem}_{context}")
    source = ModelSource.open_whole(original)
    model = LanguageModel.open(source)
    assert model
    old, edit = model.decoder.context, Edit(model.graph)
    for tensor in model.graph.tensors.values():
        if tensor.data is None:
            edit.change_tensor(tensor.id, shape=tuple(context if size == old else size for size in tensor.shape))
        elif tensor.dtype == "int32" and old in (sizes := tensor.data.values()):
            edit.change_tensor(tensor.id, data=InMemory(np.where(sizes == old, np.int32(context), sizes)))
    decoder = {model.source.selector: [memoryview(model_bytes(edit.finish()))]}
    container = source.container
    with path.open("wb") as file:
        container.write(
            file, lambda own: iter(decoder.get(container.selector(own)) or source.section(own).pieces()), str
        )
    return path


def is_close(title: str, plain: float, small: float) -> bool:
    print(f"{title}: KL {plain:.5f} -> {small:.5f}, adds {small - plain:.5f}", flush=True)
    return small - plain <= MOST_ADDED


def on_short_texts(folder: Path, recipe: str) -> list[bool]:
    *results, _ = quantized(Bench(folder).exported("first"), recipe, folder)
    return [is_close(text, *(Bench(folder).divergence("first", own, text) for own in results)) for text in JUDGED]


def on_long_context(folder: Path, recipe: str, context: int) -> list[bool]:
    original = lengthened(Bench(folder).exported("first"), context)
    plain, small, shrinkage = quantized(original, recipe, folder)
    tokens = np.array([token for text in JUDGED for token in in_runtime("tokenize", original, TEXTS / text)], np.int32)
    read = (min(context, len(tokens)) - _SCORED - 1) // chat_judge.PREFILL * chat_judge.PREFILL
    reference, *results = (
        chat_judge.Decoder(path).log_probabilities(tokens[: read + _SCORED + 1], read)
        for path in (original, plain, small)
    )
    is_kept = is_close(f"after {read} tokens", *(chat_judge.divergence(reference, own) for own in results))
    before, after = (in_runtime("memory", path) for path in (plain, small))
    (_, plain_speed), (reply, speed) = in_runtime("chat", plain, small).values()
    print(
        f"LiteRT-LM, context {context}: peak {before / 1e6:.0f} -> {after / 1e6:.0f} MB, of {shrinkage / 1e6:.0f} MB "
        f"less cache; {plain_speed:.1f} -> {speed:.1f} tokens in a CPU second; says {reply!r}"
    )
    return [is_kept, before - after >= LEAST_SAVED * shrinkage, speed >= LEAST_SPEED * plain_speed, "Paris" in reply]


def on_other_model(original: Path, recipe: str, folder: Path) -> list[bool]:
    plain, small, _ = quantized(original, recipe, folder)
    windows = chat_judge.windows_of(in_runtime("tokenize", original, TEXTS / JUDGED[-1]))
    reference, *results = (chat_judge.predictions(path, windows) for path in (original, plain, small))
    in_runtime("memory", small)  # which fails unless it replies
    return [is_close(original.name, *(chat_judge.divergence(reference, own) for own in results))]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--recipe", default="dynamic_wi8_afp32")
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--models", nargs="+", type=Path, default=[], help="judge these exports instead")
    parser.add_argument("--folder", type=Path, default=PROJECT / "build" / "chat")
    arguments = parser.parse_args()
    if not TEXTS.is_dir():
        raise SystemExit(ABSENT)
    folder, recipe = arguments.folder.absolute(), arguments.recipe
    folder.mkdir(parents=True, exist_ok=True)
    met = [goal for path in arguments.models for goal in on_other_model(path.absolute(), recipe, folder)]
    met = met or [*on_short_texts(folder, recipe), *on_long_context(folder, recipe, arguments.context)]
    print("ok" if all(met) else f"misses {met.count(False)} of {len(met)} goals")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
