"""Telling the extraction of each rolling cache how far this rank has read, so that it can move the window."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

from dflash_pipeline.common.cache import FeatureCache
from dflash_pipeline.common.cache.followers import PERIOD_SECONDS, Follower, Need, write_need
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.storage.retries import impatient

from .order import Packing

LOOK_SECONDS = 0.05
LAST_WORD_SECONDS = 5  # the disk may be the very thing that hangs
FAILURES = 3  # in a row. A single one may come of an extraction that tidies up as it starts.


class Following:
    def __init__(
        self, caches: Sequence[FeatureCache], packing: Packing, positions: range, follower: Follower, ranks: int
    ) -> None:
        """`positions` are those of the packs that the run has yet to take, on all its `ranks`."""
        self.stores = {number: caches[number].store for number in packing.rolling}
        self.follower = follower
        self.ranks = ranks
        self._epoch_packs = len(packing)
        self._turns_ahead = lru_cache(2 * len(self.stores))(packing.turns_ahead)
        self._stops = {cache: self._turn(cache, positions[-1]) + 1 if positions else 0 for cache in self.stores}
        self._failures: list[UserError] = []
        self._finished = False
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep_telling, daemon=True)
        self._unread: set[int] = set()  # the positions of the packs that are requested and not yet read
        self._unrequested = positions.start  # no pack from this position on has been requested
        self._counting = threading.Lock()

    def start(self) -> None:
        self._thread.start()

    def stop(self, finished: bool) -> None:
        self._finished = finished
        self._ended.set()
        self._thread.join(LAST_WORD_SECONDS)

    def note_request(self, position: int) -> None:
        with self._counting:
            self._unread.add(position)
            self._unrequested = position + 1

    def note_read(self, position: int) -> None:
        with self._counting:
            self._unread.discard(position)

    def require_heard(self) -> None:
        if len(self._failures) >= FAILURES:
            raise UserError(f"A run that follows a rolling cache must be able to write to it. {self._failures[-1]}")

    def _turn(self, cache: int, position: int) -> int:
        epoch, place = divmod(position, self._epoch_packs)
        return int(self._turns_ahead(cache, epoch)[place])

    def _keep_telling(self) -> None:
        told: dict[int, int] = {}
        told_at = 0.0
        while not self._ended.wait(LOOK_SECONDS):
            with self._counting:
                position = min(self._unread, default=self._unrequested)
            turns = {cache: self._turn(cache, position) for cache in self.stores}
            if turns == told and time.monotonic() - told_at < PERIOD_SECONDS:
                continue
            try:
                self._tell(turns, finished=False)
                self._failures = []
            except UserError as error:
                self._failures = [*self._failures[-FAILURES:], error]
            told = turns
            told_at = time.monotonic()
        with impatient(), suppress(UserError):  # silence says the same, only later
            self._take_leave()

    def _take_leave(self) -> None:
        if self._finished:
            self._tell(self._stops, finished=True)
            return
        for store in self.stores.values():
            store.delete(self.follower.key)

    def _tell(self, turns: dict[int, int], finished: bool) -> None:
        for cache, store in self.stores.items():
            write_need(store, self.follower, Need(turns[cache], self._stops[cache], self.ranks, time.time(), finished))
