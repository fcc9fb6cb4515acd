"""Divide the samples into those that a model is fitted to, and those that measure it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from operator import itemgetter

from ai_quant.base import text
from ai_quant.data.augmentation import augmented, can_crop
from ai_quant.data.samples import Samples
from ai_quant.data.splices import can_splice, spliced
from ai_quant.data.subset import Placed, spread_subsets
from ai_quant.litert.model.calls import Sample

ONE_IN = 4  # is held out
FEW_HELD_OUT = 8  # with fewer, one hard sample more or less moves an SNR by several decibels
_WITH_VARIANTS = 32  # so few become this many


@dataclass(frozen=True)
class Selection:
    """Some samples with any variants of them, and the words for them."""

    samples: list[Sample]
    places: list[int]  # in the whole stream
    description: str


@dataclass(frozen=True, eq=False)
class Split:
    """The samples, of which a quarter is kept out of calibration and recovery if it `holds_out`."""

    samples: Samples
    holds_out: bool = False

    def marked(self) -> Iterator[tuple[Sample, bool]]:
        """Yield all samples, each with whether it is held out."""
        counts: Counter[str] = Counter()
        for sample in self.samples:
            yield sample, self.holds_out and is_held_out(counts[sample[0]])
            counts[sample[0]] += 1

    def fit(self) -> Iterator[Sample]:
        """Yield all samples that are not held out."""
        return (sample for sample, is_marked in self.marked() if not is_marked)

    @property
    def fit_subset(self) -> list[Sample]:
        """The bounded subset of those, which equalization, reconstruction and the probes use."""
        return self.fitted.samples

    @cached_property
    def fitted(self) -> Selection:
        return _selection(self._subsets[False], "sample")

    @cached_property
    def validation(self) -> Selection:
        """What a search chooses by: held-out samples, with variants if they are few, or else the fitted ones.

        Where there are enough, it leaves every second one to the verdict.
        """
        held_out = self._subsets[True]
        if not held_out:
            return self.fitted
        chosen = _selection(held_out[::2] if len(held_out) >= FEW_HELD_OUT else held_out, "held-out sample")
        samples = chosen.samples
        if len(samples) >= FEW_HELD_OUT:
            return chosen
        if any(can_crop(feed) for _, feed in samples):
            crops = list(augmented(samples, _WITH_VARIANTS, seed=2))
            return replace(chosen, samples=crops, description=f"{chosen.description} and their crops")
        if not self.samples.has_state and any(can_splice(*pair) for pair in combinations(samples, 2)):
            splices = list(spliced(samples, _WITH_VARIANTS, seed=2))
            return replace(chosen, samples=splices, description=f"{chosen.description} and their splices")
        return chosen

    @cached_property
    def _subsets(self) -> dict[bool, list[Placed]]:
        """Bounded subsets of the fitted and of the held-out samples, from one pass."""
        parts = (((key, mark), (place, (key, feed))) for place, ((key, feed), mark) in enumerate(self.marked()))
        part_count = self.samples.signature_count * (1 + self.holds_out)
        chosen = spread_subsets(parts, self.samples.has_state, part_count)
        return {
            is_marked: sorted(
                (pair for (_, mark), own in chosen.items() if mark == is_marked for pair in own), key=itemgetter(0)
            )
            for is_marked in (False, True)
        }


def is_held_out(number: int) -> bool:
    """Tell whether the sample with this number is the one of its group that is held out."""
    group, place = divmod(number, ONE_IN)
    # The golden ratio moves the place from group to group, so that it keeps step with no order of classes.
    return place == ONE_IN - 1 - int(group * 0.618034 % 1 * ONE_IN)


def _selection(placed: list[Placed], noun: str) -> Selection:
    return Selection([sample for _, sample in placed], [place for place, _ in placed], text.counted(len(placed), noun))
