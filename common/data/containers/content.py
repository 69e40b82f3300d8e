"""What a container finds in a file, and how large that may be."""

from collections.abc import Callable
from typing import Any, NamedTuple

from dflash_pipeline.common.errors import RowError

MAX_ROW_CHARS = 64 << 20
Content = str | dict[str, Any] | RowError  # JSON text, a parsed row, or why there is none
IsRead = Callable[[str], bool]  # whether any form reads the column of this name


class Found(NamedTuple):
    line: int  # where the row starts, counted from 1. A table without lines counts its rows.
    content: Content


class BrokenFile(Exception):
    """The file cannot be read on from here, because there is no telling where its next row starts."""


def too_large() -> RowError:
    return RowError(f"the row is over {MAX_ROW_CHARS >> 20} MB")


def size_of(value: Any) -> int:
    """About how many characters a row's content has."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict):
        return sum(map(size_of, value.values()))
    if isinstance(value, list):
        return sum(map(size_of, value))
    return 1
