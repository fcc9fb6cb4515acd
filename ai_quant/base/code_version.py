"""Which code is running, so that work which is resumed or spread over machines is all done by the same."""

import functools
import hashlib
from pathlib import Path


@functools.cache
def code_version() -> str:
    """Return a digest of the package's source, which also tells apart two checkouts that claim one release."""
    package = Path(__file__).parents[1]
    # The tables of targets decide results as code does. Built-in recipes are in the key of each job that uses them.
    files = (*package.rglob("*.py"), *package.rglob("targets/**/*.json"))
    digest = hashlib.sha256()
    for name in sorted(file.relative_to(package).as_posix() for file in files):
        digest.update(name.encode() + (package / name).read_bytes())
    return digest.hexdigest()[:12]
