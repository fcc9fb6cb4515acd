"""Read a JSON object that a person wrote, with errors that say where and what."""

import difflib
import enum
import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from ai_quant.base.text import printable
from ai_quant.errors import RecipeError, one_line, suggest

Member = TypeVar("Member", bound=enum.Enum)
REQUIRED: Any = object()
_ACCEPTED: dict[type, Any] = {dict: Mapping, list: list | tuple}
_KINDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    dict: "an object",
    list: "a list",
}
_QUOTED = re.compile(r"\s*(-?[0-9][0-9.]*|true|false)\s*", re.IGNORECASE)
_COMMENT_KEY = re.compile(r"//.*|[_$]?(comments?|notes?|remarks?|description)[0-9]*", re.IGNORECASE)


def shown(value: Any) -> str:
    """Return a value as a message quotes it: short JSON on one line."""
    return one_line(printable(json.dumps(value, default=str, ensure_ascii=False)), 60)


def plain(value: Any) -> Any:
    """Return `value` as JSON values. It may hold NumPy arrays, and objects that have `to_json`."""
    if hasattr(value, "to_json"):
        return value.to_json()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def listed(value: Any) -> Sequence[Any]:
    """Return a list as it is, and any other value as a list of one."""
    return value if isinstance(value, list | tuple) else [value]


def pick(value: Any, choices: Iterable[str], where: str) -> str:
    """Return the choice that `value` names, in any letter case."""
    known = list(choices)
    written = value.value if isinstance(value, enum.Enum) else value
    text = unicodedata.normalize("NFKC", str(written)).strip()
    if text in known:
        return text
    for choice in known:
        if choice.lower() == text.lower():
            return choice
    raise RecipeError(f"{where}: {shown(value)} is unknown; {suggest(text, known)}")


def resembles(key: Any, known: Iterable[str]) -> bool:
    """Return whether `key` is one of `known`, or a likely misspelling of one."""
    return bool(difflib.get_close_matches(str(key)[:200].lower(), known, n=1, cutoff=0.65))


def member(enumeration: type[Member], value: Any, where: str) -> Member:
    """Return the member of an enum that `value` names, in any letter case."""
    return enumeration(pick(value, (item.value for item in enumeration), where))


class Fields:
    """A JSON object, with the place that messages give for it: a file or a rule, then a path of keys."""

    def __init__(self, value: Any, place: str, path: str = "") -> None:
        self.place = place
        self._path = path
        if not isinstance(value, Mapping):
            raise RecipeError(f"{self.where()}: {shown(value)} is not an object; write it as {{...}}")
        self.values: Mapping[str, Any] = value

    def where(self, key: str = "") -> str:
        """Return the place of the object, or of one of its keys, for a message."""
        return _joined(", ", self.place, _joined(".", self._path, key))

    def get(self, key: str, kind: type = object, default: Any = REQUIRED) -> Any:
        """Return the value of `key`, which must be of `kind`. A null counts as absent."""
        value = self.values.get(key)
        if value is None and default is REQUIRED:
            near = difflib.get_close_matches(key, [str(k) for k in self.values if k != key], n=1, cutoff=0.7)
            fix = f'is "{near[0]}" a misspelling of it?' if near else "add it"
            raise RecipeError(f'{self.where()}: "{key}" is missing; {fix}')
        if value is None:
            return default
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if is_number and abs(value) < 1e300:  # which leaves out NaN, infinity and integers too large for a float
            if kind is float:
                return float(value)
            if kind is int and value == int(value):
                return int(value)
        if kind in (int, float) or not isinstance(value, _ACCEPTED.get(kind, kind)):
            hint = ", without quotes" if isinstance(value, str) and _QUOTED.fullmatch(value) else ""
            raise RecipeError(f"{self.where(key)}: {shown(value)} is not valid; give {_KINDS[kind]}{hint}")
        return value

    def texts(self, key: str) -> tuple[str, ...]:
        """Return the list of texts under `key`. One text may stand without its list."""
        items = listed(self.get(key, default=()))
        for item in items:
            if not isinstance(item, str):
                raise RecipeError(f"{self.where(key)}: {shown(item)} is not valid; give text, or a list of texts")
        return tuple(items)

    def choice(self, key: str, choices: Iterable[str], default: Any = REQUIRED) -> Any:
        """Return which of `choices` the value of `key` names."""
        value = self.get(key, default=default)
        return value if value is default else pick(value, choices, self.where(key))

    def member(self, key: str, default: Member) -> Member:
        """Return the member of the enum of `default` that the value of `key` names."""
        return member(type(default), self.get(key, default=default), self.where(key))

    def child(self, key: str, default: Any = REQUIRED) -> "Fields":
        """Return the object under `key`."""
        return Fields(self.get(key, default=default), self.place, _joined(".", self._path, key))

    def check_version(self, known: int) -> None:
        """Refuse an object whose format version is not `known`."""
        version = self.get("version", int)
        if version != known:
            raise RecipeError(f"{self.where('version')}: {version} is unknown; write {known}, or upgrade ai_quant")

    def allow_only(self, known: Collection[str], suggested: Collection[str] = ()) -> None:
        """Refuse a key that is not `known`, unless it stands for a comment."""
        for key in self.values:
            if key not in known and not _COMMENT_KEY.fullmatch(str(key)):
                raise RecipeError(
                    f"{self.where()}: the key {shown(key)} is unknown; {suggest(key, suggested or known)}"
                )


def _joined(separator: str, *parts: str) -> str:
    return separator.join(part for part in parts if part)
