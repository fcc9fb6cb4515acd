"""Per-tensor errors of a quantized model, in litert-quantizer's form."""

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ai_quant.api.inputs import guarding_inputs
from ai_quant.base.fields import member
from ai_quant.base.files import PathLike, check_destination, write_json
from ai_quant.base.input_files import record_inputs, recorded_inputs
from ai_quant.data.samples import DataLike, Samples, synthetic_samples
from ai_quant.errors import DataError, suggest
from ai_quant.evaluation.tensors import Pair, TensorPairs
from ai_quant.model.graph import Graph, Signature
from ai_quant.model.reader import read_model
from ai_quant.model.source import ModelLike, ModelSource
from ai_quant.ops.state import state_pairs
from ai_quant.utils.tfl_interpreter_utils import DEFAULT_SIGNATURE_KEY as DEFAULT_SIGNATURE_KEY

_EPSILON = 1e-8
Errors = dict[str, dict[str, float]]  # by tensor, then by metric


class ValidationErrorMetric(enum.Enum):
    MSE = "mse"
    MEDIAN_DIFF_RATIO = "median_diff_ratio"
    COSINE_SIMILARITY = "cosine_similarity"
    KL_DIVERGENCE = "kl_divergence"
    SNR = "snr"  # a ratio of powers, not dB


def _cosine(expected: np.ndarray, actual: np.ndarray) -> float:
    norms = np.linalg.norm(expected) * np.linalg.norm(actual)
    return float(expected @ actual / norms) if norms else float(np.array_equal(expected, actual))


def _divergence(expected: np.ndarray, actual: np.ndarray) -> float:
    p = expected.clip(min=0)
    q = actual.clip(min=0)
    return float(p @ np.log((p + _EPSILON) / (q + _EPSILON)))


_METRICS: dict[ValidationErrorMetric, Callable[[np.ndarray, np.ndarray], float]] = {
    ValidationErrorMetric.MSE: lambda e, a: np.mean((e - a) ** 2),
    ValidationErrorMetric.MEDIAN_DIFF_RATIO: lambda e, a: np.median(np.abs(e - a) / (np.abs(e) + 1e-6)),
    ValidationErrorMetric.COSINE_SIMILARITY: _cosine,
    ValidationErrorMetric.KL_DIVERGENCE: _divergence,
    ValidationErrorMetric.SNR: lambda e, a: np.mean(e**2) / (np.mean((e - a) ** 2) + _EPSILON),
}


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


@dataclass(frozen=True)
class ComparisonResult:
    """The errors of each signature, and the sizes of both models."""

    signatures: dict[str, SingleSignatureComparisonResult]
    reference_bytes: int
    target_bytes: int
    inputs: tuple[Path, ...] = ()  # the files that were read, which `save` does not replace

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
        )
        tensors = self.get_all_tensor_results()
        for metric in {metric for errors in tensors.values() for metric in errors}:
            gradient = [{"stop": 0, "bgColor": "white"}, {"stop": 1, "bgColor": "red"}]
            nodes = {tensor: {"value": errors[metric]} for tensor, errors in tensors.items()}
            path = check_destination(f"{stem}_me_input_{metric}.json", True, self.inputs)
            write_json(path, {"results": nodes, "gradient": gradient})


@guarding_inputs()
def compare_model(
    reference_model: ModelLike,
    target_model: ModelLike,
    test_data: DataLike | None = None,
    error_metrics: Sequence[ValidationErrorMetric | str] | ValidationErrorMetric | str | None = None,
    use_xnnpack: bool = True,
    num_threads: int = 16,
    validate_output_tensors_only: bool = False,
) -> ComparisonResult:
    """Compare the tensors that two forms of a model have in common, on `test_data` or else on synthetic samples."""
    record_inputs(test_data)
    if isinstance(error_metrics, str | enum.Enum):
        error_metrics = [error_metrics]
    metrics = [member(ValidationErrorMetric, metric, "error_metrics") for metric in error_metrics or ["mse"]]
    sources = ModelSource.open(reference_model), ModelSource.open(target_model)
    graph = read_model(sources[0])
    state = state_pairs(graph)
    pairs = TensorPairs(sources, (graph, read_model(sources[1])), state, use_xnnpack)
    signatures = {signature.key: signature for signature in graph.entry_points}
    scores: dict[str, dict[int, list[list[float]]]] = {}

    def score(key: str, found: Iterable[Pair]) -> None:
        for tensor, expected, actual in found:
            if expected.size and (not validate_output_tensors_only or tensor.id in signatures[key].outputs.values()):
                values = [
                    np.nan_to_num(side, posinf=1e9, neginf=-1e9).astype(float).ravel() for side in (expected, actual)
                ]
                scores[key].setdefault(tensor.id, []).append([_METRICS[metric](*values) for metric in metrics])

    samples = synthetic_samples(graph, 4) if test_data is None else Samples(graph, test_data, state)
    for key, feed in samples:
        if key not in scores:
            scores[key] = {}
            if not validate_output_tensors_only:
                score(key, pairs.constants(signatures[key].subgraph))
        score(key, pairs.activations((key, feed), signatures[key].subgraph))
    results = {
        key or DEFAULT_SIGNATURE_KEY: _sorted_out(graph, signatures[key], metrics, scores[key]) for key in scores
    }
    return ComparisonResult(results, sources[0].size, sources[1].size, recorded_inputs())


def _sorted_out(
    graph: Graph, signature: Signature, metrics: list[ValidationErrorMetric], scores: dict[int, list[list[float]]]
) -> SingleSignatureComparisonResult:
    result = SingleSignatureComparisonResult(metrics)
    for tensor_id, rows in scores.items():
        tensor = graph.tensors[tensor_id]
        if tensor_id in signature.outputs.values():
            part = result.output_tensors
        elif tensor_id in signature.inputs.values():
            part = result.input_tensors
        elif tensor.is_constant:
            part = result.constant_tensors
        else:
            part = result.intermediate_tensors
        part[tensor.label] = {m.value: float(mean) for m, mean in zip(metrics, np.mean(rows, 0), strict=True)}
    return result
