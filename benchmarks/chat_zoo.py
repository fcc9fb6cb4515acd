"""Quantize and tune a tiny export of each kind of chat model, and judge the results on a text that no fit has seen.

    python -m benchmarks.chat_zoo [CASE...] [--folder FOLDER]

The judge is LiteRT where it runs the export as it is, and LiteRT-LM for Qwen3.5. For a split cache or a ring buffer the
figure is the report's own. Whatever is in the folder already is used again: the exports, and each finished result.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.chat import OFFLINE, TEXTS, in_runtime
from benchmarks.environments import python_of
from benchmarks.outside import ABSENT, PROJECT, run_tool
from benchmarks.tools import chat_judge
from benchmarks.tools.decoder_zoo import CASES

MOST_SHARE = 0.6  # of plain int4's KL divergence
TUNED_SHARE = 1.25  # of the size under llm_wi4
_PLAIN = "dynamic_wi4b32_afp32"
_OTHER = TEXTS / "other.txt"
_SAME_WEIGHTS = {"qwen3_fp16": "qwen3"}  # for an original that runs nowhere

Judge = Callable[[Path, dict[str, Any]], float]  # from a result and its report


def run(original: Path, name: str, command: str, *words: str) -> tuple[Path, dict[str, Any]]:
    """Return the result of a command, and its report."""
    output = original.parent / "results" / f"{original.stem}_{name}.litertlm"
    saved = output.with_suffix(".json")
    if not saved.exists():
        output.parent.mkdir(exist_ok=True)
        given = [command, str(original), *words, "-d", str(TEXTS / "calibration.txt"), "-o", str(output), "--force"]
        whole = [*OFFLINE, sys.executable, "-m", "ai_quant", *given, "--json"]
        saved.write_bytes(subprocess.run(whole, check=True, stdout=subprocess.PIPE, cwd=PROJECT).stdout)
    return output, json.loads(saved.read_text(encoding="utf-8"))


def judge_of(case: str, folder: Path) -> tuple[str, Judge]:
    original = exported(_SAME_WEIGHTS.get(case, case), folder)
    if not {"split_cache", "sliding_window_ring_buffer_size"}.isdisjoint(CASES[case].options):
        return "its report", lambda _, report: report["language"]["kl_divergence"]
    if case == "qwen3_5":
        # It gives only the scores of the text's own tokens. On the model's own text this would be the KL divergence.
        scores = np.array(in_runtime("score", original, _OTHER))
        return "LiteRT-LM", lambda path, _: float(np.var(scores - in_runtime("score", path, _OTHER))) / 2
    windows = chat_judge.windows_of(in_runtime("tokenize", original, _OTHER))
    reference = chat_judge.predictions(original, windows)
    return "LiteRT", lambda path, _: chat_judge.divergence(reference, chat_judge.predictions(path, windows))


def exported(case: str, folder: Path) -> Path:
    path = folder / f"{case}.litertlm"
    if not path.exists():
        run_tool(python_of("export"), "decoder_zoo", folder, case)
    return path


def misses_of(case: str, folder: Path) -> list[str]:
    """Print a case's figures, and return the goals that it misses."""
    original = exported(case, folder)
    plain, fitted = (run(original, recipe, "quantize", "-r", recipe) for recipe in (_PLAIN, "llm_wi4"))
    limit = int(TUNED_SHARE * fitted[0].stat().st_size)
    tuned = run(original, "tuned", "tune", "--max-size", str(limit))
    where, judge = judge_of(case, folder)
    before, after, best = (judge(*result) for result in (plain, fitted, tuned))
    reports = [fitted[1], tuned[1]]
    goals = {
        "the share of plain int4's KL": after <= MOST_SHARE * before,
        "tune": tuned[0].stat().st_size <= limit and best < after,
        "the full fit": not any("less accurate" in warning for own in reports for warning in own["warnings"]),
        "a measure on text": all(own["language"] and own["language"]["answers"] for own in reports),
    }
    if "split_cache" not in CASES[case].options:  # which LiteRT-LM runs only on an NPU
        goals["a reply"] = all(reply for reply, _ in in_runtime("chat", fitted[0], tuned[0]).values())
    missed = [goal for goal, is_met in goals.items() if not is_met]
    print(
        f"{case}, by {where}: plain int4 {before:.5f}, llm_wi4 {after:.5f} ({after / before:.2f}), tuned {best:.5f}; "
        f"{fitted[1]['verdict']} and {fitted[1]['check']}; {'misses ' + ', '.join(missed) if missed else 'ok'}",
        flush=True,
    )
    return missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; the default is all")
    parser.add_argument("--folder", type=Path, default=PROJECT / "build" / "chat" / "zoo")
    arguments = parser.parse_args()
    if unknown := [case for case in arguments.cases if case not in CASES]:
        parser.error(f"no such case: {', '.join(unknown)}")
    if not TEXTS.is_dir():
        raise SystemExit(ABSENT)
    missed = [goal for case in arguments.cases or CASES for goal in misses_of(case, arguments.folder.absolute())]
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
