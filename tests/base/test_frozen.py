"""`frozen` classes compare, hash and print as frozen dataclasses do, and mypy refuses an assignment to them."""

import inspect
import shutil
import subprocess
import sys
from dataclasses import dataclass, field, replace

import pytest

from ai_quant.base.frozen import frozen


@pytest.mark.parametrize("define", [frozen, dataclass(frozen=True)])
def test_equality_hash_and_text(define):
    @define
    class Point:
        x: int
        title: str = field(default="", compare=False)
        tags: list[str] = field(default_factory=list, hash=False, repr=False)

    @define
    class Other(Point):
        pass

    assert Point(1, "a") == replace(Point(2), x=1) != Other(1)
    assert Point(1) != Point(1, tags=["t"]) and len({Point(1), Point(1, "a"), Point(2)}) == 2
    assert repr(Other(1)).endswith("Other(x=1, title='')")


def test_identity_and_a_class_s_own_methods_are_kept():
    @frozen(eq=False)
    class Thing:
        x: int

        def __repr__(self):
            return "a thing"

    assert Thing(1) != Thing(1) and repr(Thing(1)) == "a thing"


USER = """
from frozen import frozen

@frozen
class Point:
    x: int

@frozen(eq=False)
class Thing:
    x: int

Point(1).x = 2
Thing(1).x = 2
print(Point(1).x + Thing(1).x)
"""


def test_mypy_refuses_an_assignment_to_a_field(tmp_path):
    pytest.importorskip("mypy")
    shutil.copy(inspect.getfile(frozen), tmp_path)
    (tmp_path / "user.py").write_text(USER)
    run = subprocess.run(
        [sys.executable, "-m", "mypy", "user.py"], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    errors = [line for line in run.stdout.splitlines() if ": error:" in line]
    assert [line.split(":")[1] for line in errors] == ["12", "13"], run.stdout
    assert all("read-only" in line for line in errors)
