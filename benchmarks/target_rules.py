"""Whether what a target's rules accept, its maker's tool accepts too, on seeded random graphs.

    python -m benchmarks.target_rules [--count 300] [--first-seed 0] [TARGET ...]

Vela must leave no op on the CPU, and TFLite Micro's interpreter must run the model. Exits with 1 if one does not, or
if a target accepts under a third of the graphs.
"""

import argparse
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field

import ai_quant
from ai_quant.api.inputs import read_recipe
from ai_quant.job import Job
from ai_quant.lowering.conformance import violations
from ai_quant.model.graph import Graph, Op
from ai_quant.model.source import ModelSource
from ai_quant.model.writer import model_bytes
from ai_quant.pipeline import build
from ai_quant.runtime.session import quiet
from benchmarks.judges import run_on
from benchmarks.random_graphs import RandomGraph

_STATIC = ("static_wi8_ai8", "static_wi8_ai8", "static_wi8_ai16")
RECIPES = {"ethos-u": _STATIC, "ethos-u85": _STATIC, "tflite-micro": (*_STATIC, "dynamic_wi8_afp32")}


@dataclass
class Tally:
    """The outcome for one target. `faults` describes each graph that the rules accept and the tool does not."""

    refused: int = 0
    accepted: int = 0
    faults: list[str] = field(default_factory=list)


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
    parser.add_argument("targets", nargs="*", default=list(RECIPES))
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ai_quant.QuantizationWarning)
    passed = True
    for target in arguments.targets:
        tally = judge_rules(target, range(arguments.first_seed, arguments.first_seed + arguments.count))
        print(f"{target}: accepts {tally.accepted}, refuses {tally.refused}; the tool disagrees on {len(tally.faults)}")
        print(*tally.faults, sep="\n", flush=True)
        passed = passed and not tally.faults and tally.accepted >= arguments.count / 3
    return 0 if passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
