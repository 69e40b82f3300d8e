"""The values inside a row, as the type that is needed. A list or an object may also come as JSON text."""

import json
import math
from collections.abc import Iterable
from typing import Any

from dflash_pipeline.common.errors import RowError

TEXT_PARTS = ("text", "input_text", "output_text")


def parse_json(text: str, what: str = "JSON") -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise RowError(f"invalid {what} ({error})") from None


def is_missing(value: Any) -> bool:
    """pandas gives NaN for an empty cell, and Python's JSON keeps it."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_list(value: Any, name: str) -> list[Any]:
    """A lone object counts as a list of one."""
    if isinstance(value, str):
        value = parse_json(value, f"JSON in {name}")
    if isinstance(value, dict):
        return [value]
    if not isinstance(value, list):
        raise RowError(f"{name} is not a list")
    return value


def as_object(value: Any, name: str) -> dict[str, Any]:
    if isinstance(value, str):
        value = parse_json(value, f"JSON in {name}")
    if not isinstance(value, dict):
        raise RowError(f"expected an object in {name}")
    return value


def as_text(value: Any) -> str:
    """Text, a number, or the typed parts in which APIs give a message's content."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    parts = value if isinstance(value, list) else [value]
    return "".join(_text_of_part(part) for part in parts)


def _text_of_part(part: Any) -> str:
    if isinstance(part, dict):
        if part.get("type", "text") not in TEXT_PARTS:
            raise RowError(f"the content has a part that is not text ({str(part['type'])[:40]})")
        part = part.get("text")
    if not isinstance(part, str):
        raise RowError("the content is not text")
    return part


def first_filled(values: dict[str, Any], names: Iterable[str]) -> Any:
    """The first of the named values that is not empty, or None."""
    for name in names:
        if values.get(name) not in (None, "", []):
            return values[name]
    return None


def require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RowError("the text has a lone surrogate, or bytes that are not UTF-8; check --encoding") from None
