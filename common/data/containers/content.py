"""What a container finds in a file, and how large that may be."""

from typing import Any, NamedTuple

from dflash_pipeline.common.errors import RowError

MAX_ROW_CHARS = 64 << 20
Content = str | dict[str, Any] | RowError  # JSON text, a parsed row, or why there is none


class Found(NamedTuple):
    line: int  # where the row starts, counted from 1. A table without lines counts its rows.
    content: Content


class BrokenFile(Exception):
    """The file cannot be read on from here, because there is no telling where its next row starts."""
