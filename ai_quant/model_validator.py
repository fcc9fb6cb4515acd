"""Per-tensor errors of a quantized model, in litert-quantizer's form."""

import enum
import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from ai_quant.app.api.inputs import guarding_inputs
from ai_quant.base.fields import member
from ai_quant.base.files import PathLike, check_destination, write_json
from ai_quant.base.input_files import record_inputs, recorded_inputs
from ai_quant.data.samples import DataLike, Samples
from ai_quant.data.sources.synthetic.calls import SyntheticCalls
from ai_quant.errors import DataError, suggest
from ai_quant.evaluation.tensors import Pair, TensorPairs
from ai_quant.litert.model.graph import Graph, Signature
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.source import ModelLike, ModelSource
from ai_quant.litert.ops.state import state_pairs
from ai_quant.utils.tfl_interpreter_utils import DEFAULT_SIGNATURE_KEY as DEFAULT_SIGNATURE_KEY
from ai_quant.utils.validation_utils import ValidationErrorMetric as ValidationErrorMetric
from ai_quant.utils.validation_utils import ValidationFuncType, get_validation_func

Function = TypeVar("Function", bound=Callable[..., Any])
Errors = dict[str, dict[str, float]]  # by tensor, then by metric


@dataclass(frozen=True)
class SingleSignatureComparisonResult:
    """The errors of one signature's tensors. Each is the mean over the samples."""

    error_metrics: list[ValidationErrorMetric]
    input_tensors: Errors = field(default_factory=dict)
    output_tensors: Errors = field(default_factory=dict)
    constant_tensors: Errors = field(default_factory=dict)
    intermediate_tensors: Errors = field(default_factory=dict)

    def parts(self) -> dict[str, Errors]:
        return {name: errors for name, errors in vars(self).items() if name.endswith("_tensors")}


@dataclass(init=False)
class ComparisonResult:
    """The errors of each signature, and the sizes of both models. It starts empty."""

    signatures: dict[str, SingleSignatureComparisonResult]
    reference_bytes: int
    target_bytes: int
    inputs: tuple[Path, ...]  # the files that were read, which `save` does not replace

    @guarding_inputs()
    def __init__(self, reference_model: ModelLike | ModelSource, target_model: ModelLike | ModelSource) -> None:
        reference = ModelSource.open(reference_model)
        self.signatures = {}
        self.reference_bytes = reference.size
        self.target_bytes = ModelSource.open(target_model).size
        self.inputs = recorded_inputs()
        graph = read_model(reference)
        # By signature and tensor, the field that its errors go to.
        self._parts = {s.key or DEFAULT_SIGNATURE_KEY: _parts_of(graph, s) for s in graph.entry_points}

    def add_new_signature_results(
        self,
        error_metrics: Sequence[ValidationErrorMetric],
        comparison_result: Mapping[str, Mapping[str, float]],
        signature_key: str = DEFAULT_SIGNATURE_KEY,
        validate_output_tensors_only: bool = False,
    ) -> None:
        """Add one signature's errors, which are given by tensor name and then by metric."""
        if signature_key in self.signatures:
            raise DataError(f'the signature "{signature_key}" has a result already; add each signature once')
        if signature_key not in self._parts:
            raise DataError(f'the model has no signature "{signature_key}"; {suggest(signature_key, self._parts)}')
        result = SingleSignatureComparisonResult(list(error_metrics))
        for name, errors in comparison_result.items():
            part = self._parts[signature_key].get(name, "intermediate_tensors")
            if part == "output_tensors" or not validate_output_tensors_only:
                result.parts()[part][name] = {metric: float(error) for metric, error in errors.items()}
        self.signatures[signature_key] = result

    def get_signature_comparison_result(
        self, signature_key: str = DEFAULT_SIGNATURE_KEY
    ) -> SingleSignatureComparisonResult:
        if signature_key not in self.signatures:
            raise DataError(f'no result for the signature "{signature_key}"; {suggest(signature_key, self.signatures)}')
        return self.signatures[signature_key]

    def available_signature_keys(self) -> list[str]:
        return list(self.signatures)

    def get_all_tensor_results(self) -> Errors:
        parts = (part for result in self.signatures.values() for part in result.parts().values())
        return {tensor: errors for part in parts for tensor, errors in part.items()}

    def get_model_size_reduction(self) -> tuple[int, float]:
        """Return the saving in bytes, and in percent."""
        saved = self.reference_bytes - self.target_bytes
        return saved, 100 * saved / self.reference_bytes

    def save(self, save_folder: PathLike, model_name: str) -> None:
        """Write NAME_comparison_result.json, and one file of node data for Model Explorer per metric."""
        saved, percent = self.get_model_size_reduction()
        results = {key: result.parts() for key, result in self.signatures.items()}
        stem = Path(save_folder, f"{model_name}_comparison_result")
        write_json(
            check_destination(f"{stem}.json", True, self.inputs),
            {"reduced_size_bytes": saved, "reduced_size_percentage": percent, **results},
            overwrite=True,
        )
        tensors = self.get_all_tensor_results()
        for metric in {metric for errors in tensors.values() for metric in errors}:
            gradient = [{"stop": 0, "bgColor": "white"}, {"stop": 1, "bgColor": "red"}]
            nodes = {tensor: {"value": errors[metric]} for tensor, errors in tensors.items()}
            path = check_destination(f"{stem}_me_input_{metric}.json", True, self.inputs)
            write_json(path, {"results": nodes, "gradient": gradient}, overwrite=True)


def _with_optional_fifth_argument(function: Function) -> Function:
    """Let a call that has `use_xnnpack` as its fifth argument, where `compare_fns` stands, leave that out."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if len(arguments) > 4 and isinstance(arguments[4], int | np.bool_):
            arguments = (*arguments[:4], None, *arguments[4:])
        return function(*arguments, **keywords)

    return cast(Function, call)


@_with_optional_fifth_argument
@guarding_inputs()
def compare_model(
    reference_model: ModelLike,
    target_model: ModelLike,
    test_data: DataLike | None = None,
    error_metrics: Sequence[ValidationErrorMetric | str] | ValidationErrorMetric | str | None = None,
    compare_fns: Sequence[ValidationFuncType] | None = None,
    use_xnnpack: bool = True,
    num_threads: int = 16,
    validate_output_tensors_only: bool = False,
) -> ComparisonResult:
    """Compare the tensors that two forms of a model have in common, on `test_data` or else on synthetic samples.

    `compare_fns` measure in place of the metrics, one for each. They take the target's values, then the reference's.
    """
    record_inputs(test_data)
    if isinstance(error_metrics, str | enum.Enum):
        error_metrics = [error_metrics]
    metrics = [member(ValidationErrorMetric, metric, "error_metrics") for metric in error_metrics or ["mse"]]
    measures = [get_validation_func(metric) for metric in metrics] if compare_fns is None else compare_fns
    if len(measures) != len(metrics):
        raise DataError(f"compare_fns: {len(measures)} for {len(metrics)} error_metrics; give one function for each")
    sources = ModelSource.open(reference_model), ModelSource.open(target_model)
    graph = read_model(sources[0])
    state = state_pairs(graph)
    pairs = TensorPairs(sources, (graph, read_model(sources[1])), state, use_xnnpack)
    signatures = {signature.key: signature for signature in graph.entry_points}
    scores: dict[str, dict[str, list[list[float]]]] = {}  # by signature and tensor, a row for each sample

    def score(key: str, found: Iterable[Pair]) -> None:
        for tensor, expected, actual in found:
            if expected.size and (not validate_output_tensors_only or tensor.id in signatures[key].outputs.values()):
                scores[key].setdefault(tensor.label, []).append([measure(actual, expected) for measure in measures])

    samples = SyntheticCalls.plain(graph, 4) if test_data is None else Samples(graph, test_data, state)
    if isinstance(samples, Samples):
        samples.refuse_if_guessed()
    for key, feed in samples:
        if key not in scores:
            scores[key] = {}
            if not validate_output_tensors_only:
                score(key, pairs.constants(signatures[key].subgraph))
        score(key, pairs.activations((key, feed), signatures[key].subgraph))
    result = ComparisonResult(*sources)
    names = [metric.value for metric in metrics]
    for key, tensors in scores.items():
        means = {label: dict(zip(names, np.mean(rows, 0), strict=True)) for label, rows in tensors.items()}
        result.add_new_signature_results(metrics, means, key or DEFAULT_SIGNATURE_KEY)
    return result


def create_json_for_model_explorer(
    data: ComparisonResult, metric: ValidationErrorMetric | str, threshold: Sequence[float]
) -> str:
    """Return one metric as Model Explorer's node data, with a colour from yellow to red for each threshold."""
    name = member(ValidationErrorMetric, metric, "metric").value
    tensors = data.get_all_tensor_results()
    nodes = {tensor: {"value": errors[name]} for tensor, errors in tensors.items() if name in errors}
    greens = np.linspace(255, 0, len(threshold), endpoint=False)
    colours = [
        {"value": value, "bgColor": f"rgb(200, {green:.0f}, 0)"} for value, green in zip(threshold, greens, strict=True)
    ]
    return json.dumps({"results": nodes, "thresholds": colours})


def _parts_of(graph: Graph, signature: Signature) -> dict[str, str]:
    """Return the field of a signature's result for each tensor that is no intermediate one. Of two, the later wins."""
    constants = [i for i in graph.subgraphs[signature.subgraph].tensors if graph.tensors[i].is_constant]
    tensors = {
        "constant_tensors": constants,
        "input_tensors": list(signature.inputs.values()),
        "output_tensors": list(signature.outputs.values()),
    }
    return {graph.tensors[i].label: part for part, members in tensors.items() for i in members}
