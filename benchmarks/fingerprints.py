"""Record what the commands write and print, to show that a refactoring changes none of it.

    python -m benchmarks.fingerprints record before.json    # on the old code
    python -m benchmarks.fingerprints check before.json     # on the new code; exits with 1 if anything differs

It drives the command line alone, so the same script runs on any version. `--only REGEX` picks cases by name.
"""

import argparse
import contextlib
import difflib
import hashlib
import io
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ai_quant.app.cli.main import main as run_command
from benchmarks import outside
from benchmarks.outside import published_models
from benchmarks.tools.samples import samples_for

SAMPLES = 16
EXAMPLE = outside.PROJECT / "ai_quant" / "example"
NAMED_RECIPES = ("dynamic_wi8_afp32", "weight_only_wi4_afp32", "fp16", "static_wi8_ai8", "static_wi8_ai16")
SEARCHED_MODELS = ("digits", "tiny_keywords", "tiny_resnet", "hand_recrop", "attention_mask", "layer_norm_quiet_rows")
WEIGHT_ALGORITHMS = ("MSE", "OCTAV", "GPTQ", "OSCAR", "HADAMARD_ROTATION")
_TIMING_KEY = re.compile("latency|seconds|_ms$")
_MEASURED_RATIO = re.compile(r"takes [\d.]+ times as long")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("record", "check"))
    parser.add_argument("file", type=lambda name: Path(name).absolute())
    parser.add_argument("--only", default="", type=re.compile)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        found = {line: _fingerprint(line) for line in _command_lines() if arguments.only.search(line)}
        os.chdir(outside.PROJECT)
    if not found:
        raise SystemExit("no case matches --only")
    if arguments.action == "record":
        arguments.file.write_text(json.dumps(found, indent=1))
        print(f"recorded {len(found)} commands")
        return 0
    expected = json.loads(arguments.file.read_text())
    changed = [line for line in found if found[line] != expected.get(line)]
    for line in changed:
        print(f"differs: {line}", *_differences(expected.get(line), found[line]), sep="\n")
    print(f"{len(found) - len(changed)} of {len(found)} commands give the recorded output")
    return 1 if changed else 0


def _command_lines() -> Iterator[str]:
    for name in _copy_models():
        model, data = f"{name}.tflite", f"-d {name}.npz"
        common = "--cpu avx2 --allow-inaccurate --json -o out/model.tflite"
        yield f"quantize {model} {common}"
        yield f"explain {model} {data} -r static_wi8_ai8"
        for recipe in NAMED_RECIPES:
            yield f"quantize {model} {data} -r {recipe} {common}"
        if name in SEARCHED_MODELS:
            yield from _search_lines(model, data, common)
    for name in ("conv_fc_mnist", "toy_model_with_kv_cache_multi_signature", "tiny_anomaly"):
        for recipe in ("llm_wi4", *map(_write_recipe, WEIGHT_ALGORITHMS)):
            yield f"quantize {name}.tflite -d {name}.npz -r {recipe} --allow-inaccurate --json -o out/model.tflite"
        yield f"quantize {name}.tflite -r llm_wi4 --json -o out/model.tflite"
        yield f"calibrate {name}.tflite -d {name}.npz -r llm_wi4 --json -o out/stats.json"
    shutil.copy(outside.SHARED / "models" / "small" / "conv_fc_mnist.litertlm", "container.litertlm")
    yield "quantize container.litertlm -r dynamic_wi8_afp32 --json -o out/model.litertlm"
    yield "explain container.litertlm -r dynamic_wi8_afp32"
    yield "inspect container.litertlm --json"


def _search_lines(model: str, data: str, common: str) -> Iterator[str]:
    static = f"quantize {model} {data} -r static_wi8_ai8 {common}"
    yield f"inspect {model}"
    yield f"calibrate {model} {data} --json -o out/stats.json"
    yield f"quantize {model} {data} {common}"
    yield f"quantize {model} {data} --cpu dot-product -o out/model.tflite"
    yield f"explain {model} {data} --cpu dot-product --json"
    yield f"quantize {model} {data} -r static_wi8_ai8_best {common}"
    yield f"tune {model} {data} --min-snr 30 {common} --save-recipe out/recipe.json"
    yield f"{static} --format qdq"
    yield f"{static} --io uint8 --export-scales out/scales.json"
    for target in ("xnnpack", "ethos-u", "tflite-micro", "tosa"):
        yield f"{static} --target {target}"
    yield f"quantize {model} {data} -r static_wi8_ai8 --cpu avx2 --allow-inaccurate --force -o kept.tflite"
    yield f"compare {model} kept.tflite {data} --json --node-data out/nodes.json"


def _copy_models() -> Iterator[str]:
    """Put each model and its samples in the working folder, so that no message holds an absolute path."""
    shutil.copy(EXAMPLE / "digits.tflite", "digits.tflite")
    shutil.copy(EXAMPLE / "calibration.npz", "digits.npz")
    yield "digits"
    for case in sorted((outside.SHARED / "cases").iterdir()):
        shutil.copy(case / "model.tflite", f"{case.name}.tflite")
        shutil.copy(case / "calibration.npz", f"{case.name}.npz")
        yield case.name
    small = ("sdpa_composite", "toy_model_with_kv_cache_multi_signature", "weight_sharing_fcs", "two_signatures")
    models = published_models()
    for model in (*models, *(outside.SHARED / "models" / "small" / f"{name}.tflite" for name in small)):
        shutil.copy(model, model.name)
        arrays, _ = samples_for(model)
        np.savez(f"{model.stem}.npz", allow_pickle=False, **{name: values[:SAMPLES] for name, values in arrays.items()})
        yield model.stem


def _write_recipe(algorithm: str) -> str:
    weights = {"num_bits": 4, "symmetric": True, "granularity": "CHANNELWISE", "dtype": "INT"}
    config = {"weight_tensor_config": weights, "compute_precision": "INTEGER"}
    rule = {"regex": ".*", "operation": "FULLY_CONNECTED", "algorithm_key": algorithm, "op_config": config}
    path = Path(f"{algorithm}.json")
    path.write_text(json.dumps([rule]))
    return path.name


def _fingerprint(line: str) -> dict[str, Any]:
    shutil.rmtree("out", ignore_errors=True)
    output, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        status = run_command(line.split())
    text, messages = (_MEASURED_RATIO.sub("takes", stream.getvalue()) for stream in (output, errors))
    return {
        "status": status,
        "output": _without_timings(json.loads(text)) if "--json" in line else text.splitlines(),
        "messages": re.findall(r"(?:warning|error): .*", messages),
        "files": {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in sorted(Path("out").glob("*"))},
    }


def _without_timings(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_timings(item) for key, item in value.items() if not _TIMING_KEY.search(key)}
    if isinstance(value, list):
        return [_without_timings(item) for item in value]
    return value


def _differences(before: Any, after: Any) -> list[str]:
    old, new = (json.dumps(value, indent=1).splitlines() for value in (before, after))
    return list(difflib.unified_diff(old, new, lineterm="", n=0))[2:12]


if __name__ == "__main__":
    sys.exit(main())
