"""Where a cache's files live: a folder, or a bucket (s3.py). Keys are relative paths with slashes."""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.settings import Location

from . import files


class Store(Protocol):
    url: str

    def stream(self, key: str) -> Iterator[bytes]:
        """The file's bytes in pieces. Like `read_into`, raises FileNotFoundError if there is none."""

    def read_into(self, key: str, offset: int, groups: Sequence[Sequence[np.ndarray]]) -> Iterator[int]:
        """Fills the groups of buffers in turn. After each it yields the size of the whole file."""

    def write(self, key: str, parts: Iterable[Any]) -> None:
        """Writes atomically and durably."""

    def exists(self, key: str) -> bool: ...

    def delete(self, key: str) -> None: ...

    def sizes(self, folder: str = "") -> dict[str, int]:
        """The size of every file below a folder, by key."""

    def free_bytes(self) -> int | None: ...

    def lock(self, key: str, busy: str) -> AbstractContextManager[None]: ...


class FolderStore:
    def __init__(self, path: str) -> None:
        self.root = Path(path).expanduser().absolute()
        self.url = str(self.root)
        if self.root.is_file():
            raise UserError(f"{path} is a file, and a cache is a folder.")

    def stream(self, key: str) -> Iterator[bytes]:
        return files.stream(self.root / key)

    def read_into(self, key: str, offset: int, groups: Sequence[Sequence[Any]]) -> Iterator[int]:
        descriptor = os.open(f"{self.url}/{key}", os.O_RDONLY)
        try:
            size = os.fstat(descriptor).st_size
            for group in groups:
                offset += os.preadv(descriptor, group, offset)
                yield size
        finally:
            os.close(descriptor)

    def write(self, key: str, parts: Iterable[Any]) -> None:
        files.write_atomic(self.root / key, parts)

    def exists(self, key: str) -> bool:
        with files.reading(self.root / key):
            return (self.root / key).is_file()

    def delete(self, key: str) -> None:
        with files.writing(self.root / key):
            (self.root / key).unlink(missing_ok=True)

    def sizes(self, folder: str = "") -> dict[str, int]:
        found = {}
        for parent, _, names in os.walk(self.root / folder, followlinks=True):
            for path in (f"{parent}/{name}" for name in names):
                try:
                    found[path[len(self.url) + 1 :]] = os.stat(path).st_size
                except FileNotFoundError:  # a running extraction has just renamed it
                    continue
        return found

    def free_bytes(self) -> int:
        return shutil.disk_usage(next(path for path in (self.root, *self.root.parents) if path.exists())).free

    def lock(self, key: str, busy: str) -> AbstractContextManager[None]:
        return files.locked(self.root / key, busy)


def open_store(location: Location) -> Store:
    url = os.fspath(location).removeprefix("file://")
    if url.startswith("s3://"):
        from .s3 import BucketStore

        return BucketStore(url)
    if "://" in url:
        raise UserError(f"Cannot open {url}: a cache is a folder or an s3:// URL.")
    return FolderStore(url)


def read(store: Store, key: str) -> bytes:
    with files.reading(f"{store.url}/{key}"):
        return b"".join(store.stream(key))
