"""Trying again after an error that may pass, as network disks and buckets give."""

import errno
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from email.utils import parsedate_to_datetime
from typing import TypeVar

import tenacity

T = TypeVar("T")
DISK_WAITS: Sequence[float] = (0.1, 0.5, 1, 2, 4, 8, 15)  # in seconds. The first two attempts have none between them.
BUCKET_WAITS: Sequence[float] = (0.5, 1, 2, 4, 8, 15, 30, 60, 60, 60, 60, 60)
LONGEST_ASKED_WAIT = 600
PASSING_ERRNOS = {
    errno.EAGAIN,
    errno.EBUSY,
    errno.ECONNABORTED,
    errno.ECONNRESET,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.EINTR,
    errno.EIO,
    errno.ENETDOWN,
    errno.ENETRESET,
    errno.ENETUNREACH,
    errno.ENOTCONN,
    errno.ESTALE,
    errno.ETIMEDOUT,
}
_is_impatient = ContextVar("is_impatient", default=False)


@contextmanager
def impatient() -> Iterator[None]:
    """Meanwhile this thread gives up after a few quick attempts. It is for work that only reports on a job."""
    token = _is_impatient.set(True)
    try:
        yield
    finally:
        _is_impatient.reset(token)


def is_impatient() -> bool:
    return _is_impatient.get()


def may_pass(error: BaseException) -> bool:
    return isinstance(error, TimeoutError) or (isinstance(error, OSError) and error.errno in PASSING_ERRNOS)


def retried(action: Callable[[], T]) -> T:
    """The result of an action on a disk, which must be safe to repeat. The last error is raised as it is."""
    try:
        return action()  # outside tenacity, which costs more than a read from the page cache does
    except OSError as error:
        if not may_pass(error):
            raise
    waits = DISK_WAITS[:1] if is_impatient() else DISK_WAITS
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(may_pass),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, [*waits, 0])),
        stop=tenacity.stop_after_attempt(len(waits) + 1),
        reraise=True,
    )
    return retrying(action)


def retry_after(headers: Mapping[str, str]) -> float:
    """For how many seconds a server asks to be left alone. The header holds either a number or a date."""
    text = headers.get("retry-after", "")
    seconds = 0.0
    with suppress(ValueError, OverflowError):
        seconds = int(text) if text.isdigit() else parsedate_to_datetime(text).timestamp() - time.time()
    return min(max(seconds, 0), LONGEST_ASKED_WAIT)
