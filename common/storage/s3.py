"""A store on S3-compatible storage. The endpoint and keys come from the AWS_* environment variables."""

import os
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, repeat
from typing import Any

import numpy as np
from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError
from obstore.store import S3Store

from dflash_pipeline.common.errors import Unreachable, UserError, first_line

from .files import Bytes
from .open_file import FileVersion

LEASE_SECONDS = 15


class BucketStore:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        has_instance_keys = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "true"
        if "AWS_ACCESS_KEY_ID" not in os.environ and not has_instance_keys:
            raise UserError(f"There are no keys for {url}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL", "")
        with self._reaching():
            self.client = S3Store.from_url(
                self.url,
                config={"endpoint": endpoint} if endpoint else None,
                client_options={"allow_http": endpoint.startswith("http://"), "timeout": "600s"},
            )

    def __reduce__(self) -> tuple[type, tuple[str]]:
        """Another process makes its own client, so that no key travels in a pickle."""
        return BucketStore, (self.url,)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except BaseError as error:
            raise Unreachable(
                f"Cannot use {self.url}: {first_line(error)}\nCheck that the bucket exists, and "
                "AWS_ENDPOINT_URL, AWS_REGION, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            ) from error

    def stream(self, key: str) -> Iterator[bytes]:
        with self._reaching():
            yield from map(bytes, self.client.get(key).stream())

    def read_into(self, key: str, offset: int, groups: Sequence[Sequence[Bytes]]) -> Iterator[FileVersion]:
        """One request serves all the groups."""
        buffers = list(chain.from_iterable(groups))
        data, version = self._read_range(key, offset, offset + sum(buffer.nbytes for buffer in buffers))
        for buffer in buffers:
            piece = data[: buffer.nbytes]
            buffer[: len(piece)] = piece
            data = data[buffer.nbytes :]
        yield from repeat(version, len(groups))

    def _read_range(self, key: str, start: int, stop: int) -> tuple[np.ndarray, FileVersion]:
        """As much of the range as the file has, and the file's version."""
        with self._reaching():
            try:
                reply = self.client.get(key, options={"range": (start, stop)})
            except BaseError:
                version = _version(self.client.head(key))
                if version.size <= start:
                    return np.empty(0, np.uint8), version
                raise
            version = _version(reply.meta)
            return np.frombuffer(memoryview(reply.bytes()), np.uint8), version

    def write(self, key: str, parts: Iterable[Bytes]) -> None:
        with self._reaching():
            self.client.put(key, b"".join(parts))

    def exists(self, key: str) -> bool:
        with self._reaching(), suppress(FileNotFoundError):
            self.client.head(key)
            return True
        return False

    def delete(self, key: str) -> None:
        with self._reaching(), suppress(FileNotFoundError):
            self.client.delete(key)

    def sizes(self, folder: str = "") -> dict[str, int]:
        with self._reaching():
            return {entry["path"]: entry["size"] for page in self.client.list(folder or None) for entry in page}

    def free_bytes(self) -> None:
        return None

    @contextmanager
    def lock(self, key: str, busy: str) -> Iterator[None]:
        """A lease: its holder keeps rewriting the object, so one that stays unchanged was left by a dead process.

        Releasing empties it. Like a folder's lock file it stays, and marks the place as a cache.
        """
        self._take_lease(key, busy)
        released = threading.Event()
        renewer = threading.Thread(target=self._renew_lease, args=[key, released], daemon=True)
        renewer.start()
        try:
            yield
        finally:
            released.set()
            renewer.join()
            self.write(key, [])

    def is_locked(self, key: str) -> bool:
        with self._reaching(), suppress(FileNotFoundError):
            lease = self.client.head(key)
            return lease["size"] > 0 and time.time() - lease["last_modified"].timestamp() < LEASE_SECONDS
        return False

    def _take_lease(self, key: str, busy: str) -> None:
        with self._reaching():
            with suppress(AlreadyExistsError, PreconditionError):
                self._write_lease(key, "create")
                return
            seen = self.client.head(key)
            if seen["size"]:  # it was not released, so see whether anyone renews it
                time.sleep(LEASE_SECONDS)
            try:
                self._write_lease(key, {"e_tag": seen["e_tag"]})
            except (PreconditionError, FileNotFoundError):
                raise UserError(busy) from None

    def _renew_lease(self, key: str, released: threading.Event) -> None:
        while not released.wait(LEASE_SECONDS / 5):
            with suppress(BaseError):  # the next renewal may get through
                self._write_lease(key, "overwrite")

    def _write_lease(self, key: str, mode: Any) -> None:
        self.client.put(key, uuid.uuid4().bytes, mode=mode)


def _version(meta: Any) -> FileVersion:
    return FileVersion(meta["size"], meta["e_tag"] or str(meta["last_modified"]))
