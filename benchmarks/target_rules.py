"""Whether what the rules say of a device or a runtime holds there, on seeded random graphs.

    python -m benchmarks.target_rules [--count 300] [--first-seed 0] [--exports FOLDER] [JUDGE ...]

For a small device, graphs are quantized for that target. Of those that its rules accept, Vela must leave no op on the
CPU, and TFLite Micro's interpreter must run the model.

For the GPU and for the runtimes 2.14, 1.2 and 2.1, the last also without XNNPACK, no target is named.
Each graph and its result must be right there
if the summary says that they run there. On the GPU, the result must also be right if the graph is, and the summary must
have the delegate's own count of CPU ops for 95 in 100. `--exports` puts small models from Keras and litert-torch, under
every recipe, in the place of those graphs. They are written to that folder unless they are there.

Exits with 1 if one of these fails, or if the rules accept under a third of the graphs.
"""

import argparse
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ai_quant
from ai_quant.app.api.inputs import read_recipe
from ai_quant.app.report.deployment import deployment_of
from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.source import ModelSource
from ai_quant.litert.model.writer import model_bytes
from ai_quant.litert.runtime.session import quiet
from ai_quant.litert.targets.placement import Kernels, runtime_need
from ai_quant.pipeline.build import build
from ai_quant.pipeline.job import Job
from ai_quant.pipeline.lowering.conformance import violations
from ai_quant.recipes.library import load_recipe
from benchmarks.environments import python_of
from benchmarks.judges import Arrays, Outcome, is_right, run_on, snrs_db
from benchmarks.outside import run_tool
from benchmarks.random_graphs import PhoneGraph, RandomGraph
from benchmarks.tools.small_exports import TOKENS
from tests.support import litert
from tests.support.fast import quantized

_STATIC = ("static_wi8_ai8", "static_wi8_ai8", "static_wi8_ai16")
RECIPES = {"ethos-u": _STATIC, "ethos-u85": _STATIC, "tflite-micro": (*_STATIC, "dynamic_wi8_afp32")}
PHONE_JUDGES = ("gpu", "2.14", "1.2", "2.1", "2.1-plain")
PHONE_RECIPES = (
    *("auto", "dynamic_wi8_afp32", "weight_only_wi8_afp32", "static_wi8_ai8", "fp16", "dynamic_wi4_afp32"),
    *("static_wi8_ai8", "dynamic_wi4b32_afp32", "weight_only_wi4_asymmetric_afp32", "dynamic_legacy_wi8_afp32"),
    *("weight_only_wi8_asymmetric_afp32", "static_wi8_ai16", "dynamic_wi2c_afp32"),
)
_CLOSE_DB = 30.0  # to the same file on this CPU
_STABLE_DB = 60.0  # between LiteRT's two sets of kernels, on the float graph; with less, it can judge nothing
_LEAST_AGREEMENT = 0.95


@dataclass
class Tally:
    """The outcome for one judge. `faults` describes each graph that the rules accept and the judge does not."""

    refused: int = 0
    accepted: int = 0
    faults: list[str] = field(default_factory=list)
    false_alarms: int = 0  # refused, and right all the same
    miscounted: int = 0  # accepted, with another number of CPU ops

    def passes(self) -> bool:
        is_counted = self.miscounted <= (1 - _LEAST_AGREEMENT) * self.accepted
        return not self.faults and is_counted and self.accepted >= max((self.accepted + self.refused) / 3, 1)


class Pair(NamedTuple):
    """A float model, and what a recipe makes of it with no target named."""

    title: str
    model: bytes
    result: bytes
    samples: Arrays

    @classmethod
    def of(cls, name: str, model: bytes, recipe: str, samples: Arrays) -> "Pair":
        result = quantized(model, recipe, samples if "static" in recipe else None, effort="quick")
        return cls(f"{name}, {recipe}", model, result, samples)


def phone_pairs(first_seed: int) -> Iterator[Pair]:
    """Yield a pair for each seed from this one on, unless its float outputs are not finite or hang on rounding."""
    for seed in count(first_seed):
        graph = PhoneGraph(seed)
        samples = graph.net.data
        with quiet():
            model = graph.model()
            delegated, plain = (litert.run(model, samples, xnnpack)["y0"] for xnnpack in (True, False))
        if np.isfinite(plain).all() and np.abs(plain).max() > 1e-3 and litert.snr_db(plain, delegated) > _STABLE_DB:
            yield Pair.of(f"seed {seed}", model, PHONE_RECIPES[seed % len(PHONE_RECIPES)], samples)


def exported_pairs(folder: Path) -> Iterator[Pair]:
    folder.mkdir(parents=True, exist_ok=True)
    for source, environment in (("keras", "tensorflow"), ("torch", "torch")):
        if not any(folder.glob(f"{source}_*.tflite")):
            run_tool(python_of(environment), "small_exports", source, folder)
    random = np.random.default_rng(0)
    for path in sorted(folder.glob("*.tflite")):
        graph = read_model(path.read_bytes())
        ((name, tensor),) = ((name, graph.tensors[i]) for name, i in graph.entry_points[0].inputs.items())
        shape = (PhoneGraph.SAMPLES, *tensor.shape)
        values = random.uniform(-1, 1, shape) if tensor.is_float else random.integers(0, TOKENS, shape)
        for recipe in dict.fromkeys(PHONE_RECIPES):
            yield Pair.of(path.stem, path.read_bytes(), recipe, {name: values.astype(tensor.dtype)})


def judge_claims(judge: str, pairs: list[Pair]) -> Tally:
    """Hold what the summary says of each graph and each result against the GPU or an older runtime."""
    files = [(content, pair.samples) for pair in pairs for content in (pair.model, pair.result)]
    outcomes = iter(zip(run_on("cpu", files), run_on(judge, files), strict=True))
    tally = Tally()
    for pair in pairs:
        before, after = next(outcomes), next(outcomes)
        was_right, is_now_right = (_is_right_there(before[0], *own) for own in (before, after))
        for content, there, right in ((pair.model, before[1], was_right), (pair.result, after[1], is_now_right)):
            graph = read_model(content)
            runs, cpu_ops = _claim(judge, graph)
            tally.accepted += runs
            tally.refused += not runs
            tally.false_alarms += right and not runs
            tally.miscounted += right and runs and cpu_ops != there.cpu_ops
            is_owed = was_right and judge == "gpu" and _has_safe_form(graph)
            # Of a runtime we know only what it does to quantized ops.
            is_promised = runs and (was_right or judge == "gpu")
            if not right and (is_owed or is_promised):
                ops = "; ".join(_described(graph, op) for op in graph.ops())
                tally.faults.append(f"{pair.title} ({ops}): {there.error or snrs_db(before[0], there)}")
    return tally


def _has_safe_form(graph: Graph) -> bool:
    """Tell whether the GPU is owed a right result. It has none for int16 activations, or for a table in blocks."""
    kernels = [kernel for kernel, _ in Kernels(graph).alike]
    tables = (kernel.granularities for kernel in kernels if kernel.kind == "EMBEDDING_LOOKUP")
    return ("block",) not in tables and not any("int16" in kernel.types for kernel in kernels)


def _claim(judge: str, graph: Graph) -> tuple[bool, int]:
    """Return whether the summary says that the graph runs on the judge, and with how many ops on the CPU."""
    if judge == "gpu":
        (fit,) = deployment_of(graph, [judge]).devices
        return fit.runs, fit.cpu_ops
    needed = runtime_need(Kernels(graph)).release
    release = load_recipe("fp16", options={"runtime": judge.removesuffix("-plain")}).settings.runtime
    return needed is None or release is None or needed <= release, 0


def _is_right_there(expected: Outcome, on_cpu: Outcome, there: Outcome) -> bool:
    if there.error or on_cpu.error:
        return False
    is_close = min(snrs_db(on_cpu, there)) > _CLOSE_DB
    return is_close or is_right(min(snrs_db(expected, there)), min(snrs_db(expected, on_cpu)))


def judge_rules(target: str, seeds: Iterable[int]) -> Tally:
    """Quantize each graph by the rules alone, without the compiler's check, and give the accepted ones to the tool."""
    tally = Tally()
    accepted = {}
    for seed in seeds:
        graph = RandomGraph(seed)
        with quiet():
            model = graph.model()
        name = RECIPES[target][seed % len(RECIPES[target])]
        recipe = read_recipe(name, {"target": target})
        built = build(Job.for_recipe(ModelSource.open(model), recipe, graph.net.data, None), recipe)
        if any(violations(built.plan, built.graph, recipe.settings.target)):
            tally.refused += 1
        else:
            ops = "; ".join(_described(built.graph, op) for op in built.graph.ops())
            accepted[f"seed {seed}, {name} ({ops})"] = model_bytes(built.graph), graph.net.data
    tally.accepted = len(accepted)
    for title, outcome in zip(accepted, run_on(target, list(accepted.values())), strict=True):
        if outcome.error or outcome.cpu_ops:
            tally.faults.append(f"{title}: {outcome.error or outcome.refused}")
    return tally


def _described(graph: Graph, op: Op) -> str:
    operands = " ".join(f"{graph.tensors[i].dtype}{list(graph.tensors[i].shape)}" for i in op.operands)
    chosen = {name: value for name, value in (vars(op.options) if op.options else {}).items() if value}
    return f"{op.title} {operands} {chosen or ''}".strip()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=[*RECIPES, *PHONE_JUDGES])
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--exports", type=Path)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ai_quant.QuantizationWarning)
    first = arguments.first_seed
    wanted = exported_pairs(arguments.exports) if arguments.exports else islice(phone_pairs(first), arguments.count)
    pairs = list(wanted) if set(arguments.targets) - set(RECIPES) else []
    passed = True
    for judge in arguments.targets:
        is_small = judge in RECIPES
        tally = judge_rules(judge, range(first, first + arguments.count)) if is_small else judge_claims(judge, pairs)
        print(f"{judge}: accepts {tally.accepted}, refuses {tally.refused}; the judge disagrees on {len(tally.faults)}")
        if not is_small:
            print(f"  {tally.false_alarms} of the refused are right; {tally.miscounted} have another count of CPU ops")
        print("".join(f"  FAULT {fault}\n" for fault in tally.faults), end="", flush=True)
        passed = passed and tally.passes()
    return 0 if passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
