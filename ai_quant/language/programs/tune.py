"""Spend a size limit on an encoder-decoder's weights, where the KL divergence of the whole chain gains most."""

from collections.abc import Hashable

from ai_quant.algorithms.base import WeightFormat
from ai_quant.algorithms.registry import AlgorithmName
from ai_quant.base.progress import track
from ai_quant.data.subset import evenly
from ai_quant.language.estimator import rounding_noise
from ai_quant.language.programs.greedy import Greedy, Transcript, divergence_of
from ai_quant.language.programs.model import loaded
from ai_quant.language.tune import TITLE, FormatSearch, Matrix, precision_of
from ai_quant.litert.model.calls import Feed
from ai_quant.pipeline.build import build
from ai_quant.pipeline.job import Job
from ai_quant.recipes.precisions import Precision, exact_rules
from ai_quant.recipes.rules import Recipe

_PROBED_SAMPLES = {"quick": 1, "normal": 3, "thorough": 8}  # by the setting `effort`
_PROBED_TOKENS = 32  # of each


class ChainSearch(FormatSearch):
    """Matrices of one shape in one signature are rounded to few bits together, and the chain is run to measure that.

    Each then has its share of the divergence, which in another format is in proportion to its rounding noise.
    """

    def __init__(self, job: Job, program: Greedy, recipe: Recipe) -> None:
        program.feeds_hessians = True
        self._program = program
        super().__init__([job], recipe, job.source)

    def estimate(self) -> None:
        (job,), program = self.jobs, self._program
        subgraphs = {op.id: subgraph.index for subgraph in job.original.subgraphs for op in subgraph.ops}
        groups: dict[Hashable, list[Matrix]] = {}
        for matrix in self.matrices:
            groups.setdefault((subgraphs[matrix.ops[0].origin], matrix.weights.shape), []).append(matrix)
        items = evenly(program.fitted, _PROBED_SAMPLES[self.recipe.settings.effort])
        with loaded(program.original) as model, program.running(model) as chain:
            expected = [chain(item).start(_PROBED_TOKENS) for item in items]
        measured: list[float] = []  # for each weight
        for group in track(list(groups.values()), "probing", "group"):
            probe = [own for own in group[0].formats if own.dtype != "int8"][-1:] or group[0].formats
            size = sum(matrix.weights.size for matrix in group)
            if measured and job.deadline.has_passed:
                measured.append(sum(measured) / len(measured))
            else:
                measured.append(self._divergence(group, probe[0], items, expected) / size)
            for matrix in group:
                noises = {own: rounding_noise(matrix.weights, own) for own in matrix.formats}
                share = measured[-1] * matrix.weights.size / noises[probe[0]]
                matrix.estimates = {own: share * noise for own, noise in noises.items()}

    def _divergence(
        self, group: list[Matrix], probe: WeightFormat, items: list[Feed], expected: list[Transcript]
    ) -> float:
        (job,), program = self.jobs, self._program
        rounded = Precision(TITLE, precision_of(probe).config, AlgorithmName.MSE)
        wanted = {op.origin: (rounded, "") for matrix in group for op in matrix.ops}
        graph = build(job, Recipe(tuple(exact_rules(job.original, wanted, TITLE)))).graph
        nats = rows = 0.0
        with program.original.written_form(graph) as request, loaded(program.original, request) as model:  # noqa: SIM117
            with program.running(model) as chain:
                for item, transcript in zip(items, expected, strict=True):
                    found = divergence_of(transcript.logits, chain.follow(chain.encode(item), transcript))
                    nats += found.nats
                    rows += found.rows
        return max(nats, 0) / rows
