"""Releases of TFLite and LiteRT: the op versions that each has, and the forms that it gets wrong."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ai_quant.base.fields import Fields, shown
from ai_quant.base.jsonc import read_packaged_json
from ai_quant.errors import RecipeError
from ai_quant.litert.ops.kernel import Kernel
from ai_quant.litert.targets.rules import Effect, Refusal, Rule, parse_rule

Version = tuple[int, ...]  # a third number stands only where a patch release matters
_FOLDER = Path(__file__).parent / "releases"
_VERSION = r"\s*(?:(tflite|tf|tensorflow|litert)[ _-]?)?v?([12])\.([0-9]{1,2})(?:\.([0-9]{1,2}))?\s*"
_FIRST_TFLITE = (1, 5)
_LAST_TFLITE = (2, 22)
_NEXT_TFLITE = (2, 23)  # what a file's metadata says if only a later LiteRT runs it
_BARE_TFLITE_FROM = (2, 10)  # the two series overlap, and a lower number with no name is LiteRT's
# For each LiteRT release, the last TFLite release that is older and whose op versions it has.
_LITERT: dict[Version, Version] = {
    (1, 0): (2, 18),
    **dict.fromkeys([(1, 1), (1, 2), (1, 3), (1, 4)], (2, 19)),
    **dict.fromkeys([(2, 0), (2, 1)], (2, 20)),
    (2, 1, 3): (2, 21),
    **dict.fromkeys([(2, 2), (2, 3), (2, 4)], (2, 22)),
}


class Release(NamedTuple):
    """A release of either series. Releases sort by age."""

    op_versions: Version  # the TFLite number whose op versions it has
    litert: Version  # (0, 0) for a release of TFLite

    @classmethod
    def of(cls, version: Version, is_litert: bool) -> "Release":
        if not is_litert:
            return cls(version, (0, 0))
        return cls(_LITERT[max(known for known in _LITERT if known <= version)], version)

    def __str__(self) -> str:
        return _named("LiteRT", self.litert) if self.is_litert else _named("TFLite", self.op_versions)

    def to_json(self) -> str:
        return str(self).lower().replace(" ", "-")

    @property
    def is_litert(self) -> bool:
        return self.litert != (0, 0)

    @property
    def first_tflite(self) -> Version:
        """The first TFLite number that is no older than this release."""
        major, minor = self.op_versions
        return (major, minor + 1) if self.is_litert else self.op_versions

    def first_of_each_series(self) -> str:
        """Name the first TFLite and the first LiteRT release that are no older than this one."""
        if self >= UNKNOWN:
            return "a runtime newer than any known release"
        later = (Release.of(version, True) for version in _LITERT)
        litert = self if self.is_litert else next((release for release in later if release >= self), self)
        if self.first_tflite > _LAST_TFLITE:
            return str(litert)
        return f"{_named('TFLite', self.first_tflite)} or {litert}"


OLDEST_TRIED = Release.of((2, 14), False)  # faults of older releases are not known
UNKNOWN = Release.of((*max(_LITERT), 99), True)  # after every known release, and before the next


@dataclass(frozen=True)
class Fault:
    """A form that the releases from `first`, and before `fixed`, get wrong or refuse."""

    rule: Rule
    first: Release | None  # None if all older ones do
    fixed: Release

    @property
    def effect(self) -> Effect:
        return self.rule.effect or Effect.FAILS

    @property
    def why(self) -> str:
        """What goes wrong, and on which releases."""
        start = f"from {self.first} until " if self.first else ""
        return f"{self.rule.why}, {start}" + (
            "in every known release" if self.fixed == UNKNOWN else f"before {self.fixed}"
        )


def parse_release(fields: Fields, key: str, _: Path | None = None) -> Release:
    """Read a release such as "2.14", "1.2" or "tflite-2.8"."""
    given = fields.get(key)
    fix = 'give a TFLite release such as "2.14", or a LiteRT release such as "1.2"'
    if isinstance(given, float):
        fix = "put it in quotes, since as a number 2.10 is 2.1"
    found = re.fullmatch(_VERSION, given, re.IGNORECASE) if isinstance(given, str) else None
    if found:
        version = int(found[2]), int(found[3])
        patched = (*version, int(found[4] or 0))
        is_litert = found[1].lower() == "litert" if found[1] else version < _BARE_TFLITE_FROM
        if is_litert and (version in _LITERT or version > max(_LITERT)):
            return Release.of(max([version, *(known for known in _LITERT if known <= patched)]), True)
        if not is_litert and _FIRST_TFLITE <= version <= _NEXT_TFLITE:
            return Release.of(version, False)
    raise RecipeError(f"{fields.where(key)}: {shown(given)} is not a known release; {fix}")


def introduced_in(kind: str, version: int | None) -> Release | None:
    """Return the first release with this version of an op, or None if no list has the op."""
    releases = _op_versions().get(kind)
    if releases is None or version is None:
        return None
    return UNKNOWN if max(version, 1) > len(releases) else releases[max(version, 1) - 1]


def faults_of(kernel: Kernel) -> list[Fault]:
    return [fault for fault in _faults().get(kernel.kind, ()) if fault.rule.matches(kernel)]


def refusals_since(oldest: Release, kernel: Kernel) -> Iterator[Refusal]:
    """Yield what keeps `oldest`, or any later release, from running the kernel correctly."""
    needed = introduced_in(kernel.kind, kernel.version)
    if needed and needed > oldest:
        why = f"its version {kernel.version} needs {needed.first_of_each_series()}"
        yield Refusal(Effect.FAILS, why, str(oldest))
    for fault in faults_of(kernel):
        if oldest < fault.fixed:
            yield Refusal(fault.effect, fault.why, str(oldest))


def _named(series: str, version: Version) -> str:
    return f"{series} {'.'.join(map(str, version))}"


@functools.cache
def _op_versions() -> dict[str, list[Release]]:
    def release(text: str) -> Release:
        series, _, numbers = text.rpartition("-")
        return Release.of(tuple(map(int, numbers.split("."))), series == "litert")

    listed = read_packaged_json(_FOLDER / "op_versions.json")["ops"]
    return {kind: [release(text) for text in releases.split()] for kind, releases in listed.items()}


@functools.cache
def _faults() -> dict[str, list[Fault]]:
    faults: dict[str, list[Fault]] = {}
    for entry in read_packaged_json(_FOLDER / "faults.json")["faults"]:
        fields = Fields(entry, "faults.json")
        first = parse_release(fields, "first") if "first" in entry else None
        fixed = parse_release(fields, "fixed") if "fixed" in entry else UNKNOWN
        fault = Fault(parse_rule(fields, "first", "fixed"), first, fixed)
        for kind in fault.rule.kinds:
            faults.setdefault(kind, []).append(fault)
    return faults
