"""Whole rows of a table are parsed at once, with the values that each cell has alone."""

import numpy as np
import pytest

import ai_quant
from ai_quant.data.sources import table
from ai_quant.data.sources.numbers import parse_number, parse_numbers
from ai_quant.errors import DataError
from tests.support.nets import two_layers


@pytest.mark.parametrize("mark", [".", ","])
@pytest.mark.parametrize("odd", ["3", "1.5", "1,5", "1.234", "1_0", "inf", "nan", "1e999", "", "5%", "true", "x"])
def test_a_row_has_the_values_of_its_cells(odd, mark):
    cells = ["-2", odd, "1e3"]
    alone = np.array([parse_number(cell, mark) for cell in cells], float)
    assert np.array_equal(parse_numbers(cells, [mark]), alone, equal_nan=True)


def test_a_table_that_is_far_too_wide_is_refused_without_a_look_at_its_columns(tmp_path, monkeypatch):
    (tmp_path / "wide.csv").write_text("1," * 70_000 + "1\n")
    monkeypatch.setattr(table, "_without_extras", None)
    with pytest.raises(DataError, match=r"70,001 columns of features \(1, 2, 3, 4, 5, 6 and 69995 more\)"):
        ai_quant.quantize(two_layers()[0], "static_wi8_ai8", tmp_path / "wide.csv")
