"""Frozen dataclasses that are quick to define and to make, for the modules that every command imports.

`dataclass(frozen=True)` compiles six methods, which for all our classes took a quarter of the start-up. This compiles
one. Only mypy refuses an assignment to a field: a check at run time would slow every constructor.
"""

import dataclasses
from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar, overload

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_):
        """Stand in for a decorator that only type checkers read, and that Python 3.10 lacks."""
        return lambda function: function


Class = TypeVar("Class", bound=type)


@overload
def frozen(cls: Class, /) -> Class: ...


@overload
def frozen(*, eq: bool) -> Callable[[Class], Class]: ...


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def frozen(cls: Any = None, /, *, eq: bool = True) -> Any:
    """Define a dataclass that compares, hashes and prints as `dataclass(frozen=True)` does."""
    if cls is None:
        return lambda given: _define(given, eq)
    return _define(cls, eq)


def _define(cls: Any, eq: bool) -> Any:
    cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` would work one out, slowly
    fields = dataclasses.fields(dataclasses.dataclass(cls, repr=False, eq=False))
    methods: dict[str, Any] = {"__repr__": _repr}
    if eq:
        compared = attrgetter("__class__", *(field.name for field in fields if field.compare))
        hashed = attrgetter("__class__", *(field.name for field in fields if field.compare and field.hash is not False))
        methods["__eq__"] = lambda a, b: compared(a) == compared(b) if type(a) is type(b) else NotImplemented
        methods["__hash__"] = lambda self: hash(hashed(self))
    for name, method in methods.items():
        if vars(cls).get(name) is None:
            setattr(cls, name, method)
    return cls


def _repr(self: Any) -> str:
    shown = (f"{field.name}={getattr(self, field.name)!r}" for field in dataclasses.fields(self) if field.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"
