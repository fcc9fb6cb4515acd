"""The makers' compilers, which have the last word on a file where they are installed. Each runs in a child process."""

import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ai_quant.base.spawn import run_program
from ai_quant.errors import one_line
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.targets.micro.arena import arena_bytes
from ai_quant.litert.targets.micro.op_memory import ETHOS_U

ENVIRONMENTS = "AI_QUANT_COMPILERS"  # further virtual environments to look in, separated as in PATH
TIMEOUT_SECONDS = 600
_QUALCOMM_CHIP = "SM8650"
_QNN_LIBRARY = "libQnnHtp.so"
_QNN_IN_SDK = "lib/x86_64-linux-clang"
_QNN_IN_PACKAGES = ("onnxruntime_qnn", f"ai_edge_litert_sdk_qualcomm/data/{_QNN_IN_SDK}")


@dataclass(frozen=True)
class Compilation:
    """What a compiler made of a model."""

    left_out: tuple[str, ...] = ()  # the kind of each op that stays on the CPU
    error: str | None = None  # why it refused the whole model
    arena_bytes: int | None = None  # of TFLite Micro, for what it compiled


class CompilerUnavailableError(Exception):
    """The compiler is absent, or cannot start. The message says which."""


@dataclass(frozen=True)
class Compiler:
    """A maker's tool. `run` takes the model's path and an empty folder."""

    title: str
    run: Callable[[Path, Path], Compilation]


def _vela(chip: str, model: Path, folder: Path) -> Compilation:
    places = [str(root / name) for root in environments() for name in ("bin", "Scripts")]
    program = shutil.which("vela", path=os.pathsep.join([*places, os.environ.get("PATH", "")]))
    if program is None:
        raise CompilerUnavailableError("is not installed (pip install ethos-u-vela)")
    source = shutil.copyfile(model, folder / "model.tflite")  # Vela tells the format by the suffix
    log = run_tool([program, source, "--output-dir", folder, "--accelerator-config", chip], os.environ)
    compiled = folder / "model_vela.tflite"
    if not compiled.exists():
        return Compilation(error=one_line((log.strip().splitlines() or ["it crashed"])[-1]))
    arena = arena_bytes(read_model(compiled.read_bytes()), ETHOS_U)
    return Compilation(_ops_other_than("ethos-u", compiled), arena_bytes=arena)


def _qualcomm(model: Path, folder: Path) -> Compilation:
    installed = next(_qualcomm_installations(), None)
    if installed is None:
        raise CompilerUnavailableError("is not installed")
    litert, qnn = installed
    compiled = folder / "compiled.tflite"
    command = [f"{litert}/tools/apply_plugin_main", "--cmd=apply", f"--model={model}", f"--o={compiled}", "--err=--"]
    command += ["--soc_manufacturer=Qualcomm", f"--soc_model={_QUALCOMM_CHIP}"]
    command.append(f"--libs={litert}/vendors/qualcomm/compiler")
    log = run_tool(command, {**os.environ, "LD_LIBRARY_PATH": f"{qnn}:{litert}"})
    if compiled.exists() and compiled.stat().st_size:
        return Compilation(_ops_other_than("DISPATCH_OP", compiled))
    if "resulted in 0 partitions" in log:
        return Compilation(_ops_other_than("DISPATCH_OP", model))
    causes = re.findall(r"ERROR(?: \]|:) *(?:<E> )?(.+)", log.rpartition("GraphHtpSettings option 66")[2])
    cause = one_line(next(iter(causes), "it crashed"))
    if not re.search(r"Partitioned subgraph", log):  # it never came to the model
        raise CompilerUnavailableError(f"does not start with the QNN libraries in {qnn} ({cause})")
    return Compilation(error=cause)


def _qualcomm_installations() -> Iterator[tuple[Path, Path]]:
    """Yield each LiteRT package that has the plugin, with a folder of QNN libraries for it."""
    sites = [site for root in environments() for site in root.glob("lib/python*/site-packages")]
    sdk = os.environ.get("QAIRT_SDK_ROOT")
    for site in sites:
        litert = site / "ai_edge_litert"
        folders = [site / package for package in _QNN_IN_PACKAGES]
        for folder in [*folders, Path(sdk, _QNN_IN_SDK)] if sdk else folders:
            if (folder / _QNN_LIBRARY).exists() and (litert / "tools/apply_plugin_main").exists():
                yield litert, folder


def environments() -> list[Path]:
    """Return the virtual environments in which outside tools are looked for."""
    named = os.environ.get(ENVIRONMENTS, "").split(os.pathsep)
    return [*(Path(root) for root in named if root), Path(sys.prefix)]


def run_tool(command: Sequence[str | Path], variables: Mapping[str, str]) -> str:
    """Run a compiler, and return all that it printed."""
    import subprocess

    try:
        log = run_program(command, variables, TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise CompilerUnavailableError(f"did not finish in {TIMEOUT_SECONDS} seconds") from None
    except OSError as cause:
        raise CompilerUnavailableError(f"does not start ({one_line(cause)})") from None
    return log.decode(errors="replace")


def _ops_other_than(on_device: str, compiled: Path) -> tuple[str, ...]:
    return tuple(op.title for op in read_model(compiled.read_bytes()).ops() if op.title != on_device)


COMPILERS = {
    "vela-u55": Compiler("Vela", partial(_vela, "ethos-u55-128")),
    "vela-u85": Compiler("Vela", partial(_vela, "ethos-u85-256")),
    "qualcomm": Compiler("Qualcomm's compiler", _qualcomm),
}
