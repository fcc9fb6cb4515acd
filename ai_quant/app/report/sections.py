"""What `quantize`, `explain` and `inspect` tell of a container: the whole, and each section."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from ai_quant.app.report.explanation import Explanation
from ai_quant.app.report.inspection import Inspection
from ai_quant.app.report.report import Report
from ai_quant.app.report.summary import brief
from ai_quant.base import text
from ai_quant.errors import listing
from ai_quant.evaluation.check import LOADED, UNVERIFIED, VERIFIED
from ai_quant.evaluation.verdict import worst_of
from ai_quant.litert.model.sections import MODEL, Section
from ai_quant.litert.model.source import ModelSource

KEPT = "kept as it is"
UNCHANGED = f"{KEPT}, as it has nothing to quantize"
UNJUDGED = f"{KEPT}, as text cannot judge it; to quantize it, give its model type a recipe or samples of its own"
MERGED = "now within its model"


@dataclass(frozen=True)
class SectionResult:
    """What a command made of one section of a container."""

    section: Section
    result: Any = None  # a model's `Report`, `Explanation` or `Inspection`
    note: str = ""  # why there is none

    @property
    def title(self) -> str:
        section = self.section
        model_type = f" {section.model_type}" if section.model_type else ""
        return f"section {section.index}, {section.kind}{model_type}, {text.size(section.size)}"

    def to_json(self) -> dict[str, Any]:
        section = self.section
        values = {"index": section.index, "kind": section.kind, "model_type": section.model_type}
        result = self.result and self.result.to_json()
        return values | {"bytes": section.size, "note": self.note or None, "result": result}

    def __str__(self) -> str:
        lines = [text.printable(f"{self.title}: {self.note}" if self.note else self.title)]
        if self.result:
            lines += [f"  {line}".rstrip() for line in str(self.result).split("\n")]
        return "\n".join(lines)


@dataclass(frozen=True)
class _BySection:
    """A mixin that adds the sections to a result class, whose own fields then sum the models up."""

    headline: str = field(default="", kw_only=True)
    sections: tuple[SectionResult, ...] = field(default=(), kw_only=True)
    whole: Any = field(default=None, kw_only=True, repr=False)

    def to_json(self) -> dict[str, Any]:
        return {**self.whole.to_json(), "sections": [section.to_json() for section in self.sections]}

    def __str__(self) -> str:
        return "\n".join([*map(text.printable, self.headline.split("\n")), *map(str, self.sections)])


@dataclass(frozen=True)
class ContainerReport(_BySection, Report):
    """The result of `quantize` for a container."""

    def __str__(self) -> str:
        left = (own.section.model_type for own in self.sections if own.section.kind == MODEL and not own.result)
        names = listing(name or "a model" for name in left)
        return brief(self.whole, [f"{KEPT}: {names}; -v tells why"] if names else [])

    def details(self) -> str:
        parts = (replace(own, result=own.result and own.result.details()) for own in self.sections)
        return "\n".join([*map(text.printable, self.headline.split("\n")), *map(str, parts)])


@dataclass(frozen=True)
class ContainerExplanation(_BySection, Explanation):
    """The result of `explain` for a container."""


@dataclass(frozen=True)
class ContainerInspection(_BySection, Inspection):
    """The result of `inspect` for a container."""


def section_results(
    source: ModelSource, results: Mapping[Section | None, Any], notes: Mapping[Section, str]
) -> list[SectionResult]:
    """Return each section with its result, or else with what became of it, which `notes` may tell."""
    found = []
    for section in source.container.sections:
        note = notes.get(section, f"{KEPT}, as it has no recipe" if section.kind == MODEL else KEPT)
        found.append(
            SectionResult(section, results[section]) if section in results else SectionResult(section, note=note)
        )
    return found


def report_of(source: ModelSource, size: int, sections: Sequence[SectionResult], warnings: Sequence[str]) -> Report:
    """Sum up the reports of the sections. The check of the whole is that of its least checked model."""
    reports = _results(source, sections)
    checks = [report.check for report in reports.values()]
    weakest = max(checks, key=lambda check: (VERIFIED, LOADED, UNVERIFIED).index(check.status))
    outside = tuple(kind for check in checks for kind in check.outside_xnnpack)
    verdict = worst_of(report.verdict for report in reports.values())
    worst = next(report for report in reports.values() if report.verdict is verdict)
    on_text = next((report for report in reports.values() if report.language), worst)
    snrs = {f"{key}/{name}": snr for key, report in reports.items() for name, snr in report.output_snr_db.items()}
    measured = worst if worst.output_snr_db or not snrs else next(own for own in reports.values() if own.output_snr_db)
    whole = replace(
        next(iter(reports.values())),
        model=source.name,
        float_bytes=source.size,
        quantized_bytes=size,
        explanation=_joined({key: report.explanation for key, report in reports.items()}, ()),
        check=replace(weakest, outside_xnnpack=outside, reply=on_text.check.reply),
        verdict=verdict,
        measurement=replace(measured.measurement, snr_db=snrs)
        if measured.measurement and snrs
        else measured.measurement,
        language=on_text.language,
        kv_cache=next((report.kv_cache for report in reports.values() if report.kv_cache), None),
        deployment=worst.deployment,
        ports=tuple(port for report in reports.values() for port in report.ports),
        warnings=_warnings(reports, warnings),
    )
    sizes = f"{text.size(source.size)} -> {text.size(size)} ({size / source.size:.0%})"
    headline = f"{verdict}\n{text.printable(source.name)}: {sizes}"
    return _by_section(ContainerReport, whole, headline, sections)


def explanation_of(source: ModelSource, sections: Sequence[SectionResult], warnings: Sequence[str]) -> Explanation:
    return _by_section(ContainerExplanation, _joined(_results(source, sections), warnings), _headline(source), sections)


def inspect_sections(source: ModelSource, inspect: Callable[[ModelSource], Inspection]) -> Inspection:
    container = source.container
    sections = [SectionResult(s, inspect(source.section(s)) if s.kind == MODEL else None) for s in container.sections]
    models = _results(source, sections).values()

    def summed(name: str) -> Counter[str]:
        return sum((Counter(getattr(model, name)) for model in models), Counter())

    def chained(name: str) -> tuple[Any, ...]:
        return tuple(item for model in models for item in getattr(model, name))

    by_kind = summed("bytes_by_kind")
    counted = {link.weights for link in container.links}  # with their models
    for section in container.sections:
        if section.kind != MODEL and section not in counted:
            by_kind[section.kind] += section.size
    by_kind["header and padding"] = source.size - by_kind.total()
    whole = Inspection(
        model=source.name,
        bytes=source.size,
        subgraphs=sum(model.subgraphs for model in models),
        ops=dict(summed("ops").most_common()),
        bytes_by_kind=dict((+by_kind).most_common()),
        bytes_by_op=dict(summed("bytes_by_op").most_common()),
        largest_constants=tuple(sorted(chained("largest_constants"), key=lambda constant: -constant.bytes)),
        signatures=chained("signatures"),
        ports=chained("ports"),
        weight_groups=chained("weight_groups"),
        composites=dict(summed("composites").most_common()),
        metadata=chained("metadata"),
        appended_files=chained("appended_files"),
    )
    return _by_section(ContainerInspection, whole, _headline(source), sections)


def _by_section(kind: type, whole: Any, headline: str, sections: Sequence[SectionResult]) -> Any:
    own = {item.name: getattr(whole, item.name) for item in fields(whole)}
    return kind(**own, whole=whole, headline=headline, sections=tuple(sections))


def _headline(source: ModelSource) -> str:
    count = text.counted(len(source.container.sections), "section")
    return f"{source.name}: {text.size(source.size)}, {source.container.title} of {count}"


def _results(source: ModelSource, sections: Sequence[SectionResult]) -> dict[str, Any]:
    """Return the result of each model, by the selector that names it in a path."""
    return {source.container.selector(entry.section): entry.result for entry in sections if entry.result}


def _warnings(results: Mapping[str, Any], own: Sequence[str]) -> tuple[str, ...]:
    return (*own, *(f"{key}: {warning}" for key, result in results.items() for warning in result.warnings))


def _joined(explanations: Mapping[str, Explanation], warnings: Sequence[str]) -> Explanation:
    recipes = ", ".join(dict.fromkeys(explanation.recipe for explanation in explanations.values()))
    rows = tuple(row for explanation in explanations.values() for row in explanation.ops)
    groups = tuple(group for explanation in explanations.values() for group in explanation.weight_groups)
    highlights = tuple(dict.fromkeys(line for explanation in explanations.values() for line in explanation.highlights))
    return Explanation(recipes, rows, _warnings(explanations, warnings), weight_groups=groups, highlights=highlights)
