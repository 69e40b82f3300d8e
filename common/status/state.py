"""A job's status, from its lock, its bulletin and what its files show."""

import time
from dataclasses import dataclass
from typing import Literal

from dflash_pipeline.common.storage.store import Store

from .bulletin import PERIOD_SECONDS, Bulletin, WorkerNews, read_bulletin

Kind = Literal["cache", "run"]
State = Literal["running", "stalled", "stopped", "done"]
SHORTEST_SILENCE_SECONDS = 3 * PERIOD_SECONDS
LONGEST_SILENCE_SECONDS = 60
VANISHED = "The command left no error, so it was killed, lost its machine, or could no longer write here."


@dataclass(frozen=True, kw_only=True)
class Status:
    """Of one cache or run. Its times are Unix times."""

    path: str
    kind: Kind
    state: State
    done: int
    total: int | None  # None until it is planned
    unit: str
    rate: float | None  # units a second, while it is running
    seconds_left: float | None
    moved: float | None  # when it last made progress
    workers: list[WorkerNews]
    bytes: int
    free_bytes: int | None
    shards_evicted: int = 0  # of a rolling cache
    validation: dict[str, float] | None  # the figures of a run's last validation, with its step
    error: str | None  # the last one
    failed: float | None  # when that error came


def status_of(
    store: Store,
    *,
    kind: Kind,
    bulletin_key: str,
    lock_key: str,
    done: int,
    total: int | None,
    unit: str,
    complete: bool,
    bytes: int,
    shards_evicted: int = 0,
    validation: dict[str, float] | None = None,
) -> Status:
    """The arguments are what the job's files show. While a command is at work, its own count of progress wins."""
    is_live = store.is_locked(lock_key)
    posted = read_bulletin(store, bulletin_key)
    bulletin = posted or Bulletin()
    news = bulletin.news
    state: State
    if is_live:
        state = "stalled" if _is_stalled(bulletin, time.time()) else "running"
    else:
        state = "done" if complete else "stopped"
    if is_live and news:
        done = news.done
        total = news.total

    rate = bulletin.rate if state == "running" else None
    seconds_left = None
    if rate and total is not None:
        seconds_left = max(total - done, 0) / rate

    error = bulletin.error
    failed = bulletin.failed
    if state == "stopped" and posted and not bulletin.has_own_error:
        error = VANISHED
        failed = bulletin.posted
    return Status(
        path=store.url,
        kind=kind,
        state=state,
        done=done,
        total=total,
        unit=unit,
        rate=rate,
        seconds_left=seconds_left,
        moved=news.moved if news else None,
        workers=news.workers if news else [],
        bytes=bytes,
        free_bytes=store.free_bytes(),
        shards_evicted=shards_evicted,
        validation=validation,
        error=error,
        failed=failed,
    )


def _is_stalled(bulletin: Bulletin, now: float) -> bool:
    """Silence shows a stall long before the job's own patience runs out."""
    news = bulletin.news
    if news is None or bulletin.posted is None:  # it is planning or exporting, and promises no news
        return False
    silence = min(max(news.patience / 2, SHORTEST_SILENCE_SECONDS), LONGEST_SILENCE_SECONDS)
    if now - bulletin.posted > silence:
        return True
    still = bulletin.posted - news.moved
    has_silent_worker = any(bulletin.posted - worker.heard > silence for worker in news.workers)
    return still > news.patience or (has_silent_worker and still > silence)
