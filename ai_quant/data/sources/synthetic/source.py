"""The source of samples for a model that comes without any: `-d synthetic`."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from typing import ClassVar

from ai_quant.base.files import PathLike
from ai_quant.data.normalization import HOW_TO_STATE
from ai_quant.data.sources.base import SYNTHETIC, Part, Wanted
from ai_quant.data.sources.picture_source import PictureSource
from ai_quant.data.sources.synthetic.calls import SyntheticCalls
from ai_quant.data.sources.synthetic.inputs import maker_of
from ai_quant.data.sources.synthetic.makers import Bounds, Maker
from ai_quant.errors import DataError
from ai_quant.litert.model.calls import StatePairs
from ai_quant.litert.model.graph import Graph, Signature
from ai_quant.litert.ops.inputs import Kind, input_roles
from ai_quant.litert.runtime.ports import MAX_SYNTHETIC_VALUES
from ai_quant.numerics import dtypes

COUNT = 32  # of each signature
MAX_COUNT = 100_000
_LEAST_COUNT = 4
_USUAL_VALUES = 1 << 24  # of all samples; unless a count is given, large inputs get fewer samples
_KEPT_VALUES = 1 << 25  # up to this, the samples are made once and kept in memory
_FITTED_TOKENS = 8192  # of all calls, where layers are fitted without samples
_MOST_FITTED_CALLS = 512  # of one signature, which limits one that takes a token at a time
_MOST_FITTED_VALUES = 1 << 28  # of one signature's calls, which the fit keeps on disk; an encoder's results are large


@dataclass(frozen=True)
class SyntheticData(PictureSource):
    """Seeded samples that suit the kind of each input, such as pictures, waveforms or token ids.

    `mean`, `scale`, `std`, `normalize` and `size` are for pictures, as in `ImageFolder`. `range` is the lowest and the
    highest value of every input of real numbers. `count` is the number of samples for each signature.
    """

    path: PathLike = SYNTHETIC
    _: KW_ONLY
    range: Sequence[float] | None = None
    count: int | None = None

    is_synthetic: ClassVar[bool] = True
    seed: ClassVar[int] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        ends = self.numbers("range")
        if ends is not None and not (len(ends) == 2 and ends[0] < ends[1]):
            raise DataError(f"{self.path}, range: {self.range} is not valid; give the lowest value, then the highest")
        if self.count is not None and not (isinstance(self.count, int) and 0 < self.count <= MAX_COUNT):
            raise DataError(f"{self.path}, count: {self.count} is not valid; give a number from 1 to {MAX_COUNT:,}")

    def open(self, wanted: Wanted) -> Callable[[], Iterable[Part]]:
        graph = wanted.graph
        makers = {signature.key: self._makers(signature, wanted) for signature in wanted.signatures}
        every = [maker for own in makers.values() for maker in own.values()]
        self._refuse_idle_options(every)
        wanted.notes.are_lifelike = all(maker.kind is Kind.PICTURE and not maker.guess for maker in every)
        values = max(sum(math.prod(maker.shape) for maker in every), 1)
        if values > MAX_SYNTHETIC_VALUES:
            raise DataError(f"{self.path}: the inputs of {graph.source} are too large to synthesize; pass samples")
        count = self.count or usual_count(graph)
        calls = SyntheticCalls(graph, makers, dict.fromkeys(makers, count), seed=self.seed)
        samples = calls if count * values > _KEPT_VALUES else list(calls)
        return lambda: [Part(SYNTHETIC, samples)]

    def _makers(self, signature: Signature, wanted: Wanted) -> dict[str, Maker]:
        """Return the maker of each input but the states, which the model carries from one sample to the next."""
        ends = self.numbers("range")
        bounds: Bounds | None = None if ends is None else (float(ends[0]), float(ends[1]))
        makers = {}
        for name, tensor in wanted.inputs(signature).items():
            if min(tensor.shape, default=1) < 1 or not dtypes.is_numeric(tensor.dtype):
                raise DataError(f'{self.path}: no values can be made for the input "{name}"; pass samples')
            maker = makers[name] = maker_of(wanted.graph, tensor, self, bounds)
            wanted.notes.synthesized.append(f"{maker.kind.value} {maker.guess or ''}".strip())
            if maker.guess:
                fix = HOW_TO_STATE if maker.kind is Kind.PICTURE else "state it with --range=LOW,HIGH (range=)"
                problem = f'the model does not state the range of "{name}"'
                wanted.notes.guess = f"{problem}, and none may come from a guess; pass real samples, or {fix}"
                wanted.warn(f"{problem}, so it gets {maker.kind.value} {maker.guess}; pass real samples, or {fix}")
        return makers

    def _refuse_idle_options(self, makers: Sequence[Maker]) -> None:
        given = [name for name in ("mean", "scale", "std", "normalize", "size") if getattr(self, name) is not None]
        if given and all(maker.kind is not Kind.PICTURE for maker in makers):
            raise DataError(f'{self.path}: no input takes pictures, so "{given[0]}" does not apply; use --range')


class OtherSyntheticData(SyntheticData):
    """Synthetic samples that are none of those of `SyntheticData`, so that those can judge a fit to these."""

    seed = 1

    @classmethod
    def like(cls, given: object, count: int) -> "OtherSyntheticData":
        """Return so many, scaled as the `given` data if that is synthetic too."""
        options = asdict(given) if isinstance(given, SyntheticData) else {}
        return cls(**{**options, "count": count})


def usual_count(graph: Graph, most: int = COUNT) -> int:
    """Return the number of samples for each signature: `most`, or fewer if the inputs are large."""
    values = sum(graph.tensors[i].size for signature in graph.entry_points for i in signature.inputs.values())
    return min(max(_USUAL_VALUES // max(values, 1), _LEAST_COUNT), most)


def calls_for_fitting(graph: Graph, state: StatePairs) -> tuple[SyntheticCalls, list[str]]:
    """Return enough calls to fit layers on, and a warning if they are mere noise."""
    source = SyntheticData()
    makers = {
        signature.key: {
            name: maker_of(graph, graph.tensors[i], source, None)
            for name, i in signature.inputs.items()
            if name not in state.get(signature.key, {})
        }
        for signature in graph.entry_points
    }
    counts = {
        key: min(math.ceil(_FITTED_TOKENS / (_rows(own) * len(makers))), _MOST_FITTED_CALLS, _calls_with_room(own))
        for key, own in makers.items()
    }
    has_tokens = any(role.kind is Kind.TOKENS for role in input_roles(graph).values())
    warning = "the model takes no tokens, so its weights were fitted to noise; pass samples for a closer result"
    return SyntheticCalls(graph, makers, counts, is_text=True), [] if has_tokens else [warning]


def _calls_with_room(makers: Mapping[str, Maker]) -> int:
    values = sum(math.prod(maker.shape) for maker in makers.values())
    return max(_MOST_FITTED_VALUES // max(values, 1), _LEAST_COUNT)


def _rows(makers: Mapping[str, Maker]) -> int:
    """Return the rows that one call gives a layer: its tokens, or else the rows of its largest input."""
    tokens = [math.prod(maker.shape) for maker in makers.values() if maker.kind in (Kind.TOKENS, Kind.POSITIONS)]
    return max([1, *(tokens or (math.prod(maker.shape[:-1]) for maker in makers.values()))])
