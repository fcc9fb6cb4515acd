"""Read the settings that an earlier release stored in a recipe or a job file as those of today."""

from collections.abc import Mapping
from typing import Any

RETIRED_KEYS = ("gradient_steps",)
_SUCCESSORS = {"gradient": ["rounding", "bias"]}  # of recovery steps


def migrated(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return stored settings without retired keys, and with each retired recovery step replaced by its successors."""
    current = {key: value for key, value in values.items() if key not in RETIRED_KEYS}
    recovery = current.get("recovery")
    steps = [recovery] if isinstance(recovery, str) else recovery
    if isinstance(steps, list) and any(str(step).lower() in _SUCCESSORS for step in steps):
        current["recovery"] = [new for step in steps for new in _SUCCESSORS.get(str(step).lower(), [step])]
    return current
