"""Ways to fold one sample's extremes into a tensor's statistics, at the path that litert-quantizer has for them."""

from ai_quant.pipeline.calibration import hessians
from ai_quant.pipeline.calibration.qsv_updates import Qsv, QsvUpdate, min_max_update, moving_average_update

__all__ = [
    "Qsv",
    "QsvUpdate",
    "gptq_and_moving_average_update",
    "min_max_update",
    "moving_average_update",
    "oscar_and_moving_average_update",
]


def gptq_and_moving_average_update(qsv: Qsv, new_qsv: Qsv) -> Qsv:
    """Blend the extremes as `moving_average_update` does, and average the second moments by their samples."""
    moments = hessians.merged({"": qsv}, {"": new_qsv})[""]
    extremes = {key: value for key, value in moving_average_update(qsv, new_qsv).items() if key in ("min", "max")}
    return {**moments, **extremes}


oscar_and_moving_average_update = gptq_and_moving_average_update
