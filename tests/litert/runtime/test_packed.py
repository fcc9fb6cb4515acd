import numpy as np
import pytest

from ai_quant.algorithms.products import share
from ai_quant.base.parallel import mapped
from ai_quant.litert.model.constants import InMemory
from ai_quant.litert.runtime import packed


@pytest.mark.parametrize(("is_int8", "tolerance"), [(False, 1e-6), (True, 0.02)])
def test_rows_get_the_same_product_in_any_batch_and_from_any_thread(monkeypatch, capfd, is_int8, tolerance):
    monkeypatch.setattr(packed, "_STRIP_BYTES", 2000)
    monkeypatch.setenv("AI_QUANT_THREADS", "3")
    weights, rows = np.split(np.random.default_rng(0).standard_normal((140, 37), np.float32), 2)
    multiply = packed.PackedMatrix(InMemory(weights), 16, is_int8, share)
    whole = multiply(rows)
    assert np.linalg.norm(whole - rows @ weights.T) < tolerance * np.linalg.norm(whole)
    assert np.array_equal(np.concatenate(mapped(multiply, np.split(rows, [1, 20, 36]))), whole)
    assert not capfd.readouterr().err
