"""Time and peak memory of whole processes, the check included, beside the peer's.

    python -m benchmarks.speed [CASE]... [--no-peer] [--runs N] [--folder DIR]

A CASE is a name from the table, or the start of several, such as `wide-1`. Exits with 1 if a goal is missed.
The models take 6 GB of disk. This process imports no NumPy, as a child starts with its parent's peak of memory.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from benchmarks.environments import keep_bytecode, python_of
from benchmarks.outside import ABSENT, IS_PRESENT, PROJECT, SHARED

Command = Sequence[str | Path]

INT8, INT4, STATIC = "dynamic_wi8_afp32", "dynamic_wi4b32_afp32", "static_wi8_ai8"
MAX_WIDE_MB, MAX_GROWTH, MAX_OVER_INFERENCE = 200, 12, 2
FLOOR_SHARE = 0.7  # of a case's aim; the peer's start-up differs that much between machines
REPEAT_UNDER_SECONDS = 10  # a longer command is timed once
OUTPUT = Path("out")

_VISION, _VISION_SAMPLES = "hand_landmark_lite", 200
# The peer cannot calibrate the published file, which has float16 weights and no signature.
_PREPARE = """
import sys, pathlib
from benchmarks.tools import peer
pathlib.Path(sys.argv[2]).write_bytes(peer.prepared(pathlib.Path(sys.argv[1]).read_bytes()))
"""
_SAMPLES = """
import sys, pathlib, numpy
from benchmarks.tools import samples
samples.CALIBRATION = count = int(sys.argv[2])
arrays, _ = samples.samples_for(pathlib.Path(sys.argv[1]))
numpy.savez(sys.argv[3], **{name: array[:count] for name, array in arrays.items()})
"""
_FEEDS = """
import sys, numpy
from ai_edge_litert.interpreter import Interpreter
interpreter = Interpreter(sys.argv[1])
(key,) = interpreter.get_signature_list()
runner = interpreter.get_signature_runner(key)
((name, details),) = runner.get_input_details().items()
feeds = [{name: sample.reshape(details["shape"])} for sample in numpy.load(sys.argv[2])[name]]
"""
_INFERENCE = f"""{_FEEDS}
for feed in feeds:
    runner(**feed)
"""
_PEER_WITH_DATA = f"""{_FEEDS}
del runner, interpreter
from litert_quantizer import Quantizer, recipe
peer = Quantizer(sys.argv[1], recipe.{STATIC}())
ranges = peer.calibrate({{key: feeds}})
if len(sys.argv) > 3:
    peer.quantize(ranges, serialize_to_path=sys.argv[3])
"""


@dataclass(frozen=True)
class Case:
    model: str
    recipe: str | None  # None only calibrates
    goal: float | None = None  # times as fast as the peer
    samples: int = 0


CASES = {
    "wide-1-int8": Case("wide-1", INT8, 5),
    "wide-1-int4": Case("wide-1", INT4, 10),
    "wide-4-int8": Case("wide-4", INT8, 5),
    "wide-4-int4": Case("wide-4", INT4, 10),
    "small-dynamic": Case("conv_fc_mnist", INT8, 3),
    "small-static": Case("conv_fc_mnist", STATIC, 3, samples=64),
    "deep-dynamic-2000": Case("deep-2000", INT8),
    "deep-dynamic-20000": Case("deep-20000", INT8, 2),
    "deep-static-2000": Case("deep-2000", STATIC, samples=8),
    "deep-static-20000": Case("deep-20000", STATIC, 5, samples=8),
    "calibrate": Case(_VISION, None, 6, samples=_VISION_SAMPLES),
}


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # the peak resident memory of the largest process

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:.0f} MB"


def model_file(name: str) -> Path:
    path, (kind, _, size) = Path(f"{name}.tflite"), name.partition("-")
    published = SHARED / "models/real" / path
    if path.exists():
        return path
    if size:
        option = "--gigabytes" if kind == "wide" else "--ops"
        _run_tool([sys.executable, "-m", "benchmarks.tools.synthetic", kind, option, size, "draft"])
    else:
        _run_tool([python_of("peer"), "-c", _PREPARE, published, "draft"])
    os.sync()  # or the disk would be busy with it during the timing
    return Path("draft").replace(path)


def samples_file(case: Case) -> Path:
    path = Path(f"{case.model}-{case.samples}.npz")
    if not path.exists():
        _run_tool([sys.executable, "-c", _SAMPLES, model_file(case.model), str(case.samples), path])
    return path


def _run_tool(command: Command) -> None:
    subprocess.run(command, env={**os.environ, "PYTHONPATH": str(PROJECT)}, check=True)


def commands(case: Case, with_peer: bool) -> Iterator[tuple[str, Command]]:
    model = model_file(case.model)
    data = [samples_file(case)] if case.samples else []
    words = ["quantize", "-r", case.recipe, "--allow-inaccurate"] if case.recipe else ["calibrate"]
    output = OUTPUT / "result"
    yield "ours", [sys.executable, "-m", "ai_quant", *words, model, "-o", output, *(f"--data={d}" for d in data)]
    if case.model.startswith("wide"):
        yield "copy", ["cp", "--reflink=never", model, output]
    if not case.recipe:
        yield "inference", [sys.executable, "-c", _INFERENCE, model, *data]
    if with_peer and data:
        yield "peer", [python_of("peer"), "-c", _PEER_WITH_DATA, model, *data, *([output] if case.recipe else [])]
    elif with_peer:
        flags = [f"--model_file={model}", f"--recipe={case.recipe}", f"--output_dir={OUTPUT}"]
        yield "peer", [python_of("peer"), "-m", "litert_quantizer.litert_quantizer", *flags]


def cost_of(command: Command) -> Cost:
    shutil.rmtree(OUTPUT, ignore_errors=True)  # left by a run that was killed
    OUTPUT.mkdir()
    try:
        with tempfile.TemporaryFile() as log:
            start = time.perf_counter()
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
            cost, process.returncode = Cost(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6), status
            if status:
                log.seek(0)
                raise SystemExit(f"{command} failed:\n{log.read().decode(errors='replace')}")
        return cost
    finally:
        shutil.rmtree(OUTPUT)


def measure(case: Case, with_peer: bool, runs: int) -> dict[str, Cost]:
    """The median time and the highest peak. The sides take turns, so a slow spell of the machine falls on all."""
    sides = dict(commands(case, with_peer))
    cost_of(sides["ours"])  # brings the model into the system's cache
    costs: dict[str, list[Cost]] = {side: [] for side in sides}
    for _ in range(runs):
        for side, found in costs.items():
            if not found or found[0].seconds < REPEAT_UNDER_SECONDS:
                found.append(cost_of(sides[side]))
    return {
        side: Cost(statistics.median(cost.seconds for cost in found), max(cost.megabytes for cost in found))
        for side, found in costs.items()
    }


def findings(name: str, results: dict[str, dict[str, Cost]]) -> Iterator[tuple[str, bool]]:
    """What there is to say of a case, and whether each meets its goal."""
    costs = results[name]
    ours = costs["ours"]
    yield str(ours), not name.startswith("wide") or ours.megabytes <= MAX_WIDE_MB
    if peer := costs.get("peer"):
        ratio, goal = peer.seconds / ours.seconds, CASES[name].goal or 0
        short = f", short of the aim of {goal}" * (ratio < goal)
        yield f"the peer {peer}: {ratio:.1f} times as fast{short}", ratio >= FLOOR_SHARE * goal
    if copy := costs.get("copy"):
        yield f"{ours.seconds / copy.seconds:.2f} times a copy ({copy.seconds:.2f} s)", True
    if plain := costs.get("inference"):
        ratio = ours.seconds / plain.seconds
        yield f"{ratio:.2f} times plain inference ({plain.seconds:.2f} s)", ratio <= MAX_OVER_INFERENCE
    if name.endswith("20000") and (tenth := results.get(name[:-1])):
        ratio = ours.seconds / tenth["ours"].seconds
        yield f"{ratio:.1f} times a tenth of the ops", ratio <= MAX_GROWTH


def _compile_bytecode(with_peer: bool) -> None:
    keep_bytecode(Path("bytecode"))
    os.environ["PYTHONPATH"] = str(PROJECT)
    if with_peer:
        subprocess.run([python_of("peer"), "-c", "import litert_quantizer.litert_quantizer"], check=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=[""], metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--no-peer", dest="with_peer", action="store_false")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="keep the models here, for the next run")
    arguments = parser.parse_args()
    if not IS_PRESENT:
        raise SystemExit(ABSENT)
    if not (names := [name for name in CASES if name.startswith(tuple(arguments.cases))]):
        parser.error(f"no such case; use one of {', '.join(CASES)}")
    results, missed = {}, False
    with tempfile.TemporaryDirectory() as scratch:
        os.makedirs(arguments.folder or scratch, exist_ok=True)
        os.chdir(arguments.folder or scratch)
        _compile_bytecode(arguments.with_peer)
        for name in names:
            results[name] = measure(CASES[name], arguments.with_peer, arguments.runs)
            found = list(findings(name, results))
            print(f"{name}: " + "; ".join(text + ("" if is_met else " (MISSED)") for text, is_met in found), flush=True)
            missed |= not all(is_met for _, is_met in found)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
