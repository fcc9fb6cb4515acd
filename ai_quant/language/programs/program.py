"""A program and its items as a `Driver`: calibration sees its calls, and the check runs it on both models."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Any

from ai_quant.algorithms.base import WeightRequest
from ai_quant.base import text
from ai_quant.base.progress import track
from ai_quant.base.scratch import ScratchFolder
from ai_quant.base.shared_arrays import share
from ai_quant.data.samples import Samples
from ai_quant.data.split import is_held_out
from ai_quant.data.subset import MOST_SAMPLES, evenly
from ai_quant.evaluation.evaluator import Original
from ai_quant.evaluation.exam import Evidence
from ai_quant.evaluation.measurement import Measurement
from ai_quant.language.programs.model import Model, loaded
from ai_quant.litert.model.calls import Feed, Sample
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.ops.inputs import Kind, input_roles
from ai_quant.litert.ops.state import has_variables
from ai_quant.litert.runtime.model_process import RunRequest
from ai_quant.pipeline.reconstruction.round_budget import RoundBudget
from ai_quant.recipes.settings import Settings

# Each item is a whole run of the program. More give steadier figures, and take time and disk in proportion.
_MOST_FITTED = 32
_MOST_CHECKED = 128
# Of one signature's calls: those that are recorded in all, and for one item.
_MOST_CALLS, _MOST_FOR_ITEM, _FEWEST_FOR_ITEM = MOST_SAMPLES, 16, 4
_FOR_HESSIANS = 6  # times as many: a step is one row, and with these Whisper-tiny's 4-bit decoder loses a fifth less


class Items:
    """What a program runs on: any values, or the feeds of samples, which are read when they are needed."""

    def __init__(self, source: Sequence[Any] | Samples) -> None:
        self._source = source
        self.samples = source if isinstance(source, Samples) else None
        if isinstance(source, Samples):
            source.replayable().bound_if_endless()
            source.refuse_if_guessed()
            self.count = len(source.keys)
            source.refuse_if_wrong()
        else:
            self.count = len(source)

    def at(self, places: Iterable[int]) -> list[Any]:
        wanted = set(places)
        return [own[1] if self.samples else own for place, own in enumerate(self._source) if place in wanted]


class Program(ABC):
    """Unless the settings forbid it, a quarter of the items is kept from calibration and the fit, for the check."""

    def __init__(self, original: Original, items: Items, settings: Settings) -> None:
        self.settings = settings
        self.feeds_hessians = False  # set it before the calls are read
        self.original = original
        self.items = items
        holds_out = settings.hold_out is not False
        self._held_out = [place for place in range(items.count) if holds_out and is_held_out(place)]
        self.fitted = items.at(evenly(sorted(set(range(items.count)) - set(self._held_out)), _MOST_FITTED))
        self._folder = ScratchFolder()

    @abstractmethod
    def running(self, model: Model) -> AbstractContextManager[Any]:
        """Hold a function within a block that runs the program on one item."""

    @abstractmethod
    def compare(self, models: tuple[Model, Model], items: Sequence[Any], evidence: Evidence) -> Measurement:
        """Run the program with the float model and with a quantized one."""

    def is_summed_up(self, key: str) -> bool:
        """Tell whether the last call of a signature on an item shows all that its earlier ones do."""
        return False

    @property
    def usual_recipe(self) -> str | None:
        reads_tokens = any(role.kind is Kind.TOKENS for role in input_roles(self.original.graph).values())
        return "llm_wi8" if reads_tokens else None

    @cached_property
    def calls(self) -> list[Sample]:
        return self.record(self.fitted)

    def fit(  # noqa: B027 (no program has a fit of its own)
        self, graph: Graph, requests: Mapping[Hashable, WeightRequest], settings: Settings, budget: RoundBudget
    ) -> None:
        """Leave the layers to be fitted on the calls."""

    def record(self, items: Sequence[Any]) -> list[Sample]:
        """Return calls from all over the float model's runs. Each holds its state, and an array is stored once."""
        room = self._room(len(items))
        calls: list[Sample] = []
        with loaded(self.original) as model, self.running(model) as run:
            for number, item in enumerate(track(items, "recording", "sample")):
                recorder = _Recorder(self, room, number)
                model.observe = recorder.add
                run(item)
                own = recorder.calls()
                path = self._folder.path / str(sum(1 for _ in self._folder.path.iterdir()))
                shared = share((value for _, feed in own for value in feed.values()), path)
                calls += [(key, {name: shared.get(id(a), a) for name, a in feed.items()}) for key, feed in own]
        return calls

    def _room(self, item_count: int) -> int | None:
        """Return how many calls of a signature to record for each item, or None for all. Their state takes memory."""
        graph = self.original.graph
        if has_variables(graph):
            return None
        room = min(_MOST_CALLS // item_count, _MOST_FOR_ITEM) * (_FOR_HESSIANS if self.feeds_hessians else 1)
        states = ([own.inputs[name] for name in self.original.state.get(own.key, ())] for own in graph.entry_points)
        state_bytes = max(4 * sum(graph.tensors[i].size for i in own) for own in states)
        return max(min(room, self.settings.working_memory // max(item_count * state_bytes, 1)), _FEWEST_FOR_ITEM)

    def measure(self, request: RunRequest, has_learnt: bool) -> Measurement:
        """Measure the form that `request` runs: if it `has_learnt` from the calls, on the items that are held out."""
        is_held = has_learnt and bool(self._held_out)
        items = self.items.at(evenly(self._held_out if is_held else range(self.items.count), _MOST_CHECKED))
        samples = self.items.samples
        is_synthetic = bool(samples and samples.are_synthetic)
        is_seen = has_learnt and not is_held
        noun = "synthetic sample" if is_synthetic else "held-out sample" if is_held else "sample"
        description = text.counted(len(items), noun) + (" that helped to make it" if is_seen else "")
        doubt = "the samples look wrong, as a warning tells" if samples and samples.doubts else None
        evidence = Evidence(len(items), description, is_synthetic, is_seen, doubt, given=self.items.count)
        with loaded(self.original, self.original.request(request.xnnpack)) as before:  # noqa: SIM117
            with loaded(self.original, request) as after:
                found = self.compare((before, after), items, evidence)
        return replace(found, warnings=(*(samples.warnings if samples else ()), *found.warnings))


class _Recorder:
    """Keeps each signature's first call on one item, and up to `room` in all that are evenly spaced, or else all.

    The spacing starts at `phase`, so that all items together show each of the early steps, which are unlike the rest.
    """

    def __init__(self, program: Program, room: int | None, phase: int) -> None:
        self._program = program
        self._room = room
        self._phase = phase
        self._counts: Counter[str] = Counter()
        self._strides: dict[str, int] = {}
        self._kept: list[tuple[int, Sample]] = []  # with the number of the call among its signature's

    def add(self, key: str, feed: Feed) -> None:
        self._kept.append((self._counts[key], (key, feed)))
        self._counts[key] += 1
        if self._room:
            stride = self._strides.setdefault(key, 1)
            self._strides[key] = stride * 2 if self._counts[key] > stride * self._room else stride
            self._kept = [(number, call) for number, call in self._kept if self._is_kept(number, call[0])]

    def calls(self) -> list[Sample]:
        return [call for _, call in self._kept]

    def _is_kept(self, number: int, key: str) -> bool:
        if self._program.is_summed_up(key):
            return number == self._counts[key] - 1
        return number == 0 or (number - self._phase) % self._strides[key] == 0
