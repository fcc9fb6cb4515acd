"""litert-quantizer's measures of error. Each takes the quantized model's values first, and the reference second."""

import enum
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from ai_quant.base.fields import member
from ai_quant.errors import DataError

ValidationFuncType = Callable[[ArrayLike, ArrayLike], float]
_STAND_IN_FOR_INFINITY = 1e9


class ValidationErrorMetric(enum.Enum):
    """The names of the measures."""

    MSE = "mse"
    MEDIAN_DIFF_RATIO = "median_diff_ratio"
    COSINE_SIMILARITY = "cosine_similarity"
    KL_DIVERGENCE = "kl_divergence"
    SNR = "snr"  # a ratio of powers, not dB


def mean_squared_difference(data1: ArrayLike, data2: ArrayLike) -> float:
    actual, expected = _vectors(data1, data2)
    return float(np.mean((actual - expected) ** 2)) if expected.size else 0.0


def median_diff_ratio(data1: ArrayLike, data2: ArrayLike, tolerance_threshold: float = 1e-6) -> float:
    actual, expected = _vectors(data1, data2)
    ratios = np.abs(actual - expected) / (np.abs(expected) + tolerance_threshold)
    return float(np.median(ratios)) if expected.size else 0.0


def cosine_similarity(data1: ArrayLike, data2: ArrayLike) -> float:
    actual, expected = _vectors(data1, data2)
    norms = np.linalg.norm(actual) * np.linalg.norm(expected)
    if norms:
        return float(actual @ expected / norms)
    return float(expected.size > 0 and np.array_equal(actual, expected))


def kl_divergence(data1: ArrayLike, data2: ArrayLike, epsilon: float = 1e-9) -> float:
    """Return the divergence of `data1` from `data2`, both taken as probabilities. Negative values count as zero."""
    actual, expected = (vector.clip(min=0) for vector in _vectors(data1, data2))
    return float(expected @ np.log((expected + epsilon) / (actual + epsilon)))


def signal_to_noise_ratio(noisy_signal: ArrayLike, signal: ArrayLike, epsilon: float = 1e-9) -> float:
    power = mean_squared_difference(np.zeros(np.shape(signal)), signal)
    return power / (mean_squared_difference(noisy_signal, signal) + epsilon)


VALIDATION_FUNCS: dict[ValidationErrorMetric, ValidationFuncType] = {
    ValidationErrorMetric.MSE: mean_squared_difference,
    ValidationErrorMetric.MEDIAN_DIFF_RATIO: median_diff_ratio,
    ValidationErrorMetric.COSINE_SIMILARITY: cosine_similarity,
    ValidationErrorMetric.KL_DIVERGENCE: kl_divergence,
    ValidationErrorMetric.SNR: signal_to_noise_ratio,
}


def get_validation_func(func_name: ValidationErrorMetric | str) -> ValidationFuncType:
    return VALIDATION_FUNCS[member(ValidationErrorMetric, func_name, "the metric")]


def _vectors(first: ArrayLike, second: ArrayLike) -> list[np.ndarray]:
    """Return both as flat, finite float64 arrays."""
    if np.size(first) != np.size(second):
        raise DataError(f"{np.size(first)} values cannot be compared with {np.size(second)}; give the same size")
    vectors = (np.asarray(values, float).ravel() for values in (first, second))
    return [np.nan_to_num(vector, posinf=_STAND_IN_FOR_INFINITY, neginf=-_STAND_IN_FOR_INFINITY) for vector in vectors]
