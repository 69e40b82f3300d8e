"""A lock on a bucket. Its holder keeps rewriting one object, so one that stays unchanged was left by a dead process.

The object starts with its holder's name. Every write of it is conditional on the version that was just read, so no
command can renew or release another's lease. Releasing empties it: like a folder's lock file it stays, and marks the
place as a cache.
"""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from obstore.exceptions import AlreadyExistsError, PreconditionError
from obstore.store import S3Store

from dflash_pipeline.common.console import say
from dflash_pipeline.common.errors import LeaseLost, Unreachable, UserError

from .bucket import Bucket
from .retries import impatient

LEASE_SECONDS = 15.0
RENEWALS = 5  # within that time


class _Seen(NamedTuple):
    content: bytes
    condition: Any  # under which a write replaces just this


@dataclass(frozen=True)
class Lease:
    bucket: Bucket
    key: str
    holder: bytes = field(default_factory=lambda: uuid.uuid4().hex.encode())

    @contextmanager
    def held(self, busy: str) -> Iterator[None]:
        self._take(busy)
        ended = threading.Event()
        renewer = threading.Thread(target=self._keep_renewing, args=[ended], daemon=True)
        renewer.start()
        try:
            yield
        finally:
            ended.set()
            renewer.join()
            was_ours = self._release()
        if not was_ours:
            raise self._lost()

    def require(self) -> None:
        """Raises unless the lease is still ours. It waits for a server that is down, since only the server knows."""
        self._read_own()

    def _take(self, busy: str) -> None:
        seen = self._read()
        if seen.content:  # it was not released, so see whether anyone renews it
            time.sleep(LEASE_SECONDS)
        self._replace(seen, self._new_content())
        if not self._read().content.startswith(self.holder):
            raise UserError(busy)

    def _keep_renewing(self, ended: threading.Event) -> None:
        """A renewal never backs off for long, or the lease would lapse even after the server is back."""
        while not ended.wait(LEASE_SECONDS / RENEWALS):
            try:
                with impatient(), suppress(Unreachable):  # the next renewal may get through
                    self._replace(self._read_own(), self._new_content())
            except LeaseLost as loss:
                say(str(loss))
                return

    def _release(self) -> bool:
        """False if another command has it. A lease that cannot be released lapses by itself."""
        try:
            with impatient(), suppress(Unreachable):
                self._replace(self._read_own(), b"")
        except LeaseLost:
            return False
        return True

    def _new_content(self) -> bytes:
        """Never the same twice, since the ETag is a checksum of it."""
        return self.holder + uuid.uuid4().hex.encode()

    def _read_own(self) -> _Seen:
        seen = self._read()
        if not seen.content.startswith(self.holder):
            raise self._lost()
        return seen

    def _read(self) -> _Seen:
        def read(client: S3Store) -> _Seen:
            reply = client.get(self.key)
            condition = {"e_tag": reply.meta["e_tag"]}
            return _Seen(bytes(reply.bytes()), condition)

        try:
            return self.bucket.call(self.key, read)
        except FileNotFoundError:
            return _Seen(b"", "create")

    def _replace(self, seen: _Seen, content: bytes) -> None:
        """A refusal proves nothing, as it may answer the repeat of a write that got through. Only a read tells."""

        def replace(client: S3Store) -> None:
            with suppress(AlreadyExistsError, PreconditionError, FileNotFoundError):
                client.put(self.key, content, mode=seen.condition)

        self.bucket.call(self.key, replace)

    def _lost(self) -> LeaseLost:
        return LeaseLost(
            f"This command has lost its lease on {self.bucket.url}, and writes no more. Another command took it over "
            f"while it could not be renewed, or {self.key} was deleted. Let that command finish, or run this one again."
        )


def is_held(bucket: Bucket, key: str) -> bool:
    """It compares the server's clock with this machine's, so as not to wait for a renewal."""
    with suppress(FileNotFoundError):
        lease = bucket.call(key, lambda client: client.head(key))
        return lease["size"] > 0 and time.time() - lease["last_modified"].timestamp() < LEASE_SECONDS
    return False
