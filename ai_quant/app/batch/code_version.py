"""Which code a batch runs on."""

import functools
import hashlib
from pathlib import Path

import ai_quant


@functools.cache
def code_version() -> str:
    """Return the release and a digest of its source, which also tells apart two checkouts that claim one release."""
    package = Path(ai_quant.__file__).parent
    # The tables of targets decide results as code does. Built-in recipes are in the key of each job that uses them.
    files = (*package.rglob("*.py"), *package.rglob("targets/**/*.json"))
    digest = hashlib.sha256()
    for name in sorted(file.relative_to(package).as_posix() for file in files):
        digest.update(name.encode() + (package / name).read_bytes())
    return f"{ai_quant.__version__}+{digest.hexdigest()[:12]}"
