"""A file that is read at given offsets, and opened anew after an error that may pass."""

import errno
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

from .retries import retried


class FileVersion(NamedTuple):
    size: int
    tag: str  # changes when the file is replaced


class OpenFile:
    def __init__(self, path: Path | str) -> None:
        self.path = path
        self._descriptor: int | None = None
        self.version = retried(self._open)  # of the file that the last read came from

    def fill(self, buffers: Sequence[Any], offset: int) -> int:
        """Reads until the buffers of bytes are full or the file ends, and returns how many bytes that was."""
        return retried(lambda: self._fill(buffers, offset))

    def close(self) -> None:
        if self._descriptor is not None:
            with suppress(OSError):  # nothing was written, so nothing is lost
                os.close(self._descriptor)
        self._descriptor = None

    def _open(self) -> FileVersion:
        try:
            self._descriptor = os.open(self.path, os.O_RDONLY)
            status = os.fstat(self._descriptor)
        except OSError:
            self.close()
            raise
        return FileVersion(status.st_size, f"{status.st_ino}-{status.st_mtime_ns}")

    def _fill(self, buffers: Sequence[Any], offset: int) -> int:
        if self._descriptor is None:
            self.version = self._open()
        wanted = min(sum(map(len, buffers)), self.version.size - offset)
        try:
            return _read_at_least(cast(int, self._descriptor), buffers, offset, wanted)
        except OSError:
            self.close()  # a stale handle stays stale
            raise


def _read_at_least(descriptor: int, buffers: Sequence[Any], offset: int, wanted: int) -> int:
    filled = os.preadv(descriptor, buffers, offset)
    while filled < wanted:
        count = os.preadv(descriptor, _after(buffers, filled), offset + filled)
        if not count:
            raise OSError(errno.EIO, "The file ended before its stated size")
        filled += count
    return filled


def _after(buffers: Sequence[Any], count: int) -> list[memoryview]:
    """The buffers without their first `count` bytes."""
    rest = []
    for buffer in buffers:
        if count < len(buffer):
            rest.append(memoryview(buffer)[count:])
        count = max(count - len(buffer), 0)
    return rest
