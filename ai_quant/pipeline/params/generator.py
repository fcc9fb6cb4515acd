"""`ParamsGenerator`: from each op's rule and the statistics to the type and the scale of every operand."""

from collections.abc import Iterable, Mapping, Set
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ai_quant.algorithms.base import Encoding
from ai_quant.litert.model.calls import StatePairs
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.model.reader import unpack_tables
from ai_quant.litert.model.source import ModelSource
from ai_quant.litert.model.unpacking import graph_from_tables
from ai_quant.litert.model.writer import model_bytes
from ai_quant.litert.ops.kv_cache import cache_ops, kv_caches
from ai_quant.litert.ops.links import find_links, state_links
from ai_quant.litert.ops.roles import Slot
from ai_quant.litert.ops.state import state_pairs
from ai_quant.pipeline.calibration.statistics import Statistics
from ai_quant.pipeline.params import scales
from ai_quant.pipeline.params.boundaries import settle_boundaries
from ai_quant.pipeline.params.encoders import Encoders
from ai_quant.pipeline.params.modes import with_weight_formats, without_activations
from ai_quant.pipeline.params.narrow_int4 import reads_lowest_int4, warn_of_lowest_int4, without_lowest_int4
from ai_quant.pipeline.params.op_plans import decide_ops
from ai_quant.pipeline.params.plan import OpPlan, Plan
from ai_quant.pipeline.params.preconditions import refuse_unless_pristine
from ai_quant.pipeline.params.requests import make_requests
from ai_quant.pipeline.params.sensitive_ops import SensitiveOp, find_sensitive_ops, keep_float
from ai_quant.pipeline.params.sharing import check_shared_buffers
from ai_quant.pipeline.params.tied_tables import tie_tables
from ai_quant.pipeline.params.warnings import plan_warnings
from ai_quant.pipeline.params.weights import encode_weights
from ai_quant.recipes.config import Mode
from ai_quant.recipes.rules import RuleMatches
from ai_quant.recipes.settings import Settings

if TYPE_CHECKING:
    from ai_quant.qtyping import TensorTransformationParams
    from ai_quant.recipe_manager import RecipeManager

OpPlans = dict[int, OpPlan]  # by op id


class ParamsGenerator:
    """Decides how each operand of a model is quantized. It changes nothing, so it can plan any number of recipes.

    `float_tflite` is a path, bytes, the schema's `ModelT` or a `Graph`. With `strict`, a shared buffer whose uses
    disagree is a `RuntimeError`, and a file with repeated tensor names or quantized tensors is a `ValueError`.
    """

    def __init__(self, float_tflite: Any, strict: bool = True) -> None:
        self._strict = strict
        self._source: ModelSource | None = None
        self.model_quant_results: dict[str, TensorTransformationParams] = {}
        if isinstance(float_tflite, Graph):
            self._graph = float_tflite
            return
        if hasattr(float_tflite, "subgraphs"):
            self.flatbuffer_model = float_tflite
        else:
            self._source = ModelSource.open(float_tflite)
            self.flatbuffer_model = unpack_tables(self._source)
        self._graph = self._graph_of_tables()
        if strict:
            refuse_unless_pristine(self._graph)

    def _graph_of_tables(self) -> Graph:
        origin = (self._source.name, self._source.mapping) if self._source else ()
        return graph_from_tables(self.flatbuffer_model, *origin)

    def plan(
        self,
        rules: RuleMatches,
        statistics: Statistics,
        state: StatePairs | None = None,
        settings: Settings | None = None,
    ) -> Plan:
        """Return the Plan under `rules`, which holds the winner for each op. `state` ties outputs to inputs."""
        graph = self._graph
        settings = settings or Settings()
        op_plans, sensitive_ops = self.choose_modes(rules, statistics, settings)
        exact = {tensor for sensitive in sensitive_ops for tensor in sensitive.exact}
        for cache in kv_caches(graph, state or {}) if settings.kv_cache == "int8" else ():
            exact.update(update.inputs[0] for update in cache.updates)
            op_plans |= _beside_int8_cache(graph, (op_plans[op.id] for op in cache_ops(graph, cache)))
        op_plans, activations = self.solve_scales(op_plans, statistics, state or {}, settings, exact)
        materialized = self.materialize(op_plans, activations, statistics, settings)
        finished = check_shared_buffers(graph, materialized, self._strict)
        return Plan(graph, {plan.op.id: plan for plan in finished}, plan_warnings(graph, finished, sensitive_ops))

    def choose_modes(
        self, rules: RuleMatches, statistics: Statistics, settings: Settings
    ) -> tuple[OpPlans, list[SensitiveOp]]:
        """Make each op static, dynamic, weight-only or float. Also return the ops that integers would harm."""
        requests = make_requests(self._graph, rules, settings)
        op_plans = decide_ops(self._graph, requests, statistics)
        sensitive_ops = find_sensitive_ops(self._graph, op_plans, statistics.ranges, settings.target.integer_only)
        return tie_tables(self._graph, keep_float(self._graph, op_plans, sensitive_ops)), sensitive_ops

    def solve_scales(
        self,
        op_plans: OpPlans,
        statistics: Statistics,
        state: StatePairs,
        settings: Settings,
        exact: Set[int] = frozenset(),
    ) -> tuple[OpPlans, Mapping[Slot, Encoding]]:
        """Choose the scales of all activations at once. An op whose kernel is wrong at its scale becomes float.

        The tensors in `exact` stay float where they enter the model or a subgraph.
        """
        graph = self._graph
        ranges = statistics.ranges
        links = find_links(graph)
        op_plans, floats = settle_boundaries(graph, op_plans, links, ranges, exact)
        links += state_links(graph, state)
        while True:
            activations = scales.solve_scales(
                graph, op_plans.values(), ranges, links, floats, not settings.takes_any_type
            )
            wrong = scales.wrong_comparisons(op_plans.values(), activations)
            reasons = dict.fromkeys(wrong, "its integer kernel is wrong at this scale")
            if settings.target.all_delegated:
                left = scales.undelegated_sums(op_plans.values(), activations)
                reasons |= dict.fromkeys(left, "XNNPACK does not take it at these scales")
            if not reasons:
                return op_plans, activations
            for plan, reason in reasons.items():
                fallback = without_activations(plan, reason)
                op_plans[plan.op.id] = with_weight_formats(graph, fallback)

    def materialize(
        self, op_plans: OpPlans, activations: Mapping[Slot, Encoding], statistics: Statistics, settings: Settings
    ) -> list[OpPlan]:
        """Give each weight to its rule's algorithm, and each bias the scale that its op's operands dictate."""
        encoders = Encoders(self._graph, statistics, settings)
        is_lowest_safe = reads_lowest_int4(settings.runtime)
        plans = [plan if is_lowest_safe else without_lowest_int4(self._graph, plan) for plan in op_plans.values()]
        encoded = encode_weights(self._graph, plans, activations, encoders, settings.bias_scale_factor)
        return [plan if is_lowest_safe else warn_of_lowest_int4(plan) for plan in encoded]

    def generate_quantization_parameters(
        self,
        model_recipe_manager: "RecipeManager",
        model_qsvs: Mapping[str, Any] | None = None,
        enable_progress_bar: bool | None = None,
    ) -> "dict[str, TensorTransformationParams]":
        """Plan the model as it is, without the passes that `quantize` runs first, and key the result by tensor name."""
        from ai_quant.pipeline.params import by_tensor_name
        from ai_quant.pipeline.params.schema_tables import Tables

        # The caller may have edited the tables since the last call.
        graph = self._graph = self._graph_of_tables()
        if all(tensor.name == tensor.label for tensor in graph.tensors.values()):
            Tables(graph, self.flatbuffer_model)  # registered functions then see the caller's own objects
        recipe = by_tensor_name.recipe_of(model_recipe_manager)
        rules = by_tensor_name.match_rules(graph, recipe, model_recipe_manager)
        statistics = by_tensor_name.statistics_of(graph, recipe, rules, model_recipe_manager, model_qsvs)
        plan = self.plan(rules, statistics, state_pairs(graph, recipe.settings.state), recipe.settings)
        self.model_quant_results = by_tensor_name.tensor_results(plan)
        return self.model_quant_results

    @cached_property
    def flatbuffer_model(self) -> Any:
        """The model as the schema's `ModelT`."""
        return unpack_tables(ModelSource(model_bytes(self._graph)))

    @cached_property
    def float_model(self) -> Any:
        """Another name for `flatbuffer_model`."""
        return self.flatbuffer_model

    @cached_property
    def buffer_to_tensors(self) -> dict[int, list[Any]]:
        """The schema's tensors that ops use, by buffer index."""
        from ai_quant.pipeline.params.schema_tables import buffer_to_tensors

        return buffer_to_tensors(self.flatbuffer_model)


def _beside_int8_cache(graph: Graph, plans: Iterable[OpPlan]) -> OpPlans:
    """Take the static ones of a cache's ops back to floats, as lowering gives the cache scales of its own."""
    why = "the int8 KV cache has a scale for each channel, which only a float op can take"
    static = (plan for plan in plans if plan.mode is Mode.STATIC)
    return {plan.op.id: with_weight_formats(graph, without_activations(plan, why)) for plan in static}
