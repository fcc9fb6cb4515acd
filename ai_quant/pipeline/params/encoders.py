"""Hand each constant to its rule's algorithm, with the statistics that it reads."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from ai_quant.algorithms.base import Algorithm, Encoding, WeightRequest
from ai_quant.algorithms.registry import ALGORITHMS
from ai_quant.errors import PlanError
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.ops.roles import Slot
from ai_quant.pipeline.calibration import hessians
from ai_quant.pipeline.calibration.layer_inputs import layer_input
from ai_quant.pipeline.calibration.statistics import Statistics
from ai_quant.pipeline.params.plan import OpPlan
from ai_quant.recipes.settings import Settings

Uses = Mapping[Hashable, Mapping[Slot, WeightRequest]]  # by method, weights and format


@dataclass(frozen=True, eq=False)
class Encoders:
    """Runs the weight algorithms of one plan."""

    graph: Graph
    statistics: Statistics
    settings: Settings

    def encode(self, request: WeightRequest, users: Sequence[OpPlan]) -> Encoding:
        """Encode weights for the ops that share them, under the first one's rule."""
        algorithm = algorithm_of(users[0])
        config = users[0].config
        found = [layer_input(self.graph, plan.op) for plan in users] if algorithm.reads else []
        inputs = dict(source for source in found if source)
        entries = [self.statistics.extras.get(self.graph.tensors[i].label, {}) for i in inputs]
        hessian = hessians.pooled(entries, request.weights.shape[-1], algorithm.reads) if algorithm.reads else None
        request = replace(request, params=config.weights.algorithm_params, skip_checks=config.skip_checks)
        if algorithm.reads:
            request = replace(request, hessian=hessian, memory=self.settings.fit_memory)
        try:
            encoding = algorithm.encode(request)
        except PlanError as cause:
            raise PlanError(
                f"{self.graph.source}: the weights of {self.graph.describe(users[0].op)}: {cause}"
            ) from None
        if inputs and not (hessian or encoding.pending):
            note = f"the statistics have no {algorithm.reads} for its input, so {algorithm.key} rounds it without data"
            return replace(encoding, note=note, is_warned=True)
        return encoding


def algorithm_of(plan: OpPlan) -> Algorithm:
    assert plan.rule
    return ALGORITHMS[plan.rule.algorithm_key]


def method_of(plan: OpPlan) -> Hashable:
    """Return a key that is equal for ops whose rules encode equal weights alike."""
    algorithm = algorithm_of(plan)
    params = plan.config.weights.algorithm_params
    return algorithm.key, *(params.get(name) for name in algorithm.parameters)


def join_tied_tables(uses: Uses, plans: Mapping[int, OpPlan]) -> list[dict[Slot, WeightRequest]]:
    """Group the operands to encode together. A lookup follows a layer with the same table, to keep one buffer."""
    joined = {key: dict(requests) for key, requests in uses.items()}
    layers: dict[Hashable, list[tuple[Hashable, OpPlan, WeightRequest]]] = {}
    for key, requests in uses.items():
        for slot, request in requests.items():
            if plans[slot.op].op.kind == "FULLY_CONNECTED":
                layers.setdefault((request.weights.key, request.weights.shape), []).append(
                    (key, plans[slot.op], request)
                )
    for key, requests in uses.items():
        for slot, of_lookup in requests.items():
            lookup = plans[slot.op]
            if lookup.op.kind != "EMBEDDING_LOOKUP":
                continue
            for layer_key, layer, request in layers.get((of_lookup.weights.key, of_lookup.weights.shape), ()):
                # Under one config the layer may have had to take more bits, which a lookup can read too.
                is_widened = of_lookup.format.block == request.format.block != 0 and lookup.config == layer.config
                if replace(of_lookup.format, narrow_int4=request.format.narrow_int4) == request.format or is_widened:
                    del joined[key][slot]
                    joined[layer_key][slot] = replace(of_lookup, format=request.format)
                    break
    return [requests for requests in joined.values() if requests]


def with_notes(plan: OpPlan) -> OpPlan:
    """Return the plan with the algorithms' remarks on its weights among its reasons."""
    for note, is_warned in dict.fromkeys((e.note, e.is_warned) for e in plan.encodings.values() if e.note):
        plan = plan.because(note, warn=is_warned)
    return plan
