"""A store on S3-compatible storage."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, repeat
from typing import Any

import numpy as np
from obstore.exceptions import BaseError
from obstore.store import S3Store

from dflash_pipeline.common.errors import Unreachable, first_line

from .bucket import Bucket, status_code
from .files import Bytes
from .lease import Lease, is_held
from .open_file import FileVersion

PART_BYTES = 5 << 20  # a longer file is uploaded in parts
PAST_THE_END = 416  # the HTTP status


class BucketStore:
    """While it holds a lock, it and its pickled copies make sure of the lease before each change."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._bucket = Bucket(self.url)
        self._lease: Lease | None = None

    def stream(self, key: str) -> Iterator[bytes]:
        download = _Download(self.url, key)
        while piece := self._bucket.call(key, download.next_piece):
            yield piece

    def read_into(self, key: str, offset: int, groups: Sequence[Sequence[Bytes]]) -> Iterator[FileVersion]:
        """One request serves all the groups."""
        buffers = list(chain.from_iterable(groups))
        stop = offset + sum(buffer.nbytes for buffer in buffers)
        data, version = self._bucket.call(key, lambda client: _read_range(client, key, offset, stop))
        for buffer in buffers:
            piece = data[: buffer.nbytes]
            buffer[: len(piece)] = piece
            data = data[buffer.nbytes :]
        yield from repeat(version, len(groups))

    def write(self, key: str, parts: Iterable[Bytes]) -> None:
        data = b"".join(parts)

        def put(client: S3Store) -> None:
            self._require_lease()
            client.put(key, data, chunk_size=PART_BYTES)

        try:
            self._bucket.call(key, put, in_parts=len(data) > PART_BYTES)
        except FileNotFoundError as error:  # of the bucket, or of an upload that the server has dropped
            raise Unreachable(f"Cannot write {self.url}/{key}: {first_line(error)}") from error

    def exists(self, key: str) -> bool:
        with suppress(FileNotFoundError):
            self._bucket.call(key, lambda client: client.head(key))
            return True
        return False

    def delete(self, key: str) -> None:
        def delete(client: S3Store) -> None:
            self._require_lease()
            with suppress(FileNotFoundError):
                client.delete(key)

        self._bucket.call(key, delete)

    def discard(self, key: str) -> None:
        self.delete(key)

    def sizes(self, folder: str = "") -> dict[str, int]:
        def list_all(client: S3Store) -> dict[str, int]:
            return {entry["path"]: entry["size"] for page in client.list(folder or None) for entry in page}

        return self._bucket.call(folder, list_all, in_parts=True)

    def names(self, folder: str) -> set[str]:
        return {key.removeprefix(f"{folder}/").partition("/")[0] for key in self.sizes(folder)}

    def free_bytes(self) -> None:
        return None

    @contextmanager
    def lock(self, key: str, busy: str) -> Iterator[None]:
        lease = Lease(self._bucket, key)
        with lease.held(busy):
            self._lease = lease
            try:
                yield
            finally:
                self._lease = None

    def is_locked(self, key: str) -> bool:
        return is_held(self._bucket, key)

    def _require_lease(self) -> None:
        """Before every attempt, since the lease may have been lost during the wait for this one."""
        if self._lease:
            self._lease.require()


class _Download:
    """A file that is read in pieces, and asked for again from where its body was cut off."""

    def __init__(self, url: str, key: str) -> None:
        self.url = url
        self.key = key
        self._offset = 0
        self._version: FileVersion | None = None
        self._pieces: Iterator | None = None

    def next_piece(self, client: S3Store) -> bytes:
        """Empty at the end."""
        if self._version and self._offset == self._version.size:
            return b""
        pieces = self._pieces or self._request(client)
        self._pieces = None  # until they prove to be unbroken
        piece = bytes(next(pieces, b""))
        self._pieces = pieces
        self._offset += len(piece)
        return piece

    def _request(self, client: S3Store) -> Iterator:
        options: Any = {"range": {"offset": self._offset}} if self._offset else None
        reply = client.get(self.key, options=options)
        version = _version(reply.meta)
        if self._offset and version != self._version:
            raise Unreachable(f"{self.url}/{self.key} changed while it was being read. Run the same command again.")
        self._version = version
        return iter(reply.stream())


def _read_range(client: S3Store, key: str, start: int, stop: int) -> tuple[np.ndarray, FileVersion]:
    """As much of the range as the file has."""
    try:
        reply = client.get(key, options={"range": (start, stop)})
    except BaseError as error:
        if status_code(error) not in (PAST_THE_END, None):
            raise
        version = _version(client.head(key))
        if version.size > start:
            raise
        return np.empty(0, np.uint8), version
    version = _version(reply.meta)
    return np.frombuffer(memoryview(reply.bytes()), np.uint8), version


def _version(meta: Any) -> FileVersion:
    return FileVersion(meta["size"], meta["e_tag"] or str(meta["last_modified"]))
