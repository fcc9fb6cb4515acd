"""An enumeration of strings that behaves alike on every Python. `enum.StrEnum` needs 3.11."""

import enum


class StrEnum(str, enum.Enum):
    """A base for enumerations whose members are strings, and print as their values."""

    def __str__(self) -> str:
        return self.value
