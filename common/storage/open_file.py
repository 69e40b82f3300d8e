"""A file that is read at given offsets, and opened anew after an error that may pass."""

import errno
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .retries import retried


class FileVersion(NamedTuple):
    size: int
    tag: str  # changes when the file is replaced


class OpenFile:
    def __init__(self, path: Path | str) -> None:
        self.path = path
        self.version = FileVersion(0, "")  # of the file that the last read came from
        self._descriptor: int | None = None

    def fill(self, buffers: Sequence[Any], offset: int) -> int:
        """Reads until the buffers of bytes are full or the file ends, and returns how many bytes that was."""
        return retried(lambda: self._fill_or_close(buffers, offset))

    def close(self) -> None:
        descriptor = self._descriptor
        self._descriptor = None
        if descriptor is not None:
            os.close(descriptor)

    def _fill_or_close(self, buffers: Sequence[Any], offset: int) -> int:
        try:
            return self._fill(buffers, offset)
        except OSError:
            self.close()  # a stale handle stays stale
            raise

    def _fill(self, buffers: Sequence[Any], offset: int) -> int:
        if self._descriptor is None:
            self._descriptor = os.open(self.path, os.O_RDONLY)
            status = os.fstat(self._descriptor)
            self.version = FileVersion(status.st_size, f"{status.st_ino}-{status.st_mtime_ns}")
        wanted = min(sum(map(len, buffers)), self.version.size - offset)
        filled = os.preadv(self._descriptor, buffers, offset)
        while filled < wanted:
            count = os.preadv(self._descriptor, _after(buffers, filled), offset + filled)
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
