"""Calibration statistics in a notebook."""

from collections.abc import Mapping

from ai_quant.app.report.page import Panel, Table
from ai_quant.app.report.plots import ranges_svg
from ai_quant.base import text


def ranges_html(ranges: Mapping[str, tuple[float, float]], sample_count: int) -> str:
    rows = [(place, label, f"{low:.4g}", f"{high:.4g}") for place, (label, (low, high)) in enumerate(ranges.items())]
    return Panel(
        "Calibration statistics",
        [f"The ranges of {text.counted(len(ranges), 'tensor')} over {text.counted(sample_count, 'sample')}."],
        [ranges_svg(list(ranges.values()))] if ranges else [],
        [Table("Ranges", ("#", "tensor", "lowest", "highest"), rows, wrapped=[1])],
    ).fragment()
