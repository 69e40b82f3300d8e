"""Each rank says what it is doing, and a watchdog turns a hang into a message."""

import json
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from dflash_pipeline.common.errors import UserError

from .processes import abort
from .ranks import Worker, launched, meeting_point

LONGEST_PERIOD_SECONDS = 2
SILENT_PERIODS = 3  # a live rank is heard from in fewer
LEAVING_SECONDS = 5  # the first machine may hang up a moment before this one has finished too
LAST_WORDS_SECONDS = 10  # the disk that they go to may be the very thing that hangs


@dataclass(frozen=True)
class Heartbeat:
    progress: int  # grows whenever the rank moves on
    activity: str
    sent: float  # differs in every heartbeat, which tells a rank that is stuck from one that is gone


@dataclass(frozen=True)
class Patience:
    """How long all ranks may stand still, and what to tell the user after that."""

    seconds: float
    advice: str


@dataclass(frozen=True)
class RankView:
    activity: str
    heard: float  # when its last heartbeat came, or 0 if none has


@dataclass(frozen=True)
class View:
    """What a watchdog knows of the job. Its times are Unix times."""

    ranks: list[RankView]
    moved: float  # when any rank last moved on
    patience: float


class Watchdog:
    def __init__(self, worker: Worker, timeout: float, before_abort: Callable[[UserError], None] | None = None) -> None:
        self.worker = worker
        self.before_abort = before_abort
        self.usual_patience = Patience(timeout, "Run the same command to resume, or raise --stall-timeout.")
        self._patience = self.usual_patience
        self._period = min(timeout / 5, LONGEST_PERIOD_SECONDS)
        self._progress = 0
        self._activity = "starting"
        self._received: dict[int, Heartbeat] = {}
        self._last_seen: dict[int, Heartbeat] = {}
        self._last_heard = dict.fromkeys(range(worker.world), -math.inf)
        self._last_progress = time.monotonic()
        self._ended = threading.Event()

    def doing(self, activity: str, patience: Patience | None = None) -> None:
        """Notes that this rank has moved on. A `patience` holds for this activity alone."""
        self._activity = activity
        self._patience = patience or self.usual_patience
        self._progress += 1
        self._last_progress = time.monotonic()

    def view(self) -> View:
        now = time.time()
        to_unix_time = now - time.monotonic()
        ranks = [RankView("starting", 0)] * self.worker.world
        for rank, heartbeat in self._last_seen.items():
            ranks[rank] = RankView(heartbeat.activity, self._last_heard[rank] + to_unix_time)
        ranks[self.worker.rank] = RankView(self._activity, now)
        return View(ranks, self._last_progress + to_unix_time, self._patience.seconds)

    def silent_ranks(self) -> list[int]:
        """Listens for a few seconds, and returns the other ranks that sent no heartbeat in them."""
        self.doing("listening for the other ranks")
        time.sleep(self._period)  # for heartbeats that were sent already
        before = self._received
        time.sleep(SILENT_PERIODS * self._period)
        others = [rank for rank in range(self.worker.world) if rank != self.worker.rank]
        return [rank for rank in others if self._received.get(rank) == before.get(rank)]

    @contextmanager
    def watching(self) -> Iterator[None]:
        threading.Thread(target=self._watch, daemon=True).start()
        if launched():
            threading.Thread(target=self._exchange, args=[meeting_point("heartbeats")], daemon=True).start()
        try:
            yield
        finally:
            self._ended.set()

    def _heartbeat(self) -> Heartbeat:
        return Heartbeat(self._progress, self._activity, time.monotonic())

    def _exchange(self, store: Any) -> None:
        """Sends this rank's heartbeat and reads the others'. It blocks if the first machine freezes."""
        while not self._ended.is_set():
            try:
                store.set(str(self.worker.rank), json.dumps(asdict(self._heartbeat())))
                present = [rank for rank in range(self.worker.world) if store.check([str(rank)])]
                self._received = {rank: Heartbeat(**json.loads(store.get(str(rank)))) for rank in present}
            except RuntimeError:
                if not self._ended.wait(LEAVING_SECONDS):
                    self._abort(UserError("Lost the connection to the first machine. Run the same command to resume."))
            self._ended.wait(self._period)

    def _watch(self) -> None:
        """Ends the process once no rank has moved for too long."""
        last_look = time.monotonic()
        while not self._ended.wait(self._period):
            now = time.monotonic()
            self._take_in(self._received | {self.worker.rank: self._heartbeat()}, now)
            patience = self._patience
            if now - last_look > patience.seconds / 2:  # the whole job was suspended, this thread included
                self._last_progress = now
            last_look = now
            if now - self._last_progress > patience.seconds:
                self._abort(self._stall_error(patience, now))

    def _take_in(self, heartbeats: dict[int, Heartbeat], now: float) -> None:
        for rank, heartbeat in heartbeats.items():
            previous = self._last_seen.get(rank)
            if previous is None or heartbeat.progress != previous.progress:
                self._last_progress = now
            if heartbeat != previous:
                self._last_heard[rank] = now
        self._last_seen = heartbeats

    def _abort(self, error: UserError) -> None:
        if self.before_abort:
            last_words = threading.Thread(target=self.before_abort, args=[error], daemon=True)
            last_words.start()
            last_words.join(LAST_WORDS_SECONDS)
        abort(error)

    def _stall_error(self, patience: Patience, now: float) -> UserError:
        lines = [f"The run has stalled for {patience.seconds:.0f} s:"]
        for rank in range(self.worker.world):
            responds = now - self._last_heard[rank] < patience.seconds / 2
            activity = self._last_seen[rank].activity if responds else "not responding"
            lines.append(f"  rank {rank}: {activity}")
        return UserError("\n".join([*lines, patience.advice]))
