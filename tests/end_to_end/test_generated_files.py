"""The files that are made from the code."""

import pytest

from generators import generated_files


@pytest.mark.parametrize(
    ("path", "content"), [pytest.param(*item, id=item[0].name) for item in generated_files().items()]
)
def test_it_is_current(path, content):
    is_current = path.read_text(encoding="utf-8") == content
    assert is_current, f"{path.name} is out of date; run `python -m generators`"
