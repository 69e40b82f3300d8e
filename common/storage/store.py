"""Where a cache's files live: a folder or a bucket. Keys are relative paths with slashes."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.printable import without_queries
from dflash_pipeline.common.settings import Location

from .files import Bytes
from .folder import FolderStore
from .open_file import FileVersion


class Store(Protocol):
    """Every method retries errors that may pass, and then raises `Unreachable`. An error is never absence."""

    url: str

    def stream(self, key: str) -> Iterator[Bytes]:
        """The file's bytes in pieces. Like `read_into`, raises FileNotFoundError if there is none."""

    def read_into(self, key: str, offset: int, groups: Sequence[Sequence[Bytes]]) -> Iterator[FileVersion]:
        """Fills the groups of buffers in turn. After each it yields the version of the file that it came from."""

    def write(self, key: str, parts: Iterable[Bytes]) -> None:
        """Writes atomically and durably."""

    def exists(self, key: str) -> bool: ...

    def delete(self, key: str) -> None: ...

    def discard(self, key: str) -> None:
        """As `delete`, with what killed writes of the file have left, and with its folder if that is then empty."""

    def sizes(self, folder: str = "") -> dict[str, int]:
        """The size of every file below a folder, by key."""

    def names(self, folder: str) -> set[str]:
        """Of what is directly in a folder. On a disk this is much quicker than `sizes`, which asks for each file."""

    def free_bytes(self) -> int | None:
        """None where there is no limit, or no telling."""

    def lock(self, key: str, busy: str) -> AbstractContextManager[None]:
        """Keeps other commands out until the context ends. Raises the message `busy` if one is in."""

    def is_locked(self, key: str) -> bool:
        """Whether a live command holds the lock. It answers at once, and changes nothing."""


def open_store(location: Location) -> Store:
    url = os.fspath(location).removeprefix("file://")
    if url.startswith("s3://"):
        from .s3 import BucketStore

        return BucketStore(url)
    if "://" in url:
        raise UserError(f"Cannot open {without_queries(url)}: a cache is a folder or an s3:// URL.")
    return FolderStore(url)


def read_whole(store: Store, key: str) -> bytes:
    return b"".join(store.stream(key))
