"""The planner as the peer's users see it: parameters per tensor name."""

from collections.abc import Mapping
from typing import Any

from ai_quant.calibration.statistics import Statistics
from ai_quant.errors import PlanError
from ai_quant.model.graph import Op
from ai_quant.model.reader import graph_from_tables, unpack_tables
from ai_quant.model.source import ModelSource
from ai_quant.ops.state import state_pairs
from ai_quant.params.generator import make_plan, refuse_unless_pristine, refuse_unrelated_statistics
from ai_quant.params.plugins import Tables
from ai_quant.params.tensor_params import Codes, tensor_params
from ai_quant.qtyping import TensorTransformationParams, TFLOperationName
from ai_quant.recipe_manager import RecipeManager
from ai_quant.recipes.parsing import OPERATIONS
from ai_quant.recipes.rules import Rule, RuleMatch, Scope
from ai_quant.recipes.support import operation_name
from ai_quant.utils.tfl_flatbuffer_utils import buffer_to_tensors


class ParamsGenerator:
    """Plans the model as it is in the file, without the clean-up that `quantize` does first.

    `float_tflite` is a path, bytes or the schema's `ModelT`. With `strict`, repeated tensor names and
    quantized tensors are a `ValueError`, and a shared buffer whose uses disagree is a `RuntimeError`.
    """

    def __init__(self, float_tflite: Any, strict: bool = True) -> None:
        source = None if hasattr(float_tflite, "subgraphs") else ModelSource.open(float_tflite)
        self.flatbuffer_model = self.float_model = unpack_tables(source) if source else float_tflite
        self._source, self._strict = source, strict
        graph = graph_from_tables(self.flatbuffer_model, source)
        if strict:
            refuse_unless_pristine(graph)
        self.buffer_to_tensors = buffer_to_tensors(self.flatbuffer_model)
        self.model_quant_results: dict[str, TensorTransformationParams] = {}

    def generate_quantization_parameters(
        self,
        model_recipe_manager: RecipeManager,
        model_qsvs: Mapping[str, Any] | None = None,
        enable_progress_bar: bool | None = None,
    ) -> dict[str, TensorTransformationParams]:
        if model_recipe_manager.need_calibration() and not model_qsvs:
            raise PlanError(
                "the recipe needs calibration, but model_qsvs (the QSVs) is empty; pass a calibration result"
            )
        graph = graph_from_tables(self.flatbuffer_model, self._source)
        if all(tensor.name == tensor.label for tensor in graph.tensors.values()):
            Tables(graph, self.flatbuffer_model)  # registered functions then see the caller's own objects

        def choose(op: Op) -> RuleMatch:
            if (name := operation_name(op.kind)) not in OPERATIONS:
                return RuleMatch()
            scope = Scope.of(graph, op).names
            algorithm, config = model_recipe_manager.get_quantization_configs(TFLOperationName(name), scope)
            return RuleMatch(Rule(".*", name, algorithm, config))

        steps = [step for s in graph.subgraphs for step in (*enumerate(s.ops), (-1, s.input_op), (-1, s.output_op))]
        choices = {op.id: choose(op) for _, op in steps}
        statistics = Statistics.load(model_qsvs or {})
        if model_recipe_manager.need_calibration():
            refuse_unrelated_statistics(graph, statistics)
        plan = make_plan(graph, choices, statistics, state_pairs(graph), self._strict)
        results: dict[str, TensorTransformationParams] = {}
        codes: Codes = {}
        for index, op in steps:
            for entry in tensor_params(graph, plan.ops[op.id], index, codes):
                merged = results.setdefault(entry.tensor_name, TensorTransformationParams(entry.tensor_name))
                merged.producer = entry.producer or merged.producer
                if entry.consumers:
                    merged.consumers = [*(merged.consumers or ()), *entry.consumers]
        self.model_quant_results = results
        return results
