"""Spend a size limit on a language model's weights, where the KL divergence gains most."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ai_quant.algorithms import lattice
from ai_quant.algorithms.base import WeightFormat
from ai_quant.algorithms.registry import AlgorithmName
from ai_quant.algorithms.transforms import LATTICE_SPAN
from ai_quant.base.deadline import Deadline
from ai_quant.errors import BudgetError, ModelError, TargetError
from ai_quant.evaluation.budget import exact_size
from ai_quant.language.batched import LAYER
from ai_quant.language.estimator import Estimates, Sensitivity
from ai_quant.language.text import Text
from ai_quant.litert.model.constants import Constant
from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.model.source import ModelSource
from ai_quant.litert.model.writer import size_of
from ai_quant.pipeline.build import plan, prepare
from ai_quant.pipeline.cache_request import ranges_for
from ai_quant.pipeline.job import Job
from ai_quant.pipeline.lowering.lower import lower
from ai_quant.pipeline.params.generator import ParamsGenerator
from ai_quant.pipeline.reconstruction.layerwise import with_stand_in_bases
from ai_quant.recipes.config import BLOCK_SIZES, OpQuantizationConfig, dynamic_config
from ai_quant.recipes.library import load_recipe
from ai_quant.recipes.precisions import WEIGHTS_8, Precision, exact_rules
from ai_quant.recipes.rules import Recipe
from ai_quant.search.goals import LeastNoise, is_within
from ai_quant.search.loop import Trial, search
from ai_quant.search.problem import BYTES, NOISE, Assignment, Problem

TITLE = "tune"
_FITTED = AlgorithmName.LAYERWISE_FEEDBACK
_SMALLEST = WeightFormat("int4", 0, narrow_int4=True)
_LARGEST = WeightFormat("int8", 0)


def _on_lattice(bits: float) -> OpQuantizationConfig:
    config = dynamic_config(4)
    return replace(config, weight_tensor_config=replace(config.weights, algorithm_params={"bits": bits}))


# The forms for which XNNPACK has quick kernels. It has none for int8 in blocks, and int2 ruins a model.
_PRECISIONS = {
    _SMALLEST: Precision("int4 per channel", dynamic_config(4), _FITTED),
    **{
        WeightFormat("int4", 0, block=n): Precision(
            f"int4 in blocks of {n}", dynamic_config(4, f"BLOCKWISE_{n}"), _FITTED
        )
        for n in sorted(BLOCK_SIZES, reverse=True)
    },
    **{
        replace(_SMALLEST, lattice=length): Precision(f"{bits:g} bits in int4", _on_lattice(bits), _FITTED)
        for bits, length in sorted(lattice.LENGTHS.items())
    },
    _LARGEST: Precision("int8 per channel", dynamic_config(8), _FITTED),
}
_FORMATS = list(_PRECISIONS)
_CHANNEL_BYTES = 4  # a scale; equal vectors, as those of the zero points, are stored once
_SIZE_CORRECTIONS = 5  # of the estimated sizes, by the real size of a plan


@dataclass(eq=False)
class Matrix:
    """One buffer of weights, with the ops of all signatures that read it. Its bytes count once."""

    job: Job
    weights: Constant
    ops: list[Op] = field(default_factory=list)
    estimates: Estimates = field(default_factory=dict)
    refused: set[WeightFormat] = field(default_factory=set)  # the target would store it in another form
    is_fitted: bool = False  # a layer of a decoder reads it, and no deadline can end the fit before that

    @property
    def formats(self) -> list[WeightFormat]:
        """The formats that suit its target and its rows, from the smallest. LiteRT packs int4 in whole bytes."""
        width = self.weights.shape[1]
        allowed = (own for own in _PRECISIONS if own not in self.refused and (self.is_fitted or not own.lattice))
        return [
            own for own in allowed if own is _LARGEST or width % (LATTICE_SPAN if own.lattice else own.block or 2) == 0
        ]

    def size(self, weight_format: WeightFormat) -> int:
        count = self.weights.size
        if weight_format.block:
            return count // 2 + 2 * count // weight_format.block
        values = count if weight_format is _LARGEST else count // 2
        spares = values // weight_format.lattice if weight_format.lattice else 0
        return values + spares + _CHANNEL_BYTES * self.weights.shape[0]


Choices = Mapping[Matrix, WeightFormat]


class FormatSearch(ABC):
    """Chooses a format for each matrix of some models, which share one size limit. Convolutions get int8."""

    def __init__(self, jobs: list[Job], recipe: Recipe, source: ModelSource) -> None:
        self.jobs = jobs
        self.recipe = recipe
        self._source = source  # a container, or one model alone
        self.matrices = [matrix for job in jobs for matrix in _matrices(job)]
        for job in () if recipe.settings.target.is_open else jobs:
            self._ask_target(job)

    @abstractmethod
    def estimate(self) -> None:
        """Give each matrix its estimates."""

    def run(self, max_bytes: int) -> Choices:
        """Return the formats with the least estimated KL divergence whose file has at most `max_bytes`."""
        smallest = {matrix: min(matrix.formats, key=matrix.size) for matrix in self.matrices}
        first = self._try(tuple(_FORMATS.index(own) for own in smallest.values()))
        limits = {BYTES: max_bytes}
        if not is_within(first, limits):
            raise BudgetError(
                f"{self._source.name}: no result has a size of at most {exact_size(max_bytes)}, "
                f"so nothing was written; the smallest has {exact_size(int(first.costs[BYTES]))}, so allow that much"
            )
        self.estimate()
        problem = problem_of(self.matrices).corrected(first.assignment, first.costs)
        tried, _ = search(problem, LeastNoise(limits, fits=2), self._try, _SIZE_CORRECTIONS, Deadline())
        return min((trial.made for trial in (*tried, first) if is_within(trial, limits)), key=divergence)

    def _ask_target(self, job: Job) -> None:
        """Refuse each format of a matrix in whose place the planner would give one of its ops another."""
        matrices = [matrix for matrix in self.matrices if matrix.job is job]
        prepared = prepare(job, self.recipe_for(job, dict.fromkeys(matrices, _LARGEST)))
        generator = ParamsGenerator(prepared.graph, strict=False)
        for wanted in _FORMATS:
            recipe = self.recipe_for(job, dict.fromkeys(matrices, wanted))
            plans, _ = generator.choose_modes(recipe.match(job.original), prepared.statistics, recipe.settings)
            changed = {
                own.op.origin
                for own in plans.values()
                if any(got.layout != wanted.layout for got in own.formats.values())
            }
            for matrix in matrices:
                if any(op.origin in changed for op in matrix.ops):
                    matrix.refused.add(wanted)
        if stuck := next((matrix for matrix in matrices if not matrix.formats), None):
            raise TargetError(
                f"{job.source.name}: {self.recipe.settings.target.name} takes the weights of "
                f"{job.original.describe(stuck.ops[0])} in none of tune's forms; quantize it with a recipe"
            )

    def _try(self, assignment: Assignment) -> Trial[Choices]:
        choices = {matrix: _FORMATS[choice] for matrix, choice in zip(self.matrices, assignment, strict=True)}
        return Trial(assignment, choices, {BYTES: self._real_size(choices)})

    def recipe_for(self, job: Job, choices: Choices) -> Recipe:
        """Return the explicit recipe of one section, with the time that the search has left for its fit."""
        wanted = {op.id: (WEIGHTS_8, "") for op in job.original.ops("CONV_2D")}
        wanted |= {
            op.origin: (precision_of(chosen), "")
            for matrix, chosen in choices.items()
            if matrix.job is job
            for op in matrix.ops
        }
        rules = tuple(exact_rules(job.original, wanted, TITLE))
        settings = replace(self.recipe.settings, time_budget=self.jobs[0].deadline.seconds_left)
        recipe = replace(self.recipe, rules=rules, settings=settings, is_auto=False, name=TITLE)
        return recipe if job is self.jobs[0] else recipe.without_kv_cache()

    def _real_size(self, choices: Choices) -> int:
        """Return the size of the file that these formats give. No weight is fitted for that."""
        sizes = {}
        for job in self.jobs:
            recipe = self.recipe_for(job, choices)
            planned = with_stand_in_bases(plan(job, prepare(job, recipe)).plan)
            sizes[job.source.selector] = size_of(lower(planned, recipe.settings, ranges_for(job, recipe.settings)))
        if not self._source.is_container:
            return sizes[self._source.selector]
        return self._source.container.size_with(sizes)


class LanguageSearch(FormatSearch):
    """The search for a decoder and its embedder, whose estimates come from gradients."""

    def __init__(self, text: Text, recipe: Recipe, source: ModelSource) -> None:
        model = text.model
        self._text = text
        self._decoder = Job.for_recipe(model.source, recipe).driven_by(text)
        embedders = model.embedders.items() if source.is_container else ()
        self._inputs = {Job.for_recipe(embedder.source, recipe): name for name, embedder in embedders}
        super().__init__([self._decoder, *self._inputs], recipe, source)

    def estimate(self) -> None:
        text = self._text
        graph = _float_graph(self._decoder)
        batched = text.batched and text.batched.on(graph)
        if batched is None:
            raise ModelError(
                f"{text.model.source.name}: tune cannot follow the gradients through its decode signature "
                f"({text.why_not_batched}); quantize it with llm_wi4 or llm_wi8"
            )
        settings = self.recipe.settings
        passages = text.for_effort(batched, True, settings)
        sensitivity = Sensitivity(batched, passages, settings.fit_memory, self._decoder.deadline)
        layers = {batched.program.weights(op).key for op in batched.program.ops if op.kind == LAYER}
        for matrix in self.matrices:
            is_layer = matrix.job is self._decoder and matrix.weights.key in layers
            matrix.is_fitted = is_layer and settings.time_budget is None
        own = {matrix.weights.key: matrix.formats for matrix in self.matrices if matrix.job is self._decoder}
        found = sensitivity.of_decoder(own)
        for matrix in self.matrices:
            if matrix.job is self._decoder:
                # Nothing is known of weights that decode does not read, so they take the smallest form.
                matrix.estimates = found.get(matrix.weights.key) or dict.fromkeys(matrix.formats, 0.0)
            else:
                matrix.estimates = sensitivity.of_embedder(self._inputs[matrix.job], matrix.weights, matrix.formats)


def problem_of(matrices: list[Matrix]) -> Problem:
    """Return the bytes and the estimated divergence of each matrix in each format."""
    costs = [[(matrix.size(own), matrix.estimates.get(own, 0)) for own in _FORMATS] for matrix in matrices]
    is_allowed = [[own in matrix.formats for own in _FORMATS] for matrix in matrices]
    shape = len(matrices), len(_FORMATS)
    return Problem(
        (BYTES, NOISE), np.reshape(costs, (*shape, 2)), np.reshape(is_allowed, shape), np.zeros(shape[1], bool)
    )


def divergence(choices: Choices) -> float:
    """Return the estimated KL divergence of these formats."""
    return math.fsum(matrix.estimates[chosen] for matrix, chosen in choices.items())


def precision_of(weight_format: WeightFormat) -> Precision:
    return _PRECISIONS[weight_format]


def _float_graph(job: Job) -> Graph:
    """Return the simplified graph, with float weights wherever int4 would make them smaller."""
    return prepare(job, load_recipe("dynamic_wi4b32_afp32")).graph


def _matrices(job: Job) -> list[Matrix]:
    graph = _float_graph(job)
    found: dict[Hashable, Matrix] = {}
    for op in graph.ops("FULLY_CONNECTED", "EMBEDDING_LOOKUP"):
        weights = graph.constant(op.input(1))
        if weights and len(weights.shape) == 2 and weights.dtype == "float32":
            found.setdefault(weights.key, Matrix(job, weights)).ops.append(op)
    return list(found.values())
