"""Plots as inline SVG. Their text and grid lines take the colour of the page, so one drawing suits light and dark."""

import contextlib
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ai_quant.base import text

BLUE, ORANGE, GREY = "#3d87d8", "#e0712c", "#8a919c"  # each stands out on white and on black
_DARK_ORANGE = "#bd5414"  # behind white text
_INK = "#010203"  # stands for the page's text colour
_WIDE, _NARROW, _SMALL = (9.2, 2.9), (4.0, 2.9), (4.0, 2.0)  # inches
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ai_quant",
    "font.size": 9,
    "font.family": "DejaVu Sans",
    "text.parse_math": False,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), _INK),
    **dict.fromkeys(("axes.edgecolor", "xtick.color", "ytick.color", "grid.color"), GREY),
    **{f"axes.spines.{side}": False for side in ("top", "right", "left")},
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "ytick.left": False,
    "legend.frameon": False,
}


class Axis(NamedTuple):
    """A cost that quality is plotted against."""

    label: str
    limit_label: str
    is_bytes: bool = True


FILE_SIZE = Axis("file size", "size limit")


def frontier_svg(
    points: Sequence[tuple[float, float]],
    chosen: tuple[float, float],
    quality_label: str,
    limit: float | None = None,
    floor: float | None = None,
    cost: Axis = FILE_SIZE,
) -> str:
    """Plot a cost against quality, for the candidates of a search and the one that it chose."""

    def draw(axes: Any) -> None:
        if points:
            axes.plot(*zip(*sorted(points), strict=True), "o-", color=BLUE, markersize=3.5, label="candidates")
        axes.plot(*chosen, "o", color=ORANGE, markersize=9, label="chosen")
        if limit is not None:
            axes.axvline(limit, color=GREY, linestyle="--", linewidth=1, label=cost.limit_label)
        if floor is not None:
            axes.axhline(floor, color=GREY, linestyle=":", linewidth=1.4, label="quality floor")
        axes.locator_params(axis="x", nbins=4)
        if cost.is_bytes:
            axes.xaxis.set_major_formatter(lambda count, _: _size(count))
        axes.set(xlabel=cost.label, ylabel=quality_label)

    return _for_any_width(draw, f"{cost.label[:1].upper()}{cost.label[1:]} against {quality_label}")


def error_svg(places: Sequence[int], total: Sequence[float], own: Sequence[float], marks: Mapping[int, int]) -> str:
    """Plot SNRs along a graph. `own` is NaN where unknown, and `marks` numbers some of the layers, by index."""
    # A layer that adds no error is at the limit of 100 dB, which would flatten the rest.
    shown = [value for value in (*total, *own) if value < 80]
    top = min(max(shown, default=70) + 6, 80)

    def draw(axes: Any) -> None:
        dot = 3.5 if len(places) < 200 else 1.5
        axes.plot(places, np.minimum(total, top), color=BLUE, linewidth=1.6, label="all error so far")
        axes.plot(places, np.minimum(own, top), "o", color=ORANGE, markersize=dot, mew=0, label="the layer's own")
        for index, rank in marks.items():
            spot = places[index], min(own[index], top)
            axes.plot(*spot, "o", color=_DARK_ORANGE, markersize=12, zorder=50 - 2 * rank, clip_on=False)
            style = {"ha": "center", "va": "center_baseline", "weight": "bold", "color": "white", "size": 8}
            axes.text(*spot, str(rank), zorder=51 - 2 * rank, **style)
        low = min([*shown, top - 10])
        axes.set(xlabel="op, in running order", ylabel="SNR (dB)", ylim=(low - (top - low) / 14, top + 1))
        axes.xaxis.get_major_locator().set_params(integer=True)

    return _for_any_width(draw, "Signal-to-noise ratio along the graph")


def ranges_svg(ranges: Sequence[tuple[float, float]]) -> str:
    """Plot the lowest and the highest value of each tensor."""
    # Masks reach float32's limits, and would leave no room for the others.
    lows, highs = np.clip(np.array(ranges).reshape(-1, 2), -1e6, 1e6).T

    def draw(axes: Any) -> None:
        edges = np.arange(len(lows) + 1) - 0.5
        axes.stairs(highs, edges, baseline=lows, fill=True, color=BLUE, alpha=0.75, label="lowest to highest value")
        axes.use_sticky_edges = False
        axes.set_yscale("symlog", linthresh=1)
        axes.yaxis.set_major_formatter(lambda value, _: f"{value:g}")
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.set(xlabel="tensor")

    return _for_any_width(draw, "The range of each tensor")


def histogram_svg(span: Sequence[float], counts: Sequence[int], chosen: Sequence[float] | None) -> str:
    """Plot a tensor's float values in even bins over `span`, and the range that its integers cover."""
    with _figure(_SMALL) as axes:
        edges = np.linspace(span[0], span[1], len(counts) + 1)
        axes.stairs(np.maximum(counts, 0.5), edges, baseline=0.5, fill=True, color=BLUE, label="float values")
        if chosen:
            axes.axvspan(*chosen, color=ORANGE, alpha=0.13, linewidth=0, zorder=0, label="chosen range")
            for end in chosen:
                axes.axvline(end, color=ORANGE, linewidth=1.2)
        axes.use_sticky_edges = False
        axes.set(yscale="log", ylim=(0.5, 2 * max(*counts, 5)))
        axes.minorticks_off()
        axes.locator_params(axis="x", nbins=5)
        axes.xaxis.set_major_formatter(lambda value, _: f"{value:.4g}")
        axes.yaxis.set_major_formatter(lambda count, _: f"{count:,.0f}")
        return _svg(axes, "Histogram of the float values", "aq-plot")


def _size(count: float) -> str:
    """Format a size with more digits than `text.size`, as candidates can lie close together."""
    unit = text.size(int(abs(count))).split()[1]
    return f"{count / 1000 ** ('B', 'kB', 'MB', 'GB').index(unit):.4g} {unit}"


def _for_any_width(draw: Callable[[Any], None], description: str) -> str:
    """Draw a plot wide and narrow, for the style sheet to pick one. A wide one cannot be read on a phone."""
    drawings = []
    for inches, css_class in ((_WIDE, "aq-plot aq-wide"), (_NARROW, "aq-plot aq-narrow")):
        with _figure(inches) as axes:
            draw(axes)
            drawings.append(_svg(axes, description, css_class))
    return "".join(drawings)


@contextlib.contextmanager
def _figure(inches: tuple[float, float]) -> Iterator[Any]:
    # Without pyplot, no window opens and a notebook shows no second copy.
    import matplotlib.style
    from matplotlib.figure import Figure

    with matplotlib.style.context(["default", _STYLE]):
        yield Figure(inches, layout="constrained").add_subplot()


def _svg(axes: Any, description: str, css_class: str) -> str:
    from markupsafe import escape

    columns = 4 if axes.figure.get_figwidth() > _NARROW[0] else 2
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, borderpad=0, borderaxespad=0.3)
    stream = io.StringIO()
    axes.figure.savefig(stream, format="svg", transparent=True)
    drawing = stream.getvalue()
    box = re.findall(r'viewBox="[^"]*"', drawing)[0]
    # The style sheet that matplotlib writes would apply to the whole page.
    body = re.sub(r'<style.*?</style>|(?<=<g) id="[^"]*"', "", drawing.partition("</metadata>")[2], flags=re.DOTALL)
    body = re.sub(r"( -?\d+\.\d\d)\d+(?=\s)", r"\1", body)  # two decimals are finer than a pixel
    body = re.sub(r"\s+", " ", body)
    body = body.replace(_INK, "currentColor")
    return f'<svg class="{css_class}" role="img" aria-label="{escape(description)}" {box}>{body}'
