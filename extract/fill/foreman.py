"""A thread of the first process. It shows progress, gives a stalled worker's shards to the others, and rolls."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count

from dflash_pipeline.common.cache import FeatureCache
from dflash_pipeline.common.cache.keys import BULLETIN
from dflash_pipeline.common.cache.summary import agreement, describe_agreement
from dflash_pipeline.common.console import Progress, say, show_progress
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.status import News, note_error, posting
from dflash_pipeline.common.storage.retries import impatient
from dflash_pipeline.common.workers.processes import abort
from dflash_pipeline.common.workers.ranks import launched

from .board import COMMON_TASK, Board, Notice, look_period, shard_of
from .roller import Roller
from .tally import Tally
from .watch import Watch

ROLLING_PERIOD_SECONDS = 0.25  # a small window is used up quickly
LEAVING_SECONDS = 5  # for this machine's workers to return, once all is done
ADVICE = "Check the GPUs with `dflash doctor`. The same command resumes, perhaps with a longer --stall-timeout."


class Foreman:
    def __init__(self, cache: FeatureCache, pending: list[int], board: Board, world: int, stall_timeout: float) -> None:
        self.cache = cache
        self.board = board
        self.tally = Tally(cache, pending, world)
        self.watches = [Watch(rank, stall_timeout) for rank in range(world)]
        self.dismissed: set[int] = set()  # ranks. `run_workers` kills those that it started.
        self._period = look_period(stall_timeout)
        self._roller = None
        if rolling := cache.manifest.rolling:
            self._roller = Roller(cache, rolling, self.tally, stall_timeout)
            self._period = min(self._period, ROLLING_PERIOD_SECONDS)
        self._failing_seconds = 0.0  # for which the window could not be moved
        self._cleared: set[tuple[int, int]] = set()  # orphans
        self._shares_a_process = launched() or world == 1  # with the worker of rank 0
        self._stalls: list[str] = []
        self._moved = time.time()
        self._done_seconds = 0.0
        self._first_count: tuple[float, int] | None = None
        self._told_agreement = False
        self._returned = threading.Event()  # the workers that this process ran
        self._failed = threading.Event()

    @contextmanager
    def overseeing(self) -> Iterator[None]:
        """Leaving the context waits for the other machines' workers, and raises if work is left."""
        thread = threading.Thread(target=self._oversee, daemon=True)
        with posting(self.cache.store, BULLETIN, self._news):
            thread.start()
            try:
                yield
            except BaseException:
                self._failed.set()
                raise
            finally:
                self._returned.set()
                thread.join(LEAVING_SECONDS if self._failed.is_set() else None)
        self.tally.update()
        if not self._is_all_done():
            raise UserError("\n".join(["No worker is left.", *self._stalls, ADVICE]))
        frozen = [str(rank) for rank in sorted(self.dismissed) if not self.watches[rank].is_finished]
        if frozen and launched():
            raise UserError(
                f"The extraction is done, but rank {', '.join(frozen)} is still frozen. This error makes the "
                "launcher end it."
            )

    def _oversee(self) -> None:
        tally = self.tally
        has_returned = False
        with show_progress("Extracting", tally.total_tokens, "tokens", tally.done_tokens) as progress:
            for number in count(1):
                if has_returned:  # and only other machines are still at work
                    self._failed.wait(self._period)
                else:
                    has_returned = self._returned.wait(self._period)
                if self._failed.is_set():
                    return
                self._count_shards(progress)
                if self._roller:
                    self._roll(self._roller)
                self._look_at_workers()
                self.board.post(self._notice(number))
                if has_returned and not self._active_watches():
                    return

    def _is_all_done(self) -> bool:
        return not self.tally.awaited and (self._roller is None or self._roller.is_over)

    def _notice(self, number: int) -> Notice:
        added = [task for task in self.tally.in_work() if task >= len(self.cache.shards)]
        return Notice(number, self._is_all_done(), sorted(self.dismissed), added, self._orphans())

    def _roll(self, roller: Roller) -> None:
        if self._is_all_done():  # workers may have left
            return
        try:
            with impatient():
                roller.look(self._period)
            self._failing_seconds = 0
        except UserError as error:
            self._failing_seconds += self._period
            if self._failing_seconds > roller.audience.patience:
                self._abort(UserError(f"The window cannot be moved. {error}"))

    def _total_tokens(self) -> int:
        return self.tally.total_tokens + (self._roller.tokens_ahead if self._roller else 0)

    def _active_watches(self) -> list[Watch]:
        return [watch for watch in self.watches if watch.rank not in self.dismissed and not watch.is_finished]

    def _count_shards(self, progress: Progress) -> None:
        before = self.tally.done_tokens
        with suppress(UserError), impatient():  # the workers report a store that stays out of reach
            self.tally.update()
            self._tell_agreement()
        if self.tally.done_tokens > before:
            self._moved = time.time()
            progress.total = self._total_tokens()
            progress.update(self.tally.done_tokens, self._rate())

    def _rate(self) -> str:
        """Since the first shards were recorded, which leaves out loading and warm-up."""
        now = time.monotonic()
        if self._first_count is None:
            self._first_count = (now, self.tally.done_tokens)
            return ""
        began, tokens_then = self._first_count
        return f"{(self.tally.done_tokens - tokens_then) / (now - began):,.0f} a second"

    def _tell_agreement(self) -> None:
        """Early, so that data which the target did not write can be regenerated before days are spent on it."""
        if self._told_agreement or not self.tally.awaited:
            return
        share = agreement(self.cache)
        if share is not None:
            say(describe_agreement(share))
            self._told_agreement = True

    def _look_at_workers(self) -> None:
        for watch in self.watches:
            if watch.note(self.board.heartbeat(watch.rank), self._period):
                self._moved = time.time()
        if self._is_all_done():
            self._done_seconds += self._period
        for watch in self._active_watches():
            if stall := watch.stall():
                self._dismiss(watch, stall)
            elif self._done_seconds > LEAVING_SECONDS and not self._shares_a_process:
                self.dismissed.add(watch.rank)  # it is still loading, and there is nothing left for it

    def _dismiss(self, watch: Watch, stall: str) -> None:
        if watch.rank == 0 and self._shares_a_process:
            self._abort(UserError(f"{stall}.\n{ADVICE}"))
        self.dismissed.add(watch.rank)
        self._stalls.append(f"{stall}.")
        if self._active_watches():
            say(f"{stall}. The other workers take over its shards.")

    def _orphans(self) -> list[tuple[int, int]]:
        if not self.dismissed:
            return []
        holders = {task: self.board.holder(task) for task in self.tally.in_work()}
        orphans = [(task, holder) for task, holder in holders.items() if holder in self.dismissed]
        return [(task, holder) for task, holder in orphans if holder is not None and self._has_room_for(task, holder)]

    def _has_room_for(self, task: int, holder: int) -> bool:
        """Under a cap, what the dismissed `holder` had begun to write must go before another worker starts."""
        if not self.cache.manifest.cap or task == COMMON_TASK or (task, holder) in self._cleared:
            return True
        key = shard_of(task, self.cache.shards).key
        with suppress(UserError), impatient():
            if not self.cache.ledger.is_done_now(key):
                self.cache.store.discard(key)
            self._cleared.add((task, holder))
        return (task, holder) in self._cleared

    def _abort(self, error: UserError) -> None:
        note_error(self.cache.store, BULLETIN, str(error))
        abort(error)

    def _news(self) -> News:
        workers = [watch.news(watch.rank in self.dismissed) for watch in self.watches]
        patience = max(watch.patience for watch in self._active_watches() or self.watches)
        return News(self.tally.done_tokens, self._total_tokens(), workers, self._moved, patience)
