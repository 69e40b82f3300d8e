"""A worker's heartbeats. They come from a thread of their own, which goes on while the worker is stuck."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dflash_pipeline.common.console import say
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.workers.heartbeats import Heartbeat
from dflash_pipeline.common.workers.processes import abort

from .board import FINISHED, LOADING, Board, look_period


class Pulse:
    def __init__(self, board: Board, rank: int, stall_timeout: float) -> None:
        self.board = board
        self.rank = rank
        self.stall_timeout = stall_timeout
        self._progress = 0
        self._activity = LOADING
        self._ended = threading.Event()

    def doing(self, activity: str) -> None:
        self._activity = activity
        self.moved()

    def moved(self) -> None:
        self._progress += 1

    @contextmanager
    def beating(self) -> Iterator[None]:
        thread = threading.Thread(target=self._beat_and_listen, daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._ended.set()
        thread.join()
        self._sign_off()

    def _beat(self) -> None:
        self.board.send_heartbeat(self.rank, Heartbeat(self._progress, self._activity, time.monotonic()))

    def _sign_off(self) -> None:
        self.doing(FINISHED)
        with suppress(RuntimeError):
            self._beat()

    def _beat_and_listen(self) -> None:
        """It counts looks and not the clock's seconds, so that a job which was suspended as a whole goes on."""
        period = look_period(self.stall_timeout)
        patience = 2 * self.stall_timeout  # so that a foreman that lives has the first word
        last_number = None
        silent_seconds = 0.0
        with suppress(RuntimeError):  # the queue reports a board that is gone
            while not self._ended.is_set():
                self._beat()
                notice = self.board.notice()
                if self.rank in notice.dismissed:
                    self._leave()
                silent_seconds = silent_seconds + period if notice.number == last_number else 0
                last_number = notice.number
                if silent_seconds > patience:
                    abort(
                        UserError(
                            f"The first process has not answered for {patience:.0f} s: it is frozen, or "
                            "the cache's disk hangs. Run the same command to resume."
                        )
                    )
                self._ended.wait(period)

    def _leave(self) -> None:
        """With status 0, because a launcher would end the other workers too at any other."""
        say(f"Rank {self.rank} leaves, since the other workers have taken over its shards.")
        self._sign_off()
        os._exit(0)
