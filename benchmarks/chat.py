"""Quantize exported chat models with one command each, and judge them through prefill and decode, and in LiteRT-LM.

    python -m benchmarks.chat [PART...] [--release FOLDER]

`accuracy` stands beside llama.cpp, whose programs must be on PATH, and `time` beside a checkout of release 0.1.0.
`scale` times decoders of published shapes. Whatever is in the folder already is used again: the exports, the float
predictions, and each row that is finished.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.environments import python_of
from benchmarks.outside import ABSENT, METER, PROJECT, SHARED, run_tool
from benchmarks.tools import chat_judge

TEXTS = SHARED / "data" / "text"
JUDGED = ("heldout.txt", "other.txt")
# The constants were chosen on the first, and none on the second.
MODELS = {"first": "HuggingFaceTB/SmolLM2-135M-Instruct", "second": "HuggingFaceTB/SmolLM2-360M-Instruct"}
MOST_MINUTES = {"gemma3_270m": 6, "gemma3_1b": 20}  # of CPU time, by the shape
MOST_GIGABYTES = 6
MOST_SHARE = {"IQ4_NL": 0.5, "Q4_K_M": 1.0, "Q5_K_M": 1.0}  # of llama.cpp's KL divergence, at the size of each type
MOST_FROM_INT8 = 1.2  # times the KL divergence of a fit from float
MOST_CLOCK_SHARE, SAME_DIVERGENCE = 1 / 3, 1.05  # beside the release
LEAST_SPEED = 0.9  # of the plain model's, in LiteRT-LM
_TEXT = ("-d", str(TEXTS / "calibration.txt"))
_FIT = ("quantize", "-r", "llm_wi4", *_TEXT)
OFFLINE = ("unshare", "--map-root-user", "--net")  # LiteRT-LM may report its use

Goals = dict[str, bool]


class Row(NamedTuple):
    """What one command made, and what it took."""

    name: str
    megabytes: float
    cpu_minutes: float  # with those of its children
    clock_minutes: float
    gigabytes: float  # of its largest process
    is_weakened: bool
    divergences: list[float]

    def __str__(self) -> str:
        judged = "".join(f", KL {own:.4f}" for own in self.divergences)
        took = f"{self.cpu_minutes:.2f} CPU min, {self.clock_minutes:.2f} min, {self.gigabytes:.2f} GB"
        return f"{self.name}: {self.megabytes:.1f} MB{judged}; {took}"


def in_runtime(*words: object) -> Any:
    script = PROJECT / "benchmarks" / "tools" / "chat_runtime.py"
    command = [*OFFLINE, str(python_of("chat")), "-I", str(script), *map(str, words)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


@dataclass(frozen=True)
class Bench:
    """The folder of the models and their results."""

    folder: Path

    def exported(self, model: str) -> Path:
        path = self.path(model)
        if path.exists():
            return path
        if model in MODELS:
            run_tool(python_of("export"), "export_chat_model", MODELS[model], path)
        else:
            run_tool(python_of("export"), "shaped_checkpoint", model, self.folder / model)
            run_tool(python_of("export"), "export_chat_model", self.folder / model, path, "--context", 4096)
        return path

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.litertlm"

    def divergence(self, model: str, quantized: Path, text: str) -> float:
        original = self.exported(model)
        saved = self.folder / f"{model}_{text}.npz"
        if not saved.exists():
            windows = chat_judge.windows_of(in_runtime("tokenize", original, TEXTS / text))
            np.savez(saved, windows=windows, predictions=chat_judge.predictions(original, windows))
        with np.load(saved) as arrays:
            return chat_judge.divergence(arrays["predictions"], chat_judge.predictions(quantized, arrays["windows"]))

    def row(self, model: str, name: str, *words: str, source: Row | None = None, code: Path = PROJECT) -> Row:
        """Run a command on a model, or on the result `source`, with the checkout `code`. Print its figures."""
        name = f"{model}_{name}"
        saved, output, log = self.folder / f"{name}.json", self.path(name), self.folder / f"{name}.log"
        if not saved.exists():
            given = self.path(source.name) if source else self.exported(model)
            command = ["-m", "ai_quant", words[0], str(given), *words[1:], "-o", str(output), "--force"]
            command += ["--allow-inaccurate"] if code == PROJECT else []  # the judge gives the figure
            metered = [*OFFLINE, sys.executable, "-c", METER, sys.executable, *command]
            start = time.monotonic()
            with log.open("w") as file:
                done = subprocess.run(metered, stdout=subprocess.PIPE, stderr=file, cwd=code)
            clock = time.monotonic() - start
            if done.returncode:
                raise SystemExit(f"{name} failed; see {log}")
            seconds, kibibytes = map(float, done.stdout.split())
            costs = output.stat().st_size / 1e6, seconds / 60, clock / 60, kibibytes * 1024 / 1e9
            divergences = [self.divergence(model, output, text) for text in JUDGED if model in MODELS]
            saved.write_text(json.dumps([name, *costs, "warning" in log.read_text(), divergences]))
        row = Row(*json.loads(saved.read_text()))
        print(row, flush=True)
        return row


def within(row: Row, share: float, divergences: list[float]) -> bool:
    return all(own <= share * other for own, other in zip(row.divergences, divergences, strict=True))


def accuracy(bench: Bench) -> Goals:
    rival = bench.folder / "llama" / "figures.json"
    if not rival.exists():
        texts = (TEXTS / name for name in ("calibration.txt", *JUDGED))
        run_tool(python_of("export"), "llama_cpp", rival.parent, *texts, "--model", MODELS["second"])
    goals = {}
    for kind, theirs in json.loads(rival.read_text()).items():
        print(f"llama.cpp {kind}: {theirs['bytes'] / 1e6:.1f} MB, KL", *theirs["divergences"])
        tuned = bench.row("second", f"as_{kind}", "tune", "--max-size", str(theirs["bytes"]), *_TEXT)
        goals[f"{MOST_SHARE[kind]} of the KL of {kind}"] = within(tuned, MOST_SHARE[kind], theirs["divergences"])
    plain = bench.row("second", "plain_int4", "quantize", "-r", "dynamic_wi4b32_afp32")
    fitted = bench.row("second", "llm_wi4", *_FIT)
    int8 = bench.row("second", "plain_int8", "quantize", "-r", "dynamic_wi8_afp32")
    from_int8 = bench.row("second", "from_int8", *_FIT, source=int8)
    goals["the KL from int8"] = within(from_int8, MOST_FROM_INT8, fitted.divergences)
    paths = [bench.path(name) for name in (plain.name, fitted.name, *(f"second_as_{kind}" for kind in MOST_SHARE))]
    replies, speeds = zip(*in_runtime("chat", *paths).values(), strict=True)
    for path, reply, speed in zip(paths, replies, speeds, strict=True):
        print(f"{path.stem} has {speed / speeds[0]:.2f} of the speed of plain int4, and says {reply!r}")
    goals["the speed in LiteRT-LM"] = speeds[1] >= LEAST_SPEED * speeds[0]
    return goals | {"the replies": all("Paris" in reply for reply in replies[1:])}


def beside_release(bench: Bench, release: Path) -> Goals:
    old, new = bench.row("first", "release", *_FIT, code=release), bench.row("first", "llm_wi4", *_FIT)
    share = new.clock_minutes / old.clock_minutes
    print(f"{new.name} takes {share:.2f} of the release's time by the clock")
    return {"the clock": share <= MOST_CLOCK_SHARE, "the same KL": within(new, SAME_DIVERGENCE, old.divergences)}


def scale(bench: Bench) -> Goals:
    goals = {}
    for shape, minutes in MOST_MINUTES.items():
        row = bench.row(shape, "llm_wi4", *_FIT)
        goals[f"the time of {shape}"] = row.cpu_minutes <= minutes
        goals[f"the memory of {shape}"] = row.gigabytes <= MOST_GIGABYTES
        goals[f"the full fit of {shape}"] = not row.is_weakened
    return goals


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", default=["accuracy", "scale"])
    parser.add_argument("--folder", type=Path, default=PROJECT / "build" / "chat")
    parser.add_argument("--release", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    parts: dict[str, Callable[[Bench], Goals]] = {
        "accuracy": accuracy,
        "scale": scale,
        "time": partial(beside_release, release=arguments.release),
    }
    if not set(arguments.parts) <= set(parts) or ("time" in arguments.parts and not arguments.release):
        parser.error(f"the parts are {', '.join(parts)}, and the last needs --release")
    if not TEXTS.is_dir():
        raise SystemExit(ABSENT)
    bench = Bench(arguments.folder.absolute())
    bench.folder.mkdir(parents=True, exist_ok=True)
    missed = [goal for part in arguments.parts for goal, is_met in parts[part](bench).items() if not is_met]
    print(f"missed: {', '.join(missed)}" if missed else "all goals are met")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
