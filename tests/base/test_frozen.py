"""`frozen` classes behave as frozen dataclasses do."""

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
