"""Per-tensor errors of a quantized model, in the peer's form."""

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ai_quant.base.fields import member
from ai_quant.base.files import PathLike, write_json
from ai_quant.data.samples import DataLike, Samples, synthetic_samples
from ai_quant.errors import DataError, suggest
from ai_quant.evaluation.tensors import Pair, TensorPairs
from ai_quant.model.graph import Graph, Signature
from ai_quant.model.reader import read_model
from ai_quant.model.source import ModelLike, ModelSource
from ai_quant.ops.state import state_pairs

DEFAULT_SIGNATURE_KEY = "serving_default"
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
    p, q = expected.clip(min=0), actual.clip(min=0)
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
    """Each error is the mean over the samples."""

    error_metrics: list[ValidationErrorMetric]
    input_tensors: Errors = field(default_factory=dict)
    output_tensors: Errors = field(default_factory=dict)
    constant_tensors: Errors = field(default_factory=dict)
    intermediate_tensors: Errors = field(default_factory=dict)

    def parts(self) -> dict[str, Errors]:
        return {name: errors for name, errors in vars(self).items() if name.endswith("_tensors")}


@dataclass(frozen=True)
class ComparisonResult:
    signatures: dict[str, SingleSignatureComparisonResult]
    reference_bytes: int
    target_bytes: int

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
        """In bytes, and in percent."""
        saved = self.reference_bytes - self.target_bytes
        return saved, 100 * saved / self.reference_bytes

    def save(self, save_folder: PathLike, model_name: str) -> None:
        """Write NAME_comparison_result.json, and one file of node data for Model Explorer per metric."""
        saved, percent = self.get_model_size_reduction()
        results = {key: result.parts() for key, result in self.signatures.items()}
        stem = Path(save_folder, f"{model_name}_comparison_result")
        write_json(f"{stem}.json", {"reduced_size_bytes": saved, "reduced_size_percentage": percent, **results})
        tensors = self.get_all_tensor_results()
        for metric in {metric for errors in tensors.values() for metric in errors}:
            gradient = [{"stop": 0, "bgColor": "white"}, {"stop": 1, "bgColor": "red"}]
            nodes = {tensor: {"value": errors[metric]} for tensor, errors in tensors.items()}
            write_json(f"{stem}_me_input_{metric}.json", {"results": nodes, "gradient": gradient})


def compare_model(
    reference_model: ModelLike,
    target_model: ModelLike,
    test_data: DataLike | None = None,
    error_metrics: Sequence[ValidationErrorMetric | str] | ValidationErrorMetric | str | None = None,
    use_xnnpack: bool = True,
    num_threads: int = 16,
    validate_output_tensors_only: bool = False,
) -> ComparisonResult:
    wanted = [error_metrics] if isinstance(error_metrics, str | enum.Enum) else error_metrics or ["mse"]
    metrics = [member(ValidationErrorMetric, metric, "error_metrics") for metric in wanted]
    sources = ModelSource.open(reference_model), ModelSource.open(target_model)
    graph = read_model(sources[0])
    state = state_pairs(graph)
    pairs = TensorPairs(sources, (graph, read_model(sources[1])), state, use_xnnpack)
    entries = {entry.key: entry for entry in graph.entries}
    scores: dict[str, dict[int, list[list[float]]]] = {}

    def score(key: str, found: Iterable[Pair]) -> None:
        for tensor, expected, actual in found:
            if expected.size and (not validate_output_tensors_only or tensor.id in entries[key].outputs.values()):
                values = [
                    np.nan_to_num(side, posinf=1e9, neginf=-1e9).astype(float).ravel() for side in (expected, actual)
                ]
                scores[key].setdefault(tensor.id, []).append([_METRICS[metric](*values) for metric in metrics])

    for key, feed in synthetic_samples(graph, 4) if test_data is None else Samples(graph, test_data, state):
        if scores.setdefault(key, {}) == {} and not validate_output_tensors_only:
            score(key, pairs.constants(entries[key].subgraph))
        score(key, pairs.activations((key, feed), entries[key].subgraph))
    results = {key or DEFAULT_SIGNATURE_KEY: _sorted_out(graph, entries[key], metrics, scores[key]) for key in scores}
    return ComparisonResult(results, sources[0].size, sources[1].size)


def _sorted_out(
    graph: Graph, entry: Signature, metrics: list[ValidationErrorMetric], scores: dict[int, list[list[float]]]
) -> SingleSignatureComparisonResult:
    result = SingleSignatureComparisonResult(metrics)
    for tensor_id, rows in scores.items():
        tensor = graph.tensors[tensor_id]
        part = result.constant_tensors if tensor.is_constant else result.intermediate_tensors
        part = result.input_tensors if tensor_id in entry.inputs.values() else part
        part = result.output_tensors if tensor_id in entry.outputs.values() else part
        part[tensor.label] = {m.value: float(mean) for m, mean in zip(metrics, np.mean(rows, 0), strict=True)}
    return result
