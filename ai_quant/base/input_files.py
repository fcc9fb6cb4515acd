"""The files that a script hands to the peer's objects, call by call. No later output may replace them."""

import os
from pathlib import Path


def paths_among(*arguments: object) -> tuple[Path, ...]:
    """They are absolute, since a script may change its folder before it saves."""
    return tuple(Path(argument).absolute() for argument in arguments if isinstance(argument, str | os.PathLike))
