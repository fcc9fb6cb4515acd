"""The former home of these names, until their users import them from `worker` and `limits`."""

from ai_quant.runtime.limits import run_seconds
from ai_quant.runtime.worker import Crash, can_fork, in_child

CAN_FORK = can_fork()
__all__ = ["CAN_FORK", "Crash", "in_child", "run_seconds"]
