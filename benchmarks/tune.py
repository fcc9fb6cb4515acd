"""`tune` on the published models, beside random choices of precision.

    python -m benchmarks.tune [--models NAME ...]

The size limit lies halfway between all-int4 and all-int8 weights. A random model turns layers to int4 in a random
order until it fits. Both keep float activations, which is the kindest to them. The SNR floor is 5 dB above the worst
output of static_wi8_ai8. A pass is the CPU time of the float model on the samples, with XNNPACK on one thread.

Exits with 1 unless three models gain 6 dB over the random median and also meet their floor in under half their
float32 size.
"""

import argparse
import random
import re
import statistics
import tempfile
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ai_quant
from ai_quant.base import text
from ai_quant.data.samples import Samples
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.source import ModelSource
from ai_quant.litert.model.writer import model_bytes
from ai_quant.litert.runtime.ports import signature_specs
from ai_quant.litert.runtime.session import Session, quiet
from ai_quant.pipeline.build import build
from ai_quant.pipeline.job import Job
from ai_quant.recipes.config import weight_only_config
from ai_quant.recipes.library import load_recipe
from ai_quant.recipes.rules import Recipe, Rule
from ai_quant.recipes.support import operation_name
from benchmarks.auto import cpu_seconds
from benchmarks.outside import runnable_models
from benchmarks.tools.judge import judge
from benchmarks.tools.samples import write_samples

MODELS = (
    "conv_fc_mnist",
    "face_detection_short_range",
    "hand_landmark_lite",
    "hand_recrop",
    "tiny_person",
    "tiny_resnet",
)
GAIN_DB = 6
FLOOR_DB = 5
RANDOM_MODELS = 10
LEAST_MODELS = 3


class Mixes:
    """The model with int4 weights in some layers, and int8 weights in the others."""

    def __init__(self, model: Path) -> None:
        self.job = Job(ModelSource.open(model))
        self.recipe = load_recipe("weight_only_wi8_afp32")
        self.layers = [row for row in ai_quant.explain(model, self.recipe).real_ops if row.is_quantized]

    def content(self, narrow: Sequence[Any]) -> bytes:
        rules = (Rule(f"^{re.escape(r.scope)}$", operation_name(r.op), op_config=weight_only_config(4)) for r in narrow)
        recipe = Recipe((*self.recipe.rules, *rules))
        return model_bytes(build(self.job, recipe).graph)

    def random_within(self, limit: int, seed: int) -> bytes:
        order = random.Random(seed).sample(self.layers, len(self.layers))
        too_few, enough = 0, len(order)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            too_few, enough = (too_few, middle) if len(self.content(order[:middle])) <= limit else (middle, enough)
        return self.content(order[:enough])


def pass_seconds(model: Path, data: Path) -> float:
    graph = read_model(model)
    session, samples, times = Session(model, signature_specs(graph)), list(Samples(graph, data)), []
    for _ in range(3):
        start = time.process_time()
        for sample in samples:
            session.run(*sample)
        times.append(time.process_time() - start)
    return statistics.median(times)


def measure(model: Path, folder: Path) -> dict[str, Any]:
    write_samples(model, folder)
    data, mixes, costs = folder / "calibration.npz", Mixes(model), []

    def judged(content: bytes) -> dict[str, Any]:
        (folder / "judged").write_bytes(content)
        with quiet():
            return judge(model, folder / "judged", folder)

    def tuned(**budget: Any) -> dict[str, Any]:
        one_pass, start = pass_seconds(model, data), cpu_seconds()
        result = ai_quant.tune(model, data, allow_inaccurate=True, **budget)
        costs.append((seconds := cpu_seconds() - start, seconds / ((one_pass + pass_seconds(model, data)) / 2)))
        return judged(result.quantized_model)

    limit = (len(mixes.content(())) + len(mixes.content(mixes.layers))) // 2
    chance = statistics.median(judged(mixes.random_within(limit, seed))["snr_db"] for seed in range(RANDOM_MODELS))
    floor = round(
        judged(ai_quant.quantize(model, "static_wi8_ai8", data, allow_inaccurate=True).quantized_model)["worst_snr_db"]
        + FLOOR_DB,
        2,
    )
    by_size, by_floor = tuned(max_size=limit), tuned(min_snr=floor)
    share = round(by_floor["bytes"] / len(model_bytes(mixes.job.expanded)), 2)
    is_met = by_size["bytes"] <= limit and by_size["snr_db"] >= chance + GAIN_DB
    return {
        "model": model.stem,
        "ops": len(list(mixes.job.expanded.ops())),
        "limit": text.size(limit),
        "SNR dB": by_size["snr_db"],
        "random": round(chance, 2),
        "floor dB": floor,
        "reached": by_floor["worst_snr_db"],
        "of float32": share,
        "CPU s": round(max(costs)[0], 1),
        "passes": round(max(passes for _, passes in costs)),
        "goals": "met" if is_met and by_floor["worst_snr_db"] >= floor and share < 0.5 else "MISSED",
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", default=MODELS)
    models = runnable_models(parser.parse_args().models)
    rows = []
    warnings.simplefilter("ignore", ai_quant.QuantizationWarning)
    for model in models:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(model, Path(folder)))
    print(*text.table([list(rows[0]), *(list(row.values()) for row in rows)]), sep="\n")
    return int(sum(row["goals"] == "met" for row in rows) < min(LEAST_MODELS, len(rows)))


if __name__ == "__main__":
    raise SystemExit(main())
