"""The source of samples for a model that comes without any: `-d synthetic`."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from ai_quant.base.files import PathLike
from ai_quant.data.kinds import Kind
from ai_quant.data.normalization import HOW_TO_STATE
from ai_quant.data.sources.base import SYNTHETIC, Part, Wanted
from ai_quant.data.sources.picture_source import PictureSource
from ai_quant.data.sources.synthetic.inputs import Bounds, Maker, Turn, maker_of
from ai_quant.data.tokens import synthetic_text
from ai_quant.errors import DataError
from ai_quant.litert.model.calls import Sample
from ai_quant.litert.model.graph import Graph, Signature, Tensor
from ai_quant.litert.runtime.ports import MAX_SYNTHETIC_VALUES
from ai_quant.numerics import dtypes

COUNT = 32  # of each signature
MAX_COUNT = 100_000
_LEAST_COUNT = 4
_USUAL_VALUES = 1 << 24  # of all samples; unless a count is given, large inputs get fewer samples
_KEPT_VALUES = 1 << 25  # up to this, the samples are made once and kept in memory
_LEAST_FILLED = 0.3  # of a sequence with padding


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

    def __post_init__(self) -> None:
        super().__post_init__()
        ends = self.numbers("range")
        if ends is not None and not (len(ends) == 2 and ends[0] < ends[1]):
            raise DataError(f"{self.path}, range: {self.range} is not valid; give the lowest value, then the highest")
        if self.count is not None and not (isinstance(self.count, int) and 0 < self.count <= MAX_COUNT):
            raise DataError(f"{self.path}, count: {self.count} is not valid; give a number from 1 to {MAX_COUNT:,}")

    def open(self, wanted: Wanted) -> Callable[[], Iterable[Part]]:
        graph = wanted.graph
        if any(wanted.state.values()) and any(graph.ops("DYNAMIC_UPDATE_SLICE")):
            wanted.notes.synthesized.append(Kind.TOKENS.value)
            return lambda: [Part(SYNTHETIC, self._decoder_calls(wanted))]
        makers = {signature.key: self._makers(signature, wanted) for signature in wanted.signatures}
        every = [maker for own in makers.values() for maker in own.values()]
        self._refuse_idle_options(every)
        wanted.notes.are_lifelike = all(maker.kind is Kind.PICTURE and not maker.guess for maker in every)
        values = max(sum(math.prod(maker.shape) for maker in every), 1)
        if values > MAX_SYNTHETIC_VALUES:
            raise DataError(f"{self.path}: the inputs of {graph.source} are too large to synthesize; pass samples")
        count = self.count or usual_count(graph)
        if count * values > _KEPT_VALUES:
            return lambda: [Part(SYNTHETIC, _samples(wanted, makers, count))]
        kept = list(_samples(wanted, makers, count))
        return lambda: [Part(SYNTHETIC, kept)]

    def _makers(self, signature: Signature, wanted: Wanted) -> dict[str, Maker]:
        """Return the maker of each input but the states, which the model carries from one sample to the next."""
        ends = self.numbers("range")
        bounds: Bounds | None = None if ends is None else (float(ends[0]), float(ends[1]))
        makers = {}
        for name, tensor in wanted.inputs(signature).items():
            if min(tensor.shape, default=1) < 1 or not dtypes.is_numeric(tensor.dtype):
                raise DataError(f'{self.path}: no values can be made for the input "{name}"; pass samples')
            maker = makers[name] = maker_of(wanted.graph, name, tensor, self, bounds)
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

    def _decoder_calls(self, wanted: Wanted) -> Iterator[Sample]:
        """Yield the first calls of each signature of a model with a KV cache."""
        calls, _ = synthetic_text(wanted.graph, wanted.state)
        for _, own in itertools.groupby(calls, key=lambda sample: sample[0]):
            yield from itertools.islice(own, self.count or COUNT)


def usual_count(graph: Graph, most: int = COUNT) -> int:
    """Return the number of samples for each signature: `most`, or fewer if the inputs are large."""
    values = sum(graph.tensors[i].size for signature in graph.entry_points for i in signature.inputs.values())
    return min(max(_USUAL_VALUES // max(values, 1), _LEAST_COUNT), most)


def _samples(wanted: Wanted, makers: Mapping[str, Mapping[str, Maker]], count: int) -> Iterator[Sample]:
    random = np.random.default_rng(0)
    for number in range(count):
        for signature in wanted.signatures:
            filled = random.uniform(_LEAST_FILLED, 1) if number % 2 else 1
            turn = Turn(random, number, filled)
            tensors = wanted.inputs(signature)
            own = makers[signature.key]
            yield signature.key, {name: _typed(maker.make(turn), tensors[name]) for name, maker in own.items()}


def _typed(values: np.ndarray, tensor: Tensor) -> np.ndarray:
    """Return the values in the input's type. A quantized input takes real values."""
    return np.asarray(values).astype(np.float32 if tensor.is_quantized else dtypes.to_numpy(tensor.dtype))
