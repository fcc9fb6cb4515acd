"""A sign that samples are not what the model expects."""

from typing import NamedTuple

IF_RIGHT = "or if they are right, pass --trust-data (trust_data=True)"


class Doubt(NamedTuple):
    """What looks wrong, and the fix. Samples that are surely wrong are refused, and others get a warning."""

    message: str
    is_sure: bool = False
