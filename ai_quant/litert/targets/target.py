"""Targets: what the devices and the runtimes that must run a model take."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ai_quant.litert.ops.kernel import Kernel
from ai_quant.litert.targets.latency import CostModel, host_cpu
from ai_quant.litert.targets.limits import Limits
from ai_quant.litert.targets.micro.op_memory import ETHOS_U, KERNEL_LIBRARIES
from ai_quant.litert.targets.rules import Effect, Refusal, Rule, by_kind
from ai_quant.litert.targets.runtimes import Release, refusals_since

REWRITE_MODES = ("large", "all", "off")
_NO_LIMITS = Limits()
# For what some release gets wrong. These keep an op's kernel, and so are written even where no runtime is named.
RELEASE_WORKAROUNDS = ("float16_bias", "split_scales", "separate_activation", "dense_on_rows", "join_batches")
_RUNTIME_WORKAROUNDS = (*RELEASE_WORKAROUNDS, "dequantize_weights", "requantize_through_float")


@dataclass(frozen=True)
class Device:
    """A runtime or an accelerator, as one target file describes it."""

    name: str = "cpu"
    description: str = field(default="", compare=False)
    defaults: Limits = _NO_LIMITS
    ops: Mapping[str, Limits | None] = field(default_factory=dict)  # None for an op that it lacks
    takes_unlisted_ops: bool = True
    rules: tuple[Rule, ...] = ()
    integer_only: bool = False
    static_shapes: bool = False
    all_delegated: bool = False  # the check must find no op that XNNPACK leaves
    adjust_convolutions: bool = False
    cpu_fallback: bool = False  # an op that it does not take runs on the CPU, which is no error
    one_partition: bool = False  # it runs only the largest run of ops that it takes, and the CPU all others
    rewrites: str = "large"
    workarounds: tuple[str, ...] = ()
    compiler: str | None = None  # a key of `compilers.COMPILERS`
    arena: str | None = None  # if it runs TFLite Micro: the library of kernels that sizes its tensor arena
    shares_constants: bool = field(default=False, compare=False)  # among ops and signatures, as under LiteRT-LM

    @cached_property
    def is_open(self) -> bool:
        """Whether the device accepts every op."""
        is_limited = self.ops or self.rules or self.defaults != _NO_LIMITS or self.integer_only or self.static_shapes
        return self.takes_unlisted_ops and not is_limited

    @property
    def runs_on_xnnpack(self) -> bool:
        """Whether XNNPACK's speed counts: it does for a device that takes floats and XNNPACK's rewrites."""
        return not self.integer_only and self.rewrites != "off"

    def limits(self, kind: str) -> Limits | None:
        """Return the limits on a kind of op or a named custom op, or None if the device does not have it."""
        return self.ops.get(kind, self.defaults if self.takes_unlisted_ops else None)

    def refusals(self, kernel: Kernel) -> list[Refusal]:
        """Return every reason why the device does not run `kernel` as it is."""
        lacking = Effect.CPU if self.cpu_fallback else Effect.REFUSED
        found = [Refusal(lacking, why, self.name) for why in self._breaches(kernel)]
        anywhere: list[Refusal] = []
        for rule in self._rules.get(kernel.kind, ()):
            if rule.matches(kernel):
                (anywhere if rule.even_on_cpu else found).append(Refusal(rule.effect or lacking, rule.why, self.name))
        # What the device would get wrong does not matter for an op that it leaves to the CPU.
        return anywhere + ([refusal for refusal in found if refusal.effect is Effect.CPU] or found)

    @cached_property
    def _rules(self) -> Mapping[str, list[Rule]]:
        return by_kind(rule for rule in self.rules if rule.shared in (None, self.shares_constants))

    def _breaches(self, kernel: Kernel) -> Iterator[str]:
        limits = self.limits(kernel.kind)
        if limits is None:
            yield "the target does not have this op"
            return
        yield from limits.breaches(kernel)
        if self.static_shapes and kernel.has_dynamic_shape:
            yield "its shape is only known at run time"


@dataclass(frozen=True)
class Target:
    """The devices that must each run one file, and the oldest runtime that must."""

    devices: tuple[Device, ...] = (Device(),)
    given: Any = None  # as a recipe would name it; None if the user named no target
    runtime: Release | None = field(default=None, compare=False)  # the setting of that name, which compares it
    predecessors: tuple[Device, ...] = field(default=(), compare=False)  # what that runtime has for its devices

    def sharing_constants(self) -> "Target":
        return replace(self, devices=tuple(replace(device, shares_constants=True) for device in self.devices))

    @property
    def name(self) -> str:
        names = ",".join(device.name for device in self.devices)
        return f"{names} on {self.runtime}" if self.runtime else names

    @property
    def all_devices(self) -> tuple[Device, ...]:
        return self.devices + self.predecessors

    @property
    def is_open(self) -> bool:
        """Whether the target accepts every op, so that nothing needs checking."""
        return self.runtime is None and all(device.is_open for device in self.devices)

    @property
    def integer_only(self) -> bool:
        return any(device.integer_only for device in self.devices)

    @property
    def arena(self) -> str | None:
        """The library of kernels to size a tensor arena for, if some device runs TFLite Micro."""
        return max((device.arena for device in self.devices if device.arena), key=KERNEL_LIBRARIES.index, default=None)

    @property
    def is_micro(self) -> bool:
        """Whether only TFLite Micro reads the file, and as it is: no compiler rewrites it first."""
        return all(device.arena not in (None, ETHOS_U) for device in self.devices)

    @property
    def has_integer_ports(self) -> bool:
        """Whether a search gives the model integer inputs and outputs. In an arena, float ones can be the peak."""
        return self.integer_only or self.is_micro

    @property
    def all_delegated(self) -> bool:
        return any(device.all_delegated for device in self.devices)

    @property
    def adjust_convolutions(self) -> bool:
        return any(device.adjust_convolutions for device in self.devices)

    @property
    def rewrites(self) -> str:
        """The most that any device wants of XNNPACK's rewrites."""
        return max((device.rewrites for device in self.devices), key=("off", "large", "all").index)

    @property
    def workarounds(self) -> tuple[str, ...]:
        """The rewrites that may stand for an op that a device does not take, in the order in which they are tried."""
        names = [name for device in self.all_devices for name in device.workarounds]
        return tuple(dict.fromkeys((*names, *(_RUNTIME_WORKAROUNDS if self.runtime else ()))))

    @property
    def meets_xnnpack(self) -> bool:
        """Whether LiteRT's CPU kernels may run some of the model, if only what an accelerator leaves."""
        return any(device.runs_on_xnnpack or device.cpu_fallback for device in self.devices)

    @property
    def has_fast_floats(self) -> bool:
        """Whether float activations are the way to more precision. Elsewhere that is int16."""
        return not self.integer_only and all(device.runs_on_xnnpack or device.cpu_fallback for device in self.devices)

    def refusals(self, kernel: Kernel) -> list[Refusal]:
        """Return every reason why some device or runtime does not run `kernel` as it is, the worst first."""
        found = [refusal for device in self.all_devices for refusal in device.refusals(kernel)]
        if self.runtime:
            found += refusals_since(self.runtime, kernel)
        return sorted(found, key=lambda refusal: -refusal.effect)

    def why_not(self, kernel: Kernel) -> str | None:
        """Return the reason why the target cannot run `kernel`, or None if it can."""
        return next(map(self.reason, self.refusals(kernel)), None)

    def accepts(self, kernel: Kernel) -> bool:
        return self.why_not(kernel) is None

    def reason(self, refusal: Refusal) -> str:
        """Return the text of a refusal, which names its device if the target has several."""
        return refusal.why.replace("the target", refusal.device) if len(self.all_devices) > 1 else refusal.why

    def cost(self, cpu: str | None = None) -> CostModel | None:
        """Return the cost model of fused ops on this target, or None if it has none. `cpu` defaults to the host's.

        Only XNNPACK was timed.
        """
        if self.has_fast_floats and any(device.runs_on_xnnpack for device in self.devices):
            return CostModel(cpu or host_cpu())
        return None

    def to_json(self) -> Any:
        return self.given
