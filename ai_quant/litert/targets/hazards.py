"""`Hazards`: what places that the user did not name get wrong, and the safe forms that avoid it."""

from dataclasses import dataclass

from ai_quant.litert.ops.kernel import Kernel
from ai_quant.litert.targets.files import builtin_device
from ai_quant.litert.targets.rules import Effect, Refusal
from ai_quant.litert.targets.runtimes import faults_of
from ai_quant.litert.targets.target import RELEASE_WORKAROUNDS, Target

# These slow the CPU down, so a search takes another precision before it takes them.
COSTLY_FORMS = ("split_groups", "repeat_channels", "unpack_as_image")
# These cost time too, and mend only what the GPU gets wrong in the float model as well.
_ONLY_IF_ASKED = ("copy_input", "crop_valid")


@dataclass(frozen=True)
class Hazards:
    """The forms that a release computes wrongly, and those that the GPU computes wrongly or does not load."""

    on_releases: bool
    on_gpu: bool

    @classmethod
    def beside(cls, target: Target, is_for_export: bool = False) -> "Hazards":
        """Return the hazards that are left to avoid, as the target names neither a runtime nor its devices."""
        return cls(target.runtime is None and target.meets_xnnpack, target.given is None and not is_for_export)

    @property
    def safe_forms(self) -> tuple[str, ...]:
        """The workarounds to try, in order."""
        for_gpu = [name for name in builtin_device("gpu").workarounds if self.on_gpu and name not in _ONLY_IF_ASKED]
        return tuple(dict.fromkeys((*for_gpu, *(RELEASE_WORKAROUNDS if self.on_releases else ()))))

    def refusals(self, kernel: Kernel) -> list[Refusal]:
        found = []
        if self.on_releases:
            faults = (fault for fault in faults_of(kernel) if fault.effect is Effect.WRONG)
            found += [Refusal(fault.effect, fault.why, "older runtimes") for fault in faults]
        if self.on_gpu:
            found += [refusal for refusal in builtin_device("gpu").refusals(kernel) if refusal.effect.is_fatal]
        return found
