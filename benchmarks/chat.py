"""Quantize exported chat models with one command each, and judge them through prefill and decode, and in LiteRT-LM.

    python -m benchmarks.chat [--rows NAME...] [--llama-cpp]

Whatever is in the folder already is used again: the exports, the float predictions, and each row that is finished.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.environments import python_of
from benchmarks.outside import ABSENT, METER, PROJECT, SHARED, run_tool
from benchmarks.tools import chat_judge

TEXTS = SHARED / "data" / "text"
JUDGED = ("heldout.txt", "other.txt")
# No constant was chosen on the second. It is exported with its table in a section of its own.
MODELS = {"first": "HuggingFaceTB/SmolLM2-135M-Instruct", "second": "HuggingFaceTB/SmolLM-135M-Instruct"}
LEAST_SPEED = 0.9  # of the plain model's
MOST_SECOND_SHARE = 0.4  # of plain int4's KL divergence
_TEXT = ("-d", str(TEXTS / "calibration.txt"))
_OFFLINE = ("unshare", "--map-root-user", "--net")  # LiteRT-LM may report its use


class Row(NamedTuple):
    """One command, with its goals."""

    model: str
    words: tuple[str, ...]
    plain: str | None = None  # the row whose speed it must keep
    megabytes: float = np.inf
    divergences: tuple[float, float] = (np.inf, np.inf)
    minutes: float = np.inf
    gigabytes: float = np.inf


ROWS = {
    "plain_int4": Row("first", ("quantize", "-r", "dynamic_wi4b32_afp32")),
    "plain_int8": Row("first", ("quantize", "-r", "dynamic_wi8_afp32")),
    "llm_wi4": Row("first", ("quantize", "-r", "llm_wi4", *_TEXT), "plain_int4", 80, (0.06, 0.10), 10, 1.5),
    "llm_wi4_no_text": Row("first", ("quantize", "-r", "llm_wi4"), "plain_int4", 80, (0.12, 0.12), 10, 1.5),
    "tune_92": Row("first", ("tune", "--max-size", "92MB", *_TEXT), "plain_int8", 92, (0.045, 0.065), 30),
    "tune_106": Row("first", ("tune", "--max-size", "106MB", *_TEXT), "plain_int8", 106, (0.028, 0.037), 30),
    "llm_wi8": Row("first", ("quantize", "-r", "llm_wi8", *_TEXT), "plain_int8", 141, (0.005, 0.005)),
    "second_plain_int4": Row("second", ("quantize", "-r", "dynamic_wi4b32_afp32")),
    "second_llm_wi4": Row("second", ("quantize", "-r", "llm_wi4", *_TEXT), "second_plain_int4"),
}


def exported(folder: Path, model: str) -> Path:
    path = folder / f"{model}.litertlm"
    if not path.exists():
        flags = ["--separate-embedder"] if model == "second" else []
        run_tool(python_of("export"), "export_chat_model", MODELS[model], path, *flags)
    return path


def in_runtime(*words: object) -> Any:
    script = PROJECT / "benchmarks" / "tools" / "chat_runtime.py"
    command = [*_OFFLINE, str(python_of("chat")), "-I", str(script), *map(str, words)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def divergence(folder: Path, model: str, quantized: Path, text: str) -> float:
    original = exported(folder, model)
    saved = folder / f"{model}_{text}.npz"
    if not saved.exists():
        windows = chat_judge.windows_of(in_runtime("tokenize", original, TEXTS / text))
        np.savez(saved, windows=windows, predictions=chat_judge.predictions(original, windows))
    with np.load(saved) as arrays:
        return chat_judge.divergence(arrays["predictions"], chat_judge.predictions(quantized, arrays["windows"]))


def measure(folder: Path, name: str) -> dict[str, Any]:
    """Return a row's size, its CPU time with that of its children, its largest process, and its KL divergences."""
    row, saved, output = ROWS[name], folder / f"{name}.json", folder / f"{name}.litertlm"
    if not saved.exists():
        command, *options = row.words
        words = ["-m", "ai_quant", command, str(exported(folder, row.model)), *options, "-o", str(output), "--force"]
        words.append("--allow-inaccurate")  # the judge gives the figure
        log = folder / f"{name}.log"
        metered = [*_OFFLINE, sys.executable, "-c", METER, sys.executable, *words]
        with log.open("w") as file:
            done = subprocess.run(metered, stdout=subprocess.PIPE, stderr=file)
        if done.returncode:
            raise SystemExit(f"{name} failed; see {log}")
        seconds, kibibytes = map(float, done.stdout.split())
        figures = {
            "megabytes": output.stat().st_size / 1e6,
            "minutes": seconds / 60,
            "gigabytes": kibibytes * 1024 / 1e9,
            "divergences": [divergence(folder, row.model, output, text) for text in JUDGED],
        }
        saved.write_text(json.dumps(figures))
    return json.loads(saved.read_text())


def judge(folder: Path, name: str) -> list[str]:
    """Print a row, and return the goals that it misses."""
    row, figures = ROWS[name], measure(folder, name)
    limits = row.divergences
    missed = [key for key in ("megabytes", "minutes", "gigabytes") if not figures[key] <= getattr(row, key)]
    line = "{megabytes:.2f} MB, KL {divergences[0]:.4f} and {divergences[1]:.4f}, {minutes:.1f} min, {gigabytes:.2f} GB"
    line = line.format(**figures)
    if row.plain:
        plain = measure(folder, row.plain)
        if row.model == "second":
            limits = tuple(MOST_SECOND_SHARE * own for own in plain["divergences"])
        paths = folder / f"{name}.litertlm", folder / f"{row.plain}.litertlm"
        (reply, speed), (_, plain_speed) = in_runtime("chat", *paths).values()
        line += f", {speed / plain_speed:.2f} of the speed of {row.plain}, says {reply!r}"
        if "Paris" not in reply:
            missed.append("the reply")
        if not speed >= LEAST_SPEED * plain_speed:
            missed.append("speed")
    missed += [
        text for text, own, limit in zip(JUDGED, figures["divergences"], limits, strict=True) if not own <= limit
    ]
    print(f"{name}: {line}; {'misses ' + ', '.join(missed) if missed else 'ok'}", flush=True)
    return missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--folder", type=Path, default=PROJECT / "build" / "chat")
    parser.add_argument("--llama-cpp", action="store_true", help="also measure llama.cpp, whose programs are on PATH")
    arguments = parser.parse_args()
    if not TEXTS.is_dir():
        raise SystemExit(ABSENT)
    folder = arguments.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    missed = [goal for name in arguments.rows for goal in judge(folder, name)]
    if arguments.llama_cpp:
        texts = (TEXTS / name for name in ("calibration.txt", *JUDGED))
        run_tool(python_of("export"), "llama_cpp", folder / "llama", *texts)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
