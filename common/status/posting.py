"""Keeping a job's bulletin up to date. A bulletin that cannot be written never fails the job."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.storage import files
from dflash_pipeline.common.storage.folder import FolderStore
from dflash_pipeline.common.storage.retries import impatient
from dflash_pipeline.common.storage.store import Store

from .bulletin import PERIOD_SECONDS, Bulletin, News, read_bulletin, write_bulletin

RATE_SECONDS = 900  # the rate is a mean over about this long
LAST_WORD_SECONDS = 5  # the disk may be the very thing that hangs
ERROR_CHARACTERS = 4000
_amending = threading.Lock()


@contextmanager
def reporting(store: Store, key: str) -> Iterator[None]:
    """For the process that holds the job's lock. The bulletin keeps the error that ends it, and goes on success."""
    _amend(store, key, lambda old: Bulletin(started=time.time(), error=old.error, failed=old.failed))
    try:
        yield
    except BaseException as error:
        note_error(store, key, _cause(error))
        raise
    with _amending, suppress(UserError, OSError):  # a last post may still be on its way
        store.delete(key)
        if isinstance(store, FolderStore):
            files.delete_partials(store.root / key)


def retire(store: Store, key: str) -> None:
    """For a command that has just taken the lock. Without this, a killed command's silence would look like its own."""
    with _amending, impatient(), suppress(UserError, OSError):
        old = read_bulletin(store, key)
        if old and old.posted is not None:
            write_bulletin(store, key, replace(old, posted=None, rate=None))


def note_error(store: Store, key: str, text: str) -> None:
    """A command's first error is kept, since those that follow it are its effects."""

    def with_error(old: Bulletin) -> Bulletin:
        if old.has_own_error:
            return old
        return replace(old, error=text[:ERROR_CHARACTERS], failed=time.time())

    writer = threading.Thread(target=_amend, args=[store, key, with_error], daemon=True)
    writer.start()
    writer.join(LAST_WORD_SECONDS)


@contextmanager
def posting(store: Store, key: str, news: Callable[[], News]) -> Iterator[None]:
    """Meanwhile a thread calls `news` every few seconds, and posts it."""
    ended = threading.Event()
    pace = _Pace()

    def post(more_is_due: bool) -> None:
        with suppress(Exception):  # `news` looks at what other threads are changing, and the next look may do
            latest = news()
            pace.note(latest)
            posted = time.time() if more_is_due else None
            _amend(store, key, lambda old: replace(old, news=latest, posted=posted, rate=pace.rate()))

    def keep_posting() -> None:
        post(more_is_due=True)
        while not ended.wait(PERIOD_SECONDS):
            post(more_is_due=True)
        post(more_is_due=False)

    thread = threading.Thread(target=keep_posting, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(LAST_WORD_SECONDS)


class _Pace:
    """The recent rate. Its clock starts at the first progress, so loading and warm-up do not count."""

    def __init__(self) -> None:
        self._done: int | None = None
        self._advances: deque[News] = deque()

    def note(self, news: News) -> None:
        if self._done is not None and news.done > self._done:
            self._advances.append(news)
        self._done = news.done
        while len(self._advances) > 2 and self._advances[-1].moved - self._advances[1].moved > RATE_SECONDS:
            self._advances.popleft()

    def rate(self) -> float | None:
        if not self._advances:
            return None
        first = self._advances[0]
        last = self._advances[-1]
        if last.moved <= first.moved:
            return None
        return (last.done - first.done) / (last.moved - first.moved)


def _amend(store: Store, key: str, change: Callable[[Bulletin], Bulletin]) -> None:
    with _amending, impatient(), suppress(UserError, OSError):
        old = read_bulletin(store, key) or Bulletin()
        write_bulletin(store, key, change(old))


def _cause(error: BaseException) -> str:
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "Stopped by Ctrl-C."
    return f"{type(error).__name__}: {error}"
