"""The CPU time of each command and each Python function, on inputs that are small, deep, wide, long and real.

    python -m benchmarks.commands [INPUT ...] [--only NAME ...] [--folder DIR]

A gap is that time over the yardstick's, which is a fresh Python that runs the float model on the samples. A command is
a whole process, and a function is timed in a process that has its imports done. Exits with 1 if the gap of
anything but a search is over 30.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import ai_quant
from benchmarks.auto import cpu_seconds
from benchmarks.environments import keep_bytecode
from benchmarks.outside import PROJECT, published_models, run_tool
from benchmarks.tools import samples

MOST_GAP = 30
SEARCHES = ("quantize auto", "tune")
STATIC = "static_wi8_ai8"
# The arguments of benchmarks.tools.synthetic, or a published model, and the number of samples.
INPUTS = {
    "small": ("deep --ops 12", 16),
    "deep": ("deep --ops 1500", 16),
    "wide": ("wide --gigabytes 0.1", 8),
    "long": ("deep --ops 12", 10_000),
    "real": ("selfie_segmentation", 32),
}
_YARDSTICK = """
import sys, numpy, pathlib
from benchmarks.tools.judge import run_model
run_model(pathlib.Path(sys.argv[1]), dict(numpy.load(sys.argv[2])))
"""
_KEEPING = "--force --allow-inaccurate -o {folder}/"
_STATIC = f"{{model}} -r {STATIC} -d {{data}}"
COMMANDS = {
    "inspect": "inspect {model}",
    "explain": f"explain {_STATIC}",
    "explain, 9,000 rules": "explain {model} -r {folder}/rules.json",
    "calibrate": "calibrate {model} -d {data} --force -o {folder}/stats.json",
    "quantize": f"quantize {{model}} {_KEEPING}out.tflite",
    "quantize static": f"quantize {_STATIC} {_KEEPING}int8.tflite",
    "quantize --report": f"quantize {_STATIC} {_KEEPING}out.tflite --report {{folder}}/page.html",
    "quantize auto": f"quantize {{model}} -d {{data}} {_KEEPING}out.tflite",
    "compare": "compare {model} {folder}/int8.tflite -d {data}",
    "tune": f"tune {{model}} -d {{data}} --max-size {{size}} {_KEEPING}out.tflite",
    "batch": f"batch {_STATIC} -r dynamic_wi8_afp32 {_KEEPING}batch",
}
WITHOUT_INPUT = ("recipes", "targets", "demo")


def prepared(name: str, folder: Path) -> tuple[Path, Path]:
    """Return the files of an input's model and samples, which are written unless the folder has them."""
    source, count = INPUTS[name]
    model, data = folder / "model.tflite", folder / "samples.npz"
    if " " not in source:
        (model,) = published_models([source])
    elif not model.exists():
        run_tool(Path(sys.executable), "synthetic", *source.split(), model)
    if not data.exists():
        samples.CALIBRATION = count
        arrays: dict[str, Any] = {key: own[:count] for key, own in samples.samples_for(model)[0].items()}
        np.savez(data, **arrays)
    rules = ai_quant.quantize(model, "fp16", allow_inaccurate=True).recipe
    rule = (rules["rules"] if isinstance(rules, dict) else rules)[0]
    (folder / "rules.json").write_text(json.dumps([rule, *({**rule, "regex": f"absent_{i}"} for i in range(9000))]))
    return model, data


def functions(model: Path, data: Path, folder: Path) -> dict[str, Callable[[], object]]:
    """Return the calls that add something to what the commands time: arrays in memory, and the results' methods."""
    arrays = dict(np.load(data))
    statistics = ai_quant.calibrate(model, arrays)
    result = ai_quant.quantize(model, STATIC, stats=statistics, trust_data=True, allow_inaccurate=True)
    return {
        "inspect()": lambda: str(ai_quant.inspect(model.read_bytes())),
        "calibrate()": lambda: ai_quant.calibrate(model, arrays),
        "Statistics.save()": lambda: statistics.save(folder / "stats.json", overwrite=True),
        "Statistics.load()": lambda: ai_quant.Statistics.load(folder / "stats.json"),
        "explain()": lambda: str(ai_quant.explain(model, STATIC, stats=statistics, trust_data=True)),
        "quantize()": lambda: ai_quant.quantize(model, STATIC, arrays, allow_inaccurate=True).quantized_model,
        "Quantizer.quantize()": lambda: ai_quant.Quantizer(model, "dynamic_wi8_afp32").quantize(),
        "predict()": lambda: result.predict(arrays),
        "compare()": lambda: ai_quant.compare(model, result, arrays),
    }


def timed(work: Callable[[], object]) -> float:
    start = cpu_seconds()
    work()
    return cpu_seconds() - start


def command_seconds(*words: str) -> float:
    def run() -> None:
        done = subprocess.run([sys.executable, *words], cwd=PROJECT, capture_output=True, text=True, check=False)
        if done.returncode:
            raise SystemExit(f"{' '.join(words)} failed:\n{done.stderr}")

    return timed(run)


def gaps(name: str, folder: Path, only: list[str] | None) -> Iterator[tuple[str, float, float]]:
    """Yield the name, the CPU seconds and the gap of each command and function on one input."""
    folder.mkdir(parents=True, exist_ok=True)
    model, data = prepared(name, folder)
    yardstick = min(command_seconds("-c", _YARDSTICK, str(model), str(data)) for _ in range(2))
    yield "the yardstick", yardstick, 1
    shutil.rmtree(folder / "batch", ignore_errors=True)  # or its jobs would be up to date
    places = {"model": model, "data": data, "folder": folder, "size": int(0.9 * model.stat().st_size)}
    lines = COMMANDS | ({line: line for line in WITHOUT_INPUT} if name == "small" else {})
    for title, line in lines.items():
        if not only or title in only:
            words = (word.format(**places) for word in line.split())
            seconds = command_seconds("-m", "ai_quant", *words)
            yield title, seconds, seconds / yardstick
    for title, call in functions(model, data, folder).items():
        if not only or title in only:
            seconds = timed(call)
            yield title, seconds, seconds / yardstick


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("inputs", nargs="*", metavar="|".join(INPUTS))
    parser.add_argument("--only", nargs="+", metavar="NAME", help="time only these commands and functions")
    parser.add_argument("--folder", type=Path, help="keep the inputs here, for the next run")
    arguments = parser.parse_args()
    if not set(arguments.inputs) <= set(INPUTS):
        parser.error(f"the inputs are {', '.join(INPUTS)}")
    warnings.simplefilter("ignore", ai_quant.QuantizationWarning)
    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(arguments.folder or scratch).absolute()
        keep_bytecode(folder / "bytecode", PROJECT)
        for name in arguments.inputs or INPUTS:
            for title, seconds, gap in gaps(name, folder / name, arguments.only):
                is_missed = gap > MOST_GAP and title not in SEARCHES
                print(f"{name}, {title}: {seconds:.2f} s, a gap of {gap:.1f}{' (MISSED)' * is_missed}", flush=True)
                missed |= is_missed
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
