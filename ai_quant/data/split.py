"""Divide the samples into those that a model is fitted to, and those that measure it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

from ai_quant.base import text
from ai_quant.data.augmentation import augmented, can_crop
from ai_quant.data.samples import Samples
from ai_quant.data.splices import can_splice, spliced
from ai_quant.data.subset import Placed, spread_subset
from ai_quant.litert.model.calls import Sample

ONE_IN = 4  # is held out
FEW_HELD_OUT = 8  # with fewer, one hard sample more or less moves an SNR by several decibels
_WITH_VARIANTS = 32  # so few become this many


@dataclass(frozen=True)
class Selection:
    """Some samples, and the words for them."""

    samples: list[Sample]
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
            group, place = divmod(counts[sample[0]], ONE_IN)
            counts[sample[0]] += 1
            # The golden ratio moves the place from group to group, so that it keeps step with no order of classes.
            yield sample, self.holds_out and place == ONE_IN - 1 - int(group * 0.618034 % 1 * ONE_IN)

    def fit(self) -> Iterator[Sample]:
        """Yield all samples that are not held out."""
        return (sample for sample, is_held_out in self.marked() if not is_held_out)

    @cached_property
    def fit_subset(self) -> list[Sample]:
        """The bounded subset of those, which equalization, reconstruction and the probes use."""
        return [sample for _, sample in self._subset(is_held_out=False)] if self.holds_out else self.samples.subset

    @cached_property
    def held_out(self) -> list[Placed]:
        """A bounded subset of the held-out samples."""
        return self._subset(is_held_out=True) if self.holds_out else []

    @cached_property
    def validation(self) -> Selection:
        """What measures a candidate: the held-out samples, with variants if they are few, or else the fitted ones."""
        unseen = [sample for _, sample in self.held_out]
        if not unseen:
            return Selection(self.fit_subset, text.counted(len(self.fit_subset), "sample"))
        description = text.counted(len(unseen), "held-out sample")
        if len(unseen) >= FEW_HELD_OUT:
            return Selection(unseen, description)
        if any(can_crop(feed) for _, feed in unseen):
            return Selection(list(augmented(unseen, _WITH_VARIANTS, seed=2)), f"{description} and their crops")
        if not self.samples.has_state and any(can_splice(*pair) for pair in combinations(unseen, 2)):
            return Selection(list(spliced(unseen, _WITH_VARIANTS, seed=2)), f"{description} and their splices")
        return Selection(unseen, description)

    def _subset(self, is_held_out: bool) -> list[Placed]:
        own = ((place, sample) for place, (sample, mark) in enumerate(self.marked()) if mark == is_held_out)
        return spread_subset(own, self.samples.has_state)
