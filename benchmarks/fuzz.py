"""Give the commands damaged models, containers, recipes and statistics, under caps on memory and time.

    python -m benchmarks.fuzz [model|container|recipe|statistics]... [--count N] [--first N] [--keep DIR]

A case follows from its kind and number alone. It is a fault if the command shows a traceback or a stray warning,
crashes, passes a cap, fails but leaves a file, or vouches for an output that LiteRT cannot load. Exits with 1 if
there is one. Needs Linux.
"""

import argparse
import contextlib
import faulthandler
import gc
import importlib
import io
import json
import os
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import ai_quant
from ai_quant.app.cli.main import main as run_command
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.ops.table import OPS
from ai_quant.litert.runtime.limits import SECONDS_VARIABLE
from benchmarks import mutations
from benchmarks.outside import PROJECT

MAX_BYTES, MAX_CPU_SECONDS, MAX_SECONDS = 2 << 30, 20, 120  # per process
RUN_SECONDS = 1  # for one run of a model, so that an endless loop costs little
RECIPES = (
    *("dynamic_wi8_afp32", "dynamic_wi4b32_afp32", "weight_only_wi4_afp32", "fp16", "auto"),
    *("auto -d data.npz", "static_wi8_ai8 -d data.npz", "static_wi8_ai8 -d data.npz", "static_wi8_ai16 -d data.npz"),
)
RARE_RECIPES = (
    *("static_wi8_ai8_best -d data.npz", "static_wi8_ai8 -d data.npz --format qdq", "llm_wi4", "dynamic_wi4c_hr_afp32"),
    *("static_wi8_ai8 -d data.npz --target ethos-u", "static_wi8_ai8 -d data.npz --io uint8 --strict"),
)
OTHER_COMMANDS = ("inspect model", "explain model", "compare sound model", "calibrate model -d data.npz -o out")
FAULT = "FAULT"
_WEIGHTED = [kind for kind, spec in OPS.items() if spec.weight]
_STAGES = (
    "app.api.quantize",
    "app.api.delivery",
    "app.cli.quantize",
    "app.cli.inspect",
    "app.cli.explain",
    "app.cli.compare",
    "app.cli.calibrate",
)


class Seed(NamedTuple):
    name: str
    model: bytes
    data: dict[str, np.ndarray]


class Case(NamedTuple):
    seed: Seed
    files: dict[str, bytes]
    command: str


def _support(name: str) -> Any:
    return importlib.import_module(f"tests.support.{name}")


@cache
def seeds(group: str) -> list[Seed]:
    return [Seed(*seed) for seed in getattr(_support("seeds"), group)()]


def model_case(random: Random) -> Case:
    seed = random.choice(seeds(random.choice(("networks", "single_ops", "outside_models"))) or seeds("networks"))
    damage = mutations.in_fields if random.random() < 0.7 else mutations.in_bytes
    way = random.random()
    has_weights = any(read_model(seed.model).ops(*_WEIGHTED))
    recipe = random.choice(RARE_RECIPES if way < 0.1 else [r for r in RECIPES if has_weights or "-d" in r])
    command = f"quantize model -o out -r {recipe}" if way < 0.85 else random.choice(OTHER_COMMANDS)
    return Case(seed, {"model": damage(seed.model, random), "sound": seed.model}, command)


def container_case(random: Random) -> Case:
    seed, maker = random.choice(seeds("networks")), _support("containers")
    is_inside = random.random() < 0.2
    inner = mutations.in_fields(seed.model, random) if is_inside else seed.model
    content = maker.container(
        (maker.MODEL, "a", inner), (maker.TOKENIZER, None, b"words"), (maker.MODEL, "b", seed.model), block=16
    )
    if not is_inside:
        content = mutations.in_bytes(content, random, reach=int.from_bytes(content[24:32], "little"))
    commands = ("quantize model -o out -r fp16", "quantize model#a -o out", "inspect model", "explain model")
    return Case(seed, {"model": content}, random.choice(commands))


def recipe_case(random: Random) -> Case:
    seed = _vision()
    recipe = random.choice([*map(Path.read_bytes, sorted(PROJECT.glob("recipes/*.json"))), *_full_recipes() * 4])
    files = {"model": seed.model, "recipe.json": _damaged_json(recipe, random), "statistics.json": _statistics()}
    return Case(
        seed, files, "quantize model -o out -r recipe.json " + random.choice(("-d data.npz", "--stats statistics.json"))
    )


def statistics_case(random: Random) -> Case:
    files = {"model": _vision().model, "statistics.json": _damaged_json(_statistics(), random)}
    recipe = random.choice(("static_wi8_ai8", "static_wi8_ai16", "auto", "llm_wi4"))
    commands = (f"quantize model -r {recipe}",) * 4 + ("calibrate model -d data.npz",)
    return Case(_vision(), files, f"{random.choice(commands)} -o out --stats statistics.json")


KINDS: dict[str, tuple[Callable[[Random], Case], int]] = {
    "model": (model_case, 10_000),
    "container": (container_case, 1000),
    "recipe": (recipe_case, 1000),
    "statistics": (statistics_case, 1000),
}


def _vision() -> Seed:
    return next(seed for seed in seeds("networks") if seed.name == "vision")


def _damaged_json(content: bytes, random: Random) -> bytes:
    return (mutations.in_json if random.random() < 0.85 else mutations.in_bytes)(content, random)


@cache
def _full_recipes() -> list[bytes]:
    return [json.dumps(recipe).encode() for recipe in _support("seeds").full_recipes()]


@cache
def _statistics() -> bytes:
    seed = _vision()
    statistics = ai_quant.calibrate(seed.model, seed.data).with_extras(
        ai_quant.calibrate(seed.model, seed.data, "llm_wi4")
    )
    with tempfile.TemporaryDirectory() as folder:
        statistics.save(path := Path(folder, "statistics.json"))
        return path.read_bytes()


def outcome_of(case: Case, folder: Path) -> str:
    """What became of the command, which runs in `folder`. A fault starts with FAULT."""
    for name, content in case.files.items():
        (folder / name).write_bytes(content)
    if "data.npz" in case.command:
        np.savez(folder / "data.npz", allow_pickle=False, **case.seed.data)
    before = set(folder.iterdir())
    outcome = _capped(folder, lambda: _command(case.command))
    left = {path.name for path in set(folder.iterdir()) - before}
    if outcome.startswith(FAULT):
        return outcome
    if left - ({"out"} if outcome not in ("refused", "failed") else set()):
        return f"{FAULT}: files are left"
    if outcome in ("verified", "loaded") and all(
        _capped(folder, load) != "loads" for load in map(_loader, (True, False))
    ):
        return f"{FAULT}: it vouched for an output that does not load"
    return outcome


def _capped(folder: Path, work: Callable[[], str]) -> str:
    with tempfile.TemporaryFile() as answer, tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of NumPy's idle threads
        if not (pid := os.fork()):
            try:
                os.setpgid(0, 0)
                os.chdir(folder)
                faulthandler.disable()
                gc.freeze()  # a collection would copy every page
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
                os.environ[SECONDS_VARIABLE], tempfile.tempdir = str(RUN_SECONDS), scratch
                resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
                resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS, MAX_CPU_SECONDS + 1))
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(MAX_SECONDS)
                os.write(answer.fileno(), work().encode(errors="replace"))
            finally:
                os._exit(0)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        os.killpg(pid, signal.SIGKILL)  # any children that it left
        if status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
            return f"{FAULT}: {signal.strsignal(-status) if status < 0 else 'it exited'}"
        answer.seek(0)
        return answer.read().decode() or f"{FAULT}: it gave no answer"


def _command(line: str) -> str:
    printed = io.StringIO()
    # A refusal would hide whether the file that it vouches for loads.
    flags = ["--allow-inaccurate"] if line.startswith(("quantize", "tune")) else []
    warnings.simplefilter("error")
    try:
        with contextlib.redirect_stdout(printed):
            status = run_command([*line.split(), *flags, "--json"])
    except BaseException as error:
        return f"{FAULT}: {_summary(error)}"
    values = json.loads(printed.getvalue())
    if "free memory" in values.get("error", ""):
        return f"{FAULT}: {values['error']}"
    return values.get("check", "done") if not status else "refused" if status == 2 else "failed"


def _summary(error: BaseException) -> str:
    if str(error).startswith("in a child process"):
        return " ".join(line.strip() for line in str(error).splitlines() if "ai_quant" in line or line[0] != " ")[-200:]
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "ai_quant" in frame.filename]
    places = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames[:-4:-1])
    return f"{type(error).__name__} at {places}\n    {str(error)[:200]}"


def _loader(xnnpack: bool) -> Callable[[], str]:
    def load() -> str:
        content, maker = Path("out").read_bytes(), _support("containers")
        resolver = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        models = [content]
        if content.startswith(b"LITERTLM"):
            sound = Path("model").read_bytes()
            models = [part for part in maker.contents(content) if part not in sound]
        for model in models:
            interpreter = Interpreter(model_content=model, experimental_op_resolver_type=resolver)
            interpreter.allocate_tensors()
        return "loads"

    return load


def fuzz(kind: str, numbers: Iterable[int], keep: Path | None = None) -> Iterator[tuple[int, str]]:
    """The outcome of each case. The files of a fault go to `keep`."""
    # Each fork then starts with the imports done.
    for name in _STAGES:
        importlib.import_module(f"ai_quant.{name}")
    ai_quant.quantize(_vision().model, "auto", _vision().data)
    for number in numbers:
        case = KINDS[kind][0](Random(f"{kind} {number}"))
        with tempfile.TemporaryDirectory() as folder:
            outcome = outcome_of(case, Path(folder))
            if keep and outcome.startswith(FAULT):
                Path(folder, "command").write_text(f"{case.command}\n# from {case.seed.name}\n")
                shutil.copytree(folder, keep / f"{kind}-{number}", dirs_exist_ok=True)
        yield number, outcome


def main() -> int:
    warnings.simplefilter("ignore", ai_quant.QuantizationWarning)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kinds", nargs="*", metavar="KIND", default=list(KINDS))
    parser.add_argument("--count", type=int, help="cases of each kind (default: 10,000 models, 1,000 of the others)")
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the files and the command of each fault")
    arguments = parser.parse_args()
    if unknown := set(arguments.kinds) - set(KINDS):
        parser.error(f"{unknown.pop()} is not one of {', '.join(KINDS)}")
    faults = 0
    for kind in arguments.kinds:
        tally: Counter[str] = Counter()
        numbers = range(arguments.first, arguments.first + (arguments.count or KINDS[kind][1]))
        for number, outcome in fuzz(kind, numbers, arguments.keep):
            tally[outcome.partition(":")[0]] += 1
            if outcome.startswith(FAULT):
                print(f"{kind} {number}: {outcome}", flush=True)
        print(f"{kind}: " + ", ".join(f"{count} {name}" for name, count in tally.most_common()), flush=True)
        faults += tally[FAULT]
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
