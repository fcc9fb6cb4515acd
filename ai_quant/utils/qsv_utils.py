"""Ways to fold one sample's extremes into a tensor's statistics, at the path that litert-quantizer has for them."""

from ai_quant.calibration.qsv_updates import Qsv, QsvUpdate, min_max_update, moving_average_update

__all__ = ["Qsv", "QsvUpdate", "min_max_update", "moving_average_update"]
