"""The progress of all extraction workers, wherever they run, as the ledger shows it."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dflash_pipeline.common.cache import FeatureCache
from dflash_pipeline.common.cache.summary import agreement, describe_agreement
from dflash_pipeline.common.console import say, show_progress
from dflash_pipeline.common.errors import UserError

from .filler import BUFFERS

POLL_SECONDS = 1.0
PATIENCE_SECONDS = 1200  # for the other machines to record another shard, once this one is done


@contextmanager
def showing_progress(cache: FeatureCache, pending: list[int], workers: int) -> Iterator[None]:
    """Leaving the context waits for the last shard."""
    watcher = _Watcher(cache, pending, workers)
    thread = threading.Thread(target=watcher.watch, daemon=True)
    thread.start()
    try:
        yield
    except BaseException:
        watcher.failed.set()
        raise
    finally:
        watcher.finished_here.set()
        thread.join()
    if watcher.awaited:
        raise UserError("The workers of another machine have stopped. Run the same command again to finish.")


class _Watcher:
    def __init__(self, cache: FeatureCache, pending: list[int], workers: int) -> None:
        self.cache = cache
        self.awaited = deque(cache.shards[place] for place in pending)
        self.most_in_work = workers * (BUFFERS + 1)  # shards that are taken and not yet recorded
        self.total = sum(shard.tokens for shard in cache.shards)
        self.done = self.total - sum(shard.tokens for shard in self.awaited)
        self.told_agreement = False
        self.finished_here = threading.Event()
        self.failed = threading.Event()

    def watch(self) -> None:
        start = self.done
        began = time.monotonic()
        last_news = began
        with show_progress("Extracting", self.total, "tokens", start) as progress:
            while self.awaited and not self.failed.is_set():
                if self.finished_here.is_set():
                    if time.monotonic() - last_news > PATIENCE_SECONDS:
                        return
                    self.failed.wait(POLL_SECONDS)
                else:
                    self.finished_here.wait(POLL_SECONDS)
                    last_news = time.monotonic()
                done_before = self.done
                with suppress(UserError):  # the workers report a store that stays out of reach
                    self._count_recorded_shards()
                    self._tell_agreement()
                if self.done > done_before:
                    last_news = time.monotonic()
                    progress.update(self.done, f"{(self.done - start) / (last_news - began):,.0f} a second")

    def _count_recorded_shards(self) -> None:
        """Shards are taken in order, so only the first few that are awaited can have been recorded."""
        place = 0
        while place < min(len(self.awaited), self.most_in_work + 1):
            shard = self.awaited[place]
            if self.cache.ledger.is_done(shard.key):
                self.done += shard.tokens
                del self.awaited[place]
            else:
                place += 1

    def _tell_agreement(self) -> None:
        """Early, so that data which the target did not write can be regenerated before days are spent on it."""
        if self.told_agreement or not self.awaited:
            return
        share = agreement(self.cache)
        if share is not None:
            say(describe_agreement(share))
            self.told_agreement = True
