"""Keep a quarter of the samples out of calibration, so that they can test its result."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property

from ai_quant.data.samples import Samples
from ai_quant.data.subset import spread_subset
from ai_quant.model.calls import Sample

ONE_IN = 4


class SamplesWithHeldOut(Samples):
    """Samples that stream only those that are not held out. `labels` still has those of all."""

    def __iter__(self) -> Iterator[Sample]:
        return (sample for sample, is_held_out in self.marked() if not is_held_out)

    def head(self) -> list[Sample]:
        return [sample for sample, is_held_out in _marked(super().head()) if not is_held_out]

    def for_search(self) -> list[Sample]:
        return self.unseen or self.subset

    def for_check(self) -> list[Sample]:
        return self.unseen or self.head()

    @cached_property
    def unseen(self) -> list[Sample]:
        """A bounded subset of the held-out samples."""
        return spread_subset((sample for sample, is_held_out in self.marked() if is_held_out), self.has_state)

    def whole(self) -> Samples:
        """Return all the samples, from the same source."""
        whole = Samples.__new__(Samples)
        vars(whole).update({name: value for name, value in vars(self).items() if name not in ("subset", "unseen")})
        return whole

    def marked(self) -> Iterator[tuple[Sample, bool]]:
        """Yield all samples, each with whether it is held out."""
        return _marked(super().__iter__())


def _marked(samples: Iterable[Sample]) -> Iterator[tuple[Sample, bool]]:
    counts: Counter[str] = Counter()
    for sample in samples:
        group, place = divmod(counts[sample[0]], ONE_IN)
        counts[sample[0]] += 1
        # The golden ratio moves the place from group to group, so that it keeps step with no order of classes.
        yield sample, place == ONE_IN - 1 - int(group * 0.618034 % 1 * ONE_IN)
