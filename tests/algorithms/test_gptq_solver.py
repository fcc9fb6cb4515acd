import numpy as np
import pytest

from ai_quant.algorithms.gptq_solver import DAMPING, GptqSolver


def gptq_round(weights, hessian, scale, low, high, damping=DAMPING):
    return GptqSolver.of(hessian[None], damping).round(weights[None], scale[None, :, None], low, high)[0]


def layer(columns, samples=400):
    rng = np.random.default_rng(columns)
    inputs = rng.normal(size=(samples, 8)) @ rng.normal(size=(8, columns)) + 0.2 * rng.normal(size=(samples, columns))
    weights = rng.normal(size=(24, columns)).astype(np.float32)
    return weights, inputs, np.abs(weights).max(1) / 7


def nearest(weights, scale):
    return np.rint(weights / scale[:, None])


def output_error(weights, quantized, scale, inputs):
    return np.square(inputs @ (weights - quantized * scale[:, None]).T).mean()


@pytest.mark.parametrize("columns", [27, 150, 300])
def test_it_gives_the_values_of_the_papers_column_by_column_update(columns):
    weights, inputs, scale = layer(columns)
    hessian = inputs.T @ inputs
    order = np.argsort(-np.diag(hessian))
    inverse = np.linalg.inv((hessian + 0.01 * np.diag(hessian).mean() * np.eye(columns))[np.ix_(order, order)])
    rest, expected = weights[:, order].astype(float), np.zeros_like(weights)
    for k, column in enumerate(order):
        expected[:, column] = np.clip(np.rint(rest[:, k] / scale), -8, 7)
        rest -= np.outer((rest[:, k] - expected[:, column] * scale) / inverse[k, k], inverse[k])
        inverse -= np.outer(inverse[:, k], inverse[k]) / inverse[k, k]
    assert np.mean(gptq_round(weights, hessian, scale, -8, 7) == expected) > 0.99


@pytest.mark.parametrize("damping", [0.0, 0.01])
def test_dead_columns_and_a_singular_hessian_still_beat_rounding_to_nearest(damping):
    weights, inputs, scale = layer(64, samples=20)
    inputs[:, ::5] = 0
    quantized = gptq_round(weights, inputs.T @ inputs, scale, -7, 7, damping)
    assert np.abs(quantized).max() == 7
    assert np.array_equal(quantized[:, ::5], nearest(weights, scale)[:, ::5])
    plain = output_error(weights, nearest(weights, scale), scale, inputs)
    assert output_error(weights, quantized, scale, inputs) < 0.3 * plain


@pytest.mark.parametrize("fill", [0.0, np.nan, np.inf])
def test_a_useless_hessian_rounds_to_nearest(fill):
    weights, _, scale = layer(16)
    assert np.array_equal(gptq_round(weights, np.full((16, 16), fill), scale, -8, 7), nearest(weights, scale))


def test_groups_side_by_side_are_rounded_as_each_is_alone():
    weights, inputs, scale = layer(40)
    hessians = np.stack([inputs.T @ inputs, np.full((40, 40), np.nan), 1e-6 * inputs.T[::-1] @ inputs[:, ::-1]])
    lows = np.array([-8, -5, -3])
    together = GptqSolver.of(hessians).round(
        np.stack([weights] * 3), np.stack([scale[:, None]] * 3), lows[:, None, None], 7
    )
    for found, hessian, low in zip(together, hessians, lows, strict=True):
        assert np.array_equal(found, gptq_round(weights, hessian, scale, low, 7))


@pytest.mark.parametrize("shape", [(384, 1, 1), (4, 3, 1), (3, 1, 17), (1, 1, 1)])
def test_axes_of_one_are_rounded_too(shape):
    groups, rows, columns = shape
    weights = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    solver = GptqSolver.of(np.tile(np.eye(columns, dtype=np.float32), (groups, 1, 1)))
    scales = np.full((groups, rows, 1), 0.125, np.float32)
    assert np.array_equal(solver.round(weights, scales, -127, 127), np.rint(8 * weights))
