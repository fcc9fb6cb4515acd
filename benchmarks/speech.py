"""Quantize Whisper from 16 recordings with one command each, and judge it on 16 others, beside litert-quantizer.

    python -m benchmarks.speech [--rows NAME...]

Whatever is in the folder already is used again: the clips, the exports, and each row that is finished.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.environments import python_of
from benchmarks.outside import METER, PROJECT, run_tool
from benchmarks.peer import PeerJob, run_peer
from benchmarks.tools.speech_models import END, PROMPT, judge_whisper

DECODING = ("--features", "whisper", "--prompt", ",".join(map(str, PROMPT)), "--stop", str(END))
SHOWN = (
    *("megabytes", "kl", "wer_percent", "endless_clips", "encode_latency", "decode_latency"),
    *("printed_kl", "cpu_seconds", "gigabytes", "verdict"),
)


class Row(NamedTuple):
    """One recipe on one model, with the most that each figure may be."""

    model: str
    recipe: str
    limits: Mapping[str, float] = {}
    is_peer: bool = False
    is_decoder_alone: bool = False
    rival: str | None = None  # the row whose KL divergence `kl_share` is a share of


ROWS = {
    "peer_int8": Row("tiny", "dynamic_wi8_afp32", is_peer=True),
    "peer_int4": Row("tiny", "dynamic_wi4b32_afp32", is_peer=True),
    "auto": Row(
        "tiny",
        "auto",
        {"megabytes": 43, "kl": 0.002, "encode_latency": 0.8, "decode_latency": 0.8, "cpu_seconds": 60, "gigabytes": 2},
    ),
    "llm_wi4": Row("tiny", "llm_wi4", {"megabytes": 26, "kl": 0.035, "wer_percent": 4, "printed_kl_factor": 1.5}),
    "static_decoder": Row(
        "tiny", "static_mixed_best", {"endless_clips": 0, "wer_percent": 9.99}, is_decoder_alone=True
    ),
    # No constant was chosen on this model.
    "base_peer_int4": Row("base", "dynamic_wi4b32_afp32", is_peer=True),
    "base_llm_wi4": Row("base", "llm_wi4", {"kl_share": 1 / 3}, rival="base_peer_int4"),
}


def exported(folder: Path, model: str) -> Path:
    """Return the folder of a float model and of its transcripts."""
    own, python = folder / model, python_of("export")
    if not (folder / "clips").exists():
        run_tool(python, "speech_clips", folder / "clips")
    if not (own / "reference.npz").exists():
        run_tool(python, "speech_models", "whisper", own, f"openai/whisper-{model}", *["--split"] * (model == "tiny"))
        run_tool(python, "speech_models", "whisper-reference", own, folder / "clips" / "evaluation")
    return own


def quantize(folder: Path, row: Row, output: Path) -> dict[str, Any]:
    """Run the command, and return what it said and took."""
    own = exported(folder, row.model)
    model = [own / "whisper.tflite"]
    if row.is_decoder_alone:
        model = [own / "decode.tflite", Path("--companion"), own / "encode.tflite"]
    words = [*model, "-r", row.recipe, "-d", folder / "clips" / "calibration", *DECODING, "-o", output, "--force"]
    command = [sys.executable, "-m", "ai_quant", "quantize", *map(str, words), "--allow-inaccurate", "--json"]
    done = subprocess.run([sys.executable, "-c", METER, *command], capture_output=True, text=True)
    output.with_suffix(".log").write_text(done.stderr)
    if done.returncode:
        raise SystemExit(f"{row.recipe} failed; see {output.with_suffix('.log')}")
    seconds, kibibytes = map(float, done.stdout.split())
    report, _ = json.JSONDecoder().raw_decode(done.stderr, done.stderr.index("{"))
    (task,) = report["tasks"].values()
    return {
        "printed_kl": round(task["kl_divergence"], 5),
        "verdict": report["verdict"],
        "cpu_seconds": round(seconds),
        "gigabytes": round(kibibytes * 1024 / 1e9, 2),
    }


def measure(folder: Path, name: str) -> dict[str, Any]:
    row, saved, output = ROWS[name], folder / f"{name}.json", folder / f"{name}.tflite"
    if not saved.exists():
        own = exported(folder, row.model)
        figures = {} if row.is_peer else quantize(folder, row, output)
        if row.is_peer:
            run_peer([PeerJob(own / "whisper.tflite", row.recipe, own, output, False)])
        saved.write_text(json.dumps(figures | judge_whisper(own, [output])))
    return json.loads(saved.read_text())


def judge(folder: Path, name: str) -> list[str]:
    """Print a row, and return the goals that it misses."""
    row, figures = ROWS[name], measure(folder, name)
    if "printed_kl_factor" in row.limits:
        figures["printed_kl_factor"] = max(figures["printed_kl"] / figures["kl"], figures["kl"] / figures["printed_kl"])
    if row.rival:
        figures["kl_share"] = figures["kl"] / measure(folder, row.rival)["kl"]
    missed = [key for key, limit in row.limits.items() if not figures[key] <= limit]
    shown = {key: figures[key] for key in (*SHOWN, *row.limits) if key in figures}
    line = ", ".join(
        f"{key} {value if isinstance(value, str) else format(value, '.4g')}" for key, value in shown.items()
    )
    print(f"{name}: {line}; {'misses ' + ', '.join(missed) if missed else 'ok'}", flush=True)
    return missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--folder", type=Path, default=PROJECT / "build" / "speech")
    arguments = parser.parse_args()
    folder = arguments.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    missed = [goal for name in arguments.rows for goal in judge(folder, name)]
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
