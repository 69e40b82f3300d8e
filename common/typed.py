"""From parsed JSON to typed values, for files whose content cannot be taken on trust."""

import math
import reprlib
from dataclasses import MISSING, fields, is_dataclass
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

T = TypeVar("T")
LARGEST_INTEGER = 2**63 - 1


def as_type(kind: type[T], content: Any, name: str = "content") -> T:
    """Builds dataclasses from objects, ignoring unknown keys. A ValueError names the part that does not fit."""
    return _convert(kind, content, name)


def _convert(kind: Any, value: Any, name: str) -> Any:
    container = get_origin(kind)
    inner = get_args(kind)
    if container is UnionType:  # always `kind | None`
        return None if value is None else _convert(inner[0], value, name)
    if container in (list, tuple) and isinstance(value, list | tuple):
        return container(_convert(inner[0], item, name) for item in value)
    if container is dict and isinstance(value, dict):
        return {key: _convert(inner[1], item, key) for key, item in value.items()}
    if is_dataclass(kind) and isinstance(value, dict):
        return _build(kind, value)
    if kind is Any or _is_plain(kind, value):
        return value
    raise ValueError(f"{name} cannot be {reprlib.repr(value)}")


def _build(kind: Any, content: dict[str, Any]) -> Any:
    values = {}
    for field in fields(kind):
        if field.name in content:
            values[field.name] = _convert(field.type, content[field.name], field.name)
        elif field.default is MISSING and field.default_factory is MISSING:
            raise ValueError(f"{field.name} is missing")
    return kind(**values)


def _is_plain(kind: Any, value: Any) -> bool:
    if type(value) is int:
        return kind in (int, float) and abs(value) <= LARGEST_INTEGER
    if type(value) is float:
        return kind is float and math.isfinite(value)
    return type(value) is kind
