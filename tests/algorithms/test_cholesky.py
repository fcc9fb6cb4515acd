import numpy as np
import pytest

from ai_quant.algorithms import cholesky, products


def moments(width, outlier=1.0):
    rng = np.random.default_rng(width)
    rows = rng.normal(size=(2 * width, width)) + rng.normal(size=(2 * width, 1))
    rows[:, 0] *= outlier
    return rows.T @ rows


@pytest.mark.parametrize("width", [1, 128, 129, 700])
@pytest.mark.parametrize("outlier", [1.0, 1e4])
def test_the_factor_and_the_solution_are_numpy_s_with_any_number_of_threads(monkeypatch, width, outlier):
    matrix = moments(width, outlier)
    right = np.random.default_rng(0).normal(size=(width, 250)).astype(np.float32)
    found = []
    for threads in "13":
        monkeypatch.setenv("AI_QUANT_THREADS", threads)
        factor = cholesky.factor_in_place(np.tril(matrix).astype(np.float32)[None])[0]
        found.append(cholesky.solve(factor, right))
    assert np.array_equal(*found)
    expected = np.linalg.cholesky(matrix)
    assert np.all(np.abs(np.tril(factor) - expected).max(1) < 1e-4 * np.abs(expected).max(1))
    assert np.linalg.norm(found[0] - np.linalg.solve(matrix, right)) < 1e-3 * np.linalg.norm(found[0])


def test_a_matrix_that_turns_singular_in_a_later_panel_is_refused():
    matrix = moments(200).astype(np.float32)
    matrix[-1, -1] = 0
    with pytest.raises(np.linalg.LinAlgError):
        cholesky.factor_in_place(matrix[None])


def test_products_of_many_tiles_and_batches_are_whole():
    rows = np.random.default_rng(0).normal(size=(2100, 1400)).astype(np.float32)
    expected = rows.T @ rows
    assert np.allclose(products.gram(np.split(rows, 21), 1400), expected, atol=0.01)
    assert np.allclose(products.add_product(np.ones_like(expected), rows.T, rows), expected + 1, atol=0.01)
