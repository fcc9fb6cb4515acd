"""Virtual environments for tools that must never be dependencies. Their pins are in third_party/."""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.outside import PROJECT


def python_of(name: str) -> Path:
    """The interpreter of the environment for third_party/NAME.txt, built on first use.

    The variable AI_QUANT_NAME_PYTHON names an existing one instead.
    """
    if given := os.environ.get(f"AI_QUANT_{name.upper()}_PYTHON"):
        return Path(given)
    folder, pins = PROJECT / f".venv-{name}", PROJECT / "third_party" / f"{name}.txt"
    python, installed = folder / "bin" / "python", folder / "installed.txt"
    if not installed.exists() or installed.read_text() != pins.read_text():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", pins], check=True, stdout=sys.stderr)
        installed.write_text(pins.read_text())
    return python


def keep_bytecode(folder: Path, *projects: Path) -> None:
    """Have child processes keep their bytecode, as installed packages do, and compile that of these checkouts."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = str(folder.absolute())
    for project in projects:
        subprocess.run([sys.executable, "-m", "compileall", "-q", project / "ai_quant"], check=True)
        subprocess.run([sys.executable, "-c", "from ai_quant import quantize"], cwd=project, check=True)


def vulkan_folder() -> Path:
    """The place of Mesa's software Vulkan driver. The variable AI_QUANT_VULKAN names another."""
    return Path(os.environ.get("AI_QUANT_VULKAN", PROJECT / ".venv-vulkan"))


def vulkan_driver() -> Path:
    """The folder with that driver, installed from conda-forge on first use. Debian's is too old for WebGPU."""
    folder = vulkan_folder()
    if not (folder / "share/vulkan").is_dir():
        command = ["micromamba", "create", "-y", "-q", "-p", str(folder), "-c", "conda-forge"]
        subprocess.run([*command, "mesa-lavapipe", "libvulkan-loader"], check=True, stdout=sys.stderr)
    return folder
