"""Each rank says what it is doing, and a watchdog turns a hang into a message."""

import json
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from dflash_pipeline.common.errors import UserError

from .processes import abort
from .ranks import Worker, launched, meeting_point

LONGEST_PERIOD_SECONDS = 2
LEAVING_SECONDS = 5  # the first machine may hang up a moment before this one has finished too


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


class Watchdog:
    def __init__(self, worker: Worker, timeout: float) -> None:
        self.worker = worker
        self.usual_patience = Patience(timeout, "Run the same command to resume, or raise --stall-timeout.")
        self._patience = self.usual_patience
        self._period = min(timeout / 5, LONGEST_PERIOD_SECONDS)
        self._progress = 0
        self._activity = "starting"
        self._received: dict[int, Heartbeat] = {}
        self._ended = threading.Event()

    def doing(self, activity: str, patience: Patience | None = None) -> None:
        """Notes that this rank has moved on. A `patience` holds for this activity alone."""
        self._activity = activity
        self._patience = patience or self.usual_patience
        self._progress += 1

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
                    abort(UserError("Lost the connection to the first machine. Run the same command to resume."))
            self._ended.wait(self._period)

    def _watch(self) -> None:
        """Ends the process once no rank has moved for too long."""
        last_seen: dict[int, Heartbeat] = {}
        last_heard = dict.fromkeys(range(self.worker.world), -math.inf)
        last_progress = time.monotonic()
        last_look = last_progress
        while not self._ended.wait(self._period):
            now = time.monotonic()
            heartbeats = self._received | {self.worker.rank: self._heartbeat()}
            for rank, heartbeat in heartbeats.items():
                previous = last_seen.get(rank)
                if previous is None or heartbeat.progress != previous.progress:
                    last_progress = now
                if heartbeat != previous:
                    last_heard[rank] = now
            last_seen = heartbeats

            patience = self._patience
            if now - last_look > patience.seconds / 2:  # the whole job was suspended, this thread included
                last_progress = now
            last_look = now
            if now - last_progress > patience.seconds:
                responding = {
                    rank: last_seen[rank] for rank in last_seen if now - last_heard[rank] < patience.seconds / 2
                }
                abort(self._stall_error(responding, patience))

    def _stall_error(self, responding: dict[int, Heartbeat], patience: Patience) -> UserError:
        lines = [f"The run has stalled for {patience.seconds:.0f} s:"]
        for rank in range(self.worker.world):
            activity = responding[rank].activity if rank in responding else "not responding"
            lines.append(f"  rank {rank}: {activity}")
        return UserError("\n".join([*lines, patience.advice]))
