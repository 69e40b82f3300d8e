"""Rows that a program gives as Python values. They become JSON text, and are then read like a file's."""

import json
from collections.abc import Iterable, Iterator, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from dflash_pipeline.common.errors import RowError

from .content import MAX_ROW_CHARS, Content, Found, IsRead, too_large


def python_rows(rows: Iterable[Any], is_read: IsRead) -> Iterator[Found]:
    for number, row in enumerate(rows, 1):
        yield Found(number, _as_json(row, is_read))


def _as_json(row: Any, is_read: IsRead) -> Content:
    if isinstance(row, RowError):
        return row
    if isinstance(row, Mapping):  # the other columns may hold anything, such as images. Their names help in messages.
        row = {str(name): value if is_read(str(name)) else None for name, value in row.items()}
    try:
        text = json.dumps(row, default=_as_plain_value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        return RowError(f"the row cannot be written as JSON ({error})")
    return too_large() if len(text) > MAX_ROW_CHARS else text


def _as_plain_value(value: Any) -> Any:
    if isinstance(value, date | time | timedelta | Decimal | UUID):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # numpy's and torch's arrays and numbers
        return value.tolist()
    raise TypeError(f"it holds a value of type {type(value).__name__}")
