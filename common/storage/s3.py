"""A cache on S3-compatible storage. The endpoint and keys come from the AWS_* environment variables."""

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

from dflash_pipeline.common.errors import UserError

LEASE_SECONDS = 15


class BucketStore:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true" and "AWS_ACCESS_KEY_ID" not in os.environ:
            raise UserError(f"There are no keys for {url}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL", "")
        with self._reaching():
            self.client = S3Store.from_url(
                self.url,
                config={"endpoint": endpoint} if endpoint else None,
                client_options={"allow_http": endpoint.startswith("http://"), "timeout": "600s"},
            )

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except BaseError as error:
            raise UserError(
                f"Cannot use {self.url}: {str(error).splitlines()[0]}\nCheck that the bucket exists, and "
                "AWS_ENDPOINT_URL, AWS_REGION, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            ) from error

    def stream(self, key: str) -> Iterator[bytes]:
        with self._reaching():
            yield from map(bytes, self.client.get(key).stream())

    def read_into(self, key: str, offset: int, groups: Sequence[Sequence[np.ndarray]]) -> Iterator[int]:
        buffers = list(chain.from_iterable(groups))
        yield from repeat(self._fill(key, offset, buffers), len(groups))

    def _fill(self, key: str, offset: int, buffers: list[np.ndarray]) -> int:
        with self._reaching():
            try:
                reply = self.client.get(key, options={"range": (offset, offset + sum(b.nbytes for b in buffers))})
            except BaseError:
                if (size := self.client.head(key)["size"]) <= offset:  # truncated before the range
                    return size
                raise
            size, data = reply.meta["size"], np.frombuffer(memoryview(reply.bytes()), np.uint8)
        for buffer in buffers:
            piece, data = data[: buffer.nbytes], data[buffer.nbytes :]
            buffer[: len(piece)] = piece
        return size

    def write(self, key: str, parts: Iterable[Any]) -> None:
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

        def claim(mode: Any) -> None:
            self.client.put(key, uuid.uuid4().bytes, mode=mode)

        def renew() -> None:
            while not released.wait(LEASE_SECONDS / 5):
                with suppress(BaseError):  # the next renewal may get through
                    claim("overwrite")

        with self._reaching():
            try:
                claim("create")
            except (AlreadyExistsError, PreconditionError):
                seen = self.client.head(key)
                time.sleep(LEASE_SECONDS if seen["size"] else 0)
                try:
                    claim({"e_tag": seen["e_tag"]})
                except (PreconditionError, FileNotFoundError):
                    raise UserError(busy) from None
        released = threading.Event()
        renewer = threading.Thread(target=renew, daemon=True)
        renewer.start()
        try:
            yield
        finally:
            released.set()
            renewer.join()
            self.write(key, [])
