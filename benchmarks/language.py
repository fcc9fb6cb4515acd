"""SmolLM2-135M at 4 bits: KL divergence from the float model, size, time and peak memory, beside the peer.

    python -m benchmarks.language [FOLDER] [--sequences N] [--other-text FILE ...] [--algorithms KEY ...]

FOLDER keeps the float model, which is built from Hugging Face's weights if it is not there. Every model runs in
LiteRT with XNNPACK, on prose that calibration did not see and on text of another kind.
Exits with 1 if a goal is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ai_quant.recipe
from ai_quant.base import text
from ai_quant.litert.runtime.session import make_interpreter, quiet
from benchmarks.environments import python_of
from benchmarks.outside import run_tool

MAX_BYTES, MAX_MEMORY = 77e6, 1.5e9
LICENCES = [Path("/usr/share/common-licenses", name) for name in ("Apache-2.0", "GPL-3", "MPL-2.0", "GFDL-1.3")]
PROSE, OTHER = "prose", "other text"
BLOCKWISE = "dynamic_wi4b32_afp32"

_TOKENIZE = """
import json, sys
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
tokenizer = Tokenizer.from_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))
print(json.dumps(list(tokenizer.compile().encode(json.load(sys.stdin)).ids)))
"""
# The peer's Quantizer.calibrate does nothing for OSCAR, so this goes through its Calibrator. Its OSCAR raises on a
# tied table, which therefore keeps min-max.
_PEER = """
import sys
import numpy as np
from litert_quantizer import calibrator, quantizer, recipe, recipe_manager
model, output, *samples = sys.argv[1:]
rules, statistics = recipe.dynamic_wi4b32_afp32(), None
if samples:
    rules += recipe.dynamic_wi4b32_afp32(algorithm_key="OSCAR", regex="^(?!lm_head)", operation_name="FULLY_CONNECTED")
    manager = recipe_manager.RecipeManager()
    manager.load_quantization_recipe(rules)
    observer = calibrator.Calibrator(model, 2)
    feeds = [{"input_ids": ids[None]} for ids in np.load(samples[0])["input_ids"]]
    observer.calibrate({"serving_default": feeds}, manager)
    statistics = observer.get_model_qsvs()
    del observer
quantizer.Quantizer(model, rules).quantize(statistics).export_model(output)
"""


class Run(NamedTuple):
    path: Path
    cpu_seconds: float
    peak_bytes: int  # of the largest process


def measured(command: Sequence[object], output: Path) -> Run:
    print(f"making {output.stem}", file=sys.stderr)
    with tempfile.TemporaryFile("w+") as log:
        child = subprocess.Popen([str(word) for word in command], stdout=log, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            log.seek(0)
            raise SystemExit(f"{output.stem} failed:\n{log.read()[-2000:]}")
    return Run(output, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)


def quantize_all(folder: Path, scratch: Path, algorithms: Sequence[str]) -> dict[str, Run]:
    model, samples, runs = folder / "model.tflite", folder / "calibration.npz", dict[str, Run]()

    def ours(name: str, recipe: object, *options: object) -> None:
        output = scratch / f"{name}.tflite"
        command = [sys.executable, "-m", "ai_quant", "quantize", model, "-r", recipe, "-o", output, *options]
        runs[name] = measured([*command, "--allow-inaccurate"], output)

    def peer(name: str, *arguments: object) -> None:
        output = scratch / f"{name}.tflite"
        runs[name] = measured([python_of("peer"), "-c", _PEER, model, output, *arguments], output)

    peer("peer, min-max")
    peer("peer, OSCAR", samples)
    ours("llm_wi4", "llm_wi4", "-d", samples)
    ours("llm_wi4, no samples", "llm_wi4")
    for key in algorithms:
        (recipe := scratch / "recipe.json").write_text(json.dumps(getattr(ai_quant.recipe, BLOCKWISE)(key)))
        ours(key, recipe, *(["-d", samples] if key in ("GPTQ", "OSCAR") else []))
    return runs


def tokenized(files: Sequence[Path], length: int) -> np.ndarray:
    """The running text as whole sequences, shuffled so that the first few cover every file."""
    words = " ".join(word for file in files for word in file.read_text(encoding="utf-8").split())
    printed = subprocess.check_output([python_of("text"), "-c", _TOKENIZE], input=json.dumps(words), text=True)
    ids = np.array(json.loads(printed), np.int32)
    return np.random.default_rng(0).permutation(ids[: len(ids) // length * length].reshape(-1, length))


def divergences(model: Path, others: Mapping[str, Path], texts: Mapping[str, np.ndarray]) -> dict[str, list[float]]:
    """For each other model and text, the mean over tokens of its KL divergence from `model`, in nats."""
    with quiet():
        runners = {
            path: make_interpreter(path, True, 1, False).get_signature_runner() for path in (model, *others.values())
        }

    def log_probabilities(path: Path, ids: np.ndarray) -> np.ndarray:
        with quiet():
            logits: np.ndarray = runners[path](input_ids=ids[None])["logits"][0]
        logits -= logits.max(1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(1, keepdims=True))
        return logits

    totals = {name: [0.0] * len(texts) for name in others}
    for column, sequences in enumerate(texts.values()):
        for ids in sequences:
            expected = log_probabilities(model, ids)
            chances = np.exp(expected)
            for name, path in others.items():
                nats = np.einsum("ij,ij->i", chances, expected - log_probabilities(path, ids))
                totals[name][column] += float(nats.mean()) / len(sequences)
    return totals


def goals(runs: Mapping[str, Run], kl: Mapping[str, list[float]]) -> list[tuple[str, float, float]]:
    """Each goal's name, its figure, and the most that it may be."""
    ours = [runs["llm_wi4"], runs["llm_wi4, no samples"]]
    return [
        (f"KL over the peer's OSCAR, {PROSE}", kl["llm_wi4"][0] / kl["peer, OSCAR"][0], 0.5),
        (f"KL over the peer's OSCAR, {OTHER}", kl["llm_wi4"][1] / kl["peer, OSCAR"][1], 0.75),
        *(
            (f"no samples: KL over the peer's min-max, {kind}", own / peers, 0.7)
            for kind, own, peers in zip((PROSE, OTHER), kl["llm_wi4, no samples"], kl["peer, min-max"], strict=True)
        ),
        ("size, MB", max(run.path.stat().st_size for run in ours) / 1e6, MAX_BYTES / 1e6),
        ("peak memory, GB", max(run.peak_bytes for run in ours) / 1e9, MAX_MEMORY / 1e9),
    ]


def main(scratch: Path) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=scratch)
    parser.add_argument("--sequences", type=int, default=32, help="of 128 tokens, from each text")
    parser.add_argument("--other-text", nargs="+", type=Path, default=LICENCES, help="default: Debian's licence texts")
    parser.add_argument("--algorithms", nargs="+", default=[], metavar="KEY", help=f"also these, as {BLOCKWISE}")
    arguments = parser.parse_args()
    if missing := [file for file in arguments.other_text if not file.is_file()]:
        parser.error(f"{missing[0]}: no such file; name some text with --other-text")
    folder, model = arguments.folder, arguments.folder / "model.tflite"
    if not model.exists():
        run_tool(python_of("text"), "text_models", "smollm", folder)
    prose = np.load(folder / "evaluation.npz")["input_ids"]
    texts = {PROSE: prose, OTHER: tokenized(arguments.other_text, prose.shape[1])}

    runs = quantize_all(folder, scratch, arguments.algorithms)
    paths = {name: run.path for name, run in runs.items()}
    kl = divergences(model, paths, {kind: ids[: arguments.sequences] for kind, ids in texts.items()})
    rows = [("", *(f"KL, {kind}" for kind in texts), "size", "CPU s", "peak memory")]
    for name, run in runs.items():
        size, memory = text.size(run.path.stat().st_size), text.size(run.peak_bytes)
        rows.append((name, *(f"{nats:.3f}" for nats in kl[name]), size, f"{run.cpu_seconds:.0f}", memory))
    found = goals(runs, kl)
    verdicts = [(name, f"{figure:.3g}", most, "met" if figure <= most else "MISSED") for name, figure, most in found]
    print(*text.table(rows), "", *text.table([("goal", "figure", "at most", ""), *verdicts]), sep="\n")
    return int(any(verdict[-1] == "MISSED" for verdict in verdicts))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        raise SystemExit(main(Path(temporary)))
