"""Where a model will run: the runtime that it needs, and what each device does with its ops."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ai_quant.app.report.page import Table
from ai_quant.base import text
from ai_quant.errors import listing
from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.targets.compilers import COMPILERS, Compilation
from ai_quant.litert.targets.files import builtin_device
from ai_quant.litert.targets.micro.arena import arena_bytes
from ai_quant.litert.targets.micro_runner import TITLE as MICRO
from ai_quant.litert.targets.placement import CUT_OFF, Kernels, placement, runtime_need
from ai_quant.litert.targets.rules import Effect
from ai_quant.litert.targets.runtimes import OLDEST_TRIED
from ai_quant.litert.targets.target import Device

PHONE_DEVICES = ("gpu", "qualcomm")
ALL_DEVICES = (*PHONE_DEVICES, "ethos-u", "ethos-u85", "tflite-micro", "cmsis-nn")
RULES = "rules"
_MOST_FINDINGS = 2  # in a line of text
_MEANINGS = {"gpu": " [LiteRT 2's accelerator]"}  # older runtimes have another delegate, the target tflite-gpu
_PHRASES = {
    Effect.COARSE.key: "less precise",
    Effect.CPU.key: "on the CPU",
    Effect.REFUSED.key: "does not take",
    Effect.FAILS.key: "does not load",
    Effect.WRONG.key: "WRONG results",
}


@dataclass(frozen=True)
class Finding:
    """Ops that a device or a runtime does not run as they are, for one reason."""

    effect: str  # "coarse", "cpu", "refused", "fails" or "wrong"
    why: str
    ops: dict[str, int]  # how many of each kind

    def __str__(self) -> str:
        return f"{_PHRASES[self.effect]}: {_tally(self.ops)} ({self.why})"


@dataclass(frozen=True)
class DeviceFit:
    """What one device makes of a model. Its findings come worst first."""

    device: str
    runs: bool  # it loads, and no op is known to be wrong
    cpu_ops: int
    findings: tuple[Finding, ...]
    is_target: bool = False
    checked_by: str = RULES  # or the name of the maker's compiler
    remark: str = ""  # why that compiler had no say
    arena_bytes: int | None = None  # TFLite Micro's tensor arena, on a device that runs the model in it

    @property
    def summary(self) -> str:
        """The outcome in a line, which names only what is worst if the model does not run."""
        shown = [found for found in self.findings if self.runs or found.effect != Effect.CPU.key]
        parts = [str(found) for found in shown[:_MOST_FINDINGS]]
        if len(shown) > _MOST_FINDINGS:
            parts.append(text.counted(len(shown) - _MOST_FINDINGS, "more reason"))
        if self.runs:
            parts.insert(0, "runs" if self.findings else "runs every op")
        if self.checked_by != RULES:
            parts.append(f"checked by {self.checked_by}")
        elif self.is_target:
            parts.append(f"only its rules were checked{self.remark and ', as '}{self.remark}")
        if self.arena_bytes:
            parts.append(f"needs an arena of {self.arena_bytes:,} bytes")
        return "; ".join(parts) + _MEANINGS.get(self.device, "")


@dataclass(frozen=True)
class Deployment:
    """The runtime that a model needs, and its fit for some devices."""

    runtime: str  # the first release of each series from which on it is right
    runtime_needed_by: dict[str, int]  # the kinds of the ops that no older release runs
    runtime_faults: tuple[Finding, ...]  # of older releases, which load the file; the latest first
    devices: tuple[DeviceFit, ...]

    @property
    def arena_bytes(self) -> int | None:
        """The largest tensor arena of any target, or without targets that of TFLite Micro's reference kernels."""
        fits = [fit for fit in self.devices if fit.is_target] or [f for f in self.devices if f.device == "tflite-micro"]
        return max((fit.arena_bytes for fit in fits if fit.arena_bytes), default=None)

    def rows(self) -> list[tuple[str, str]]:
        need = f"needs {self.runtime}"
        if self.runtime_needed_by:
            need += f", for {_tally(self.runtime_needed_by)}"
        if self.runtime_faults:
            need += f"; older ones may load it, and be WRONG ({self.runtime_faults[0].why})"
        return [("runtime", need), *((fit.device, fit.summary) for fit in self.devices)]

    def lines(self, only_named: bool = False) -> list[str]:
        """Return the lines for a summary. A device that is no target, and has trouble, comes with its flag."""
        hints = {fit.device: f"; for it, pass --target {fit.device}" for fit in self.devices if _needs_flag(fit)}
        named = [fit.device for fit in self.devices if fit.is_target]
        if set(named) <= set(PHONE_DEVICES) and (self.runtime_needed_by or self.runtime_faults):
            named.append("runtime")
        rows = (row for row in self.rows() if row[0] in named or not only_named)
        return [f"{name}: {outcome}{hints.get(name, '')}" for name, outcome in rows]

    def table(self) -> Table:
        return Table("Where it runs", ("on", "by its rules, unless a compiler is named"), self.rows(), wrapped=[1])


def deployment_of(
    graph: Graph,
    names: Sequence[str],
    targets: Sequence[Device] = (),
    compiled: Mapping[str, Compilation | str] | None = None,
) -> Deployment:
    """Judge a graph for its `targets`, and for the built-in devices of these names.

    `compiled` has, by the name of a target, what its compiler said or why it did not run.
    """
    kernels = Kernels(graph)
    need = runtime_need(kernels)
    release = max(need.release or OLDEST_TRIED, OLDEST_TRIED)
    causes = _kinds(need.causes) if release > OLDEST_TRIED else {}
    faults = tuple(Finding(fault.effect.key, fault.why, _kinds(ops)) for fault, ops in need.silent_faults)
    chosen = [device for device in targets if device.compiler or not device.is_open]
    others = [builtin_device(name) for name in names if all(device.name != name for device in chosen)]
    others = [replace(device, shares_constants=any(own.shares_constants for own in targets)) for device in others]
    fits = [_target_fit(kernels, device, (compiled or {}).get(device.name, "")) for device in chosen]
    fits += [_fit(device, _findings(kernels, device)) for device in others]
    fits = [_with_arena(fit, device, graph) for fit, device in zip(fits, (*chosen, *others), strict=True)]
    return Deployment(release.first_of_each_series(), causes, faults, tuple(fits))


def warnings_on(deployment: Deployment) -> Iterator[str]:
    """Yield a warning for each target that leaves ops on the CPU."""
    for fit in deployment.devices:
        if fit.is_target and fit.cpu_ops:
            left = listing((f"{_tally(found.ops)} ({found.why})" for found in fit.findings), 3)
            yield f"{fit.device} leaves {text.counted(fit.cpu_ops, 'op')} on the CPU: {left}"


def _findings(kernels: Kernels, device: Device) -> list[Finding]:
    groups: dict[tuple[Effect, str], list[Op]] = {}
    for op, refusal in placement(kernels, device).items():
        groups.setdefault((refusal.effect, refusal.why.replace("the target", "it")), []).append(op)
    ranked = sorted(groups, key=lambda key: (-key[0], key[1] == CUT_OFF, -len(groups[key])))
    return [Finding(effect.key, why, _kinds(groups[effect, why])) for effect, why in ranked]


def _target_fit(kernels: Kernels, device: Device, compiled: Compilation | str) -> DeviceFit:
    """Return the fit for a target. Where its compiler ran, that says which ops are on the CPU."""
    findings = _findings(kernels, device)
    if isinstance(compiled, str):
        return _fit(device, findings, True, RULES, compiled)
    title = COMPILERS[device.compiler].title if device.compiler else MICRO
    findings = [found for found in findings if found.effect != Effect.CPU.key]
    if compiled.left_out:
        findings.append(Finding(Effect.CPU.key, f"{title} left them out", dict(Counter(compiled.left_out))))
    return replace(_fit(device, findings, True, title), arena_bytes=compiled.arena_bytes)


def _with_arena(fit: DeviceFit, device: Device, graph: Graph) -> DeviceFit:
    """Return the fit with an estimate of its arena, unless a tool has given the true one."""
    if fit.arena_bytes or not (fit.runs and device.arena):
        return fit
    return replace(fit, arena_bytes=arena_bytes(graph, device.arena))


def _fit(
    device: Device, findings: list[Finding], is_target: bool = False, checked_by: str = RULES, remark: str = ""
) -> DeviceFit:
    runs = all(found.effect in (Effect.COARSE.key, Effect.CPU.key) for found in findings)
    cpu_ops = sum(sum(found.ops.values()) for found in findings if found.effect == Effect.CPU.key)
    return DeviceFit(device.name, runs, cpu_ops, tuple(findings), is_target, checked_by, remark)


def _needs_flag(fit: DeviceFit) -> bool:
    """Tell whether naming the device may help. It does not where the model fails whichever ops the device takes."""
    if fit.is_target or fit.runs:
        return False
    beyond_help = {rule.why for rule in builtin_device(fit.device).rules if rule.even_on_cpu}
    return not any(found.why in beyond_help for found in fit.findings)


def _kinds(ops: Iterable[Op]) -> dict[str, int]:
    return dict(Counter(op.title for op in ops).most_common())


def _tally(kinds: Mapping[str, int]) -> str:
    return listing((f"{count} {kind}" for kind, count in kinds.items()), 3)
