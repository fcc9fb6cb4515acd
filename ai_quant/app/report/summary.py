"""A report as text: the few lines that most users read, and all of them."""

from collections.abc import Sequence

from ai_quant.app.report.facts import Facts
from ai_quant.app.report.inspection import port_names
from ai_quant.app.report.weight_groups import group_lines
from ai_quant.base import text
from ai_quant.errors import listing
from ai_quant.evaluation.check import VERIFIED
from ai_quant.evaluation.tasks.loss import TRANSCRIPT
from ai_quant.evaluation.tasks.task import task_lines
from ai_quant.language.chat import PROMPT

MOST_LINES = 7  # the command adds one, for the file that it wrote
_MOST_PORTS = 2


def brief(report: Facts, own: Sequence[str] = ()) -> str:
    """Return what matters most, with a caller's `own` lines. It names only the devices that the user did."""
    explanation, deployment = report.explanation, report.deployment
    hint = "; -v tells why not all" if explanation.left_alone() else ""
    counts = f"{explanation.counted_ops}{hint}"
    lines = [
        *_opening(report),
        *own,
        *task_lines({title: task for title, task in report.tasks.items() if task.kind == TRANSCRIPT})[:1],
        *([_check(report)] if report.check.status != VERIFIED else []),
        *chat_lines(report),
        *([". ".join(deployment.lines(only_named=True))] if deployment else []),
        _ports_in_short(report),
        counts,
        *explanation.highlights,
    ]
    lines = [line for line in lines if line]
    if len(lines) > MOST_LINES and explanation.highlights:  # which say more than the counts
        lines.remove(counts)
    lines.append(_snrs(report, without=report.verdict.output_in_db))
    return text.paragraph([line for line in lines if line][:MOST_LINES])


def details(report: Facts, own: Sequence[str] = ()) -> str:
    outside = report.check.outside_xnnpack
    lines = [
        *_opening(report),
        *own,
        *report.explanation.summary(),
        *group_lines(report.explanation.weight_groups),
        _check(report),
        report.language.reach() if report.language else "",
        *chat_lines(report),
        f"XNNPACK does not accelerate {text.tally(outside)}" if outside else "",
        _snrs(report),
        *(report.deployment.lines() if report.deployment else []),
        *task_lines(report.tasks),
        *_ports(report),
    ]
    return text.paragraph([line for line in lines if line])


def chat_lines(report: Facts) -> list[str]:
    reply = report.check.reply
    return [] if reply is None else [f'LiteRT-LM loads it, and to "{PROMPT}" it replies "{reply}"']


def _opening(report: Facts) -> list[str]:
    sizes = f"{text.size(report.float_bytes)} -> {text.size(report.quantized_bytes)}"
    share = report.quantized_bytes / report.float_bytes
    model = f"{report.model}, {report.explanation.recipe}: {sizes} ({share:.0%})"
    return [str(report.verdict), model, str(report.kv_cache or "")]


def _check(report: Facts) -> str:
    return f"{report.check.status}: {report.check.detail}"


def _snrs(report: Facts, without: str | None = None) -> str:
    snrs = {name: snr for name, snr in report.output_snr_db.items() if name != without}
    worst_first = listing(f"{snrs[name]:.1f} dB ({name})" for name in sorted(snrs, key=snrs.__getitem__))
    return f"output SNR on {report.measured_on}: {worst_first}" if snrs else ""


def _ports(report: Facts) -> list[str]:
    ports = [port for port in report.ports if not (report.kv_cache and port.name in report.kv_cache.ports)]
    named = zip(ports, port_names(ports), strict=True)
    return [f'{port.side} "{name}" is {port.dtype}: {port.conversion}' for port, name in named if port.conversion]


def _ports_in_short(report: Facts) -> str:
    ports = _ports(report)
    more = len(ports) - _MOST_PORTS
    return "; ".join(ports[:_MOST_PORTS] + [f"-v has {text.counted(more, 'more port')}"] * (more > 0))
