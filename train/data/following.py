"""Telling the extraction of a rolling cache how far this rank has read, so that it can move the windows.

The windows wait for the rank that is furthest behind, and ranks wait for each other in every step. So a rank that will
read no more, for whatever reason, must say that it needs nothing.
"""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from dflash_pipeline.common.cache.followers import PERIOD_SECONDS, Follower, Need, write_need
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.storage.retries import impatient
from dflash_pipeline.common.storage.store import Store
from dflash_pipeline.common.workers.signals import StopRequest

from .order import Packing

LOOK_SECONDS = 0.05
LAST_WORD_SECONDS = 5  # the disk may be the very thing that hangs
FAILURES = 3  # in a row. A single one may come of an extraction that tidies up as it starts.


@dataclass(frozen=True)
class Seat:
    """One rank's place among the followers."""

    follower: Follower
    ranks: int  # of its run
    is_trial: bool


class Following:
    def __init__(self, store: Store, seat: Seat, packing: Packing, positions: range, stop: StopRequest) -> None:
        """`positions` are those of the packs that the run has yet to take, on all its ranks."""
        self.store = store
        self.seat = seat
        self.stop = stop
        self._epoch_packs = len(packing)
        self._turns_ahead = lru_cache(2)(packing.turns_ahead)
        self._stop_turn = self._turn(positions[-1]) + 1 if positions else 0
        self._unread: set[int] = set()  # the positions of the packs that are requested and not yet read
        self._unrequested: int | None = positions.start  # from this position on. None once all are requested.
        self._counting = threading.Lock()
        self._has_given_up = False
        self._has_finished = False
        self._failures: list[UserError] = []
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep_telling, daemon=True)

    def begin(self) -> None:
        self._thread.start()

    def end(self) -> None:
        self._ended.set()
        self._thread.join(LAST_WORD_SECONDS)

    def note_request(self, position: int) -> None:
        with self._counting:
            self._unread.add(position)
            self._unrequested = position + 1

    def note_all_requested(self) -> None:
        self._unrequested = None

    def note_read(self, position: int) -> None:
        with self._counting:
            self._unread.discard(position)

    def give_up(self) -> None:
        self._has_given_up = True

    def finish(self) -> None:
        self._has_finished = True

    def require_heard(self) -> None:
        failures = self._failures
        if len(failures) >= FAILURES:
            raise UserError(f"A run that follows a rolling cache must be able to write to it. {failures[-1]}")

    def needed_turn(self) -> int:
        with self._counting:
            position = min(self._unread, default=self._unrequested)
        if position is None or self._has_given_up or self.stop.requested:
            return self._stop_turn
        return self._turn(position)

    def _turn(self, position: int) -> int:
        epoch, place = divmod(position, self._epoch_packs)
        return int(self._turns_ahead(epoch)[place])

    def _keep_telling(self) -> None:
        told = None
        told_at = 0.0
        while not self._ended.wait(LOOK_SECONDS):
            turn = self.needed_turn()
            if turn == told and time.monotonic() - told_at < PERIOD_SECONDS:
                continue
            try:
                self._tell(turn, finished=False)
                self._failures = []
            except UserError as error:
                self._failures = [*self._failures[-FAILURES:], error]
            told = turn
            told_at = time.monotonic()
        with impatient(), suppress(UserError):  # silence says the same, only later
            if self._has_finished:
                self._tell(self._stop_turn, finished=True)
            else:
                self.store.delete(self.seat.follower.key)

    def _tell(self, turn: int, finished: bool) -> None:
        need = Need(turn, self._stop_turn, self.seat.ranks, time.time(), finished, self.seat.is_trial)
        write_need(self.store, self.seat.follower, need)
