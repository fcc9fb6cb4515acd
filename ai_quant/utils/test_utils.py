"""The helpers of litert-quantizer's `test_utils` that its examples use."""

import inspect
import os


def get_path_to_datafile(path: str) -> str:
    """Return the place of a path that is relative to the calling file."""
    return os.path.normpath(os.path.join(os.path.dirname(inspect.stack()[1].filename), path))
