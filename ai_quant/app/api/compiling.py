"""Ask the makers' compilers about a written model."""

from pathlib import Path

from ai_quant.base import text
from ai_quant.base.scratch import scratch_folder
from ai_quant.errors import TargetError
from ai_quant.litert.targets.compilers import COMPILERS, Compilation, CompilerUnavailableError
from ai_quant.litert.targets.target import Target


def compile_for(target: Target, path: Path, model_name: str) -> dict[str, Compilation | str]:
    """Return, by device, what its compiler said or why it did not run. Raise if a compiler refuses the model."""
    results: dict[str, Compilation | str] = {}
    for device in target.devices:
        if device.compiler is None:
            continue
        compiler = COMPILERS[device.compiler]
        try:
            with scratch_folder() as folder:
                compiled = compiler.run(path, folder)
        except CompilerUnavailableError as cause:
            results[device.name] = f"{compiler.title} {cause}"
            continue
        fault = None
        if compiled.error:
            fault = f"fails on the result ({compiled.error})"
        elif compiled.left_out and not device.cpu_fallback:
            fault = f"leaves {text.tally(compiled.left_out)} on the CPU"
        if fault:
            raise TargetError(
                f"{model_name}: {compiler.title} {fault}, although the rules of {device.name} allow it, so nothing "
                f'was written; change the recipe, or pass a target file that "extends" {device.name} and so has no '
                "compiler"
            )
        results[device.name] = compiled
    return results
