"""What the foreman knows of one worker, and whether it has stalled."""

import time
from dataclasses import dataclass

from dflash_pipeline.common.status import WorkerNews
from dflash_pipeline.common.workers.heartbeats import Heartbeat

from .board import FINISHED, LOADING, WAITING

LOADING_FACTOR = 10  # starting and loading show no progress, and may take this many times --stall-timeout
SHORTEST_LOADING_SECONDS = 120


@dataclass
class Watch:
    """Its seconds are counted from the foreman's looks and not from the clock, so a suspended job does not age."""

    rank: int
    stall_timeout: float
    heartbeat: Heartbeat | None = None
    heard: float = 0  # in Unix time
    still_seconds: float = 0  # without progress
    silent_seconds: float = 0  # without a heartbeat

    @property
    def activity(self) -> str:
        return self.heartbeat.activity if self.heartbeat else "starting"

    @property
    def is_finished(self) -> bool:
        return self.activity == FINISHED

    @property
    def patience(self) -> float:
        if self.heartbeat is None or self.activity == LOADING:
            return max(LOADING_FACTOR * self.stall_timeout, SHORTEST_LOADING_SECONDS)
        return self.stall_timeout

    def note(self, heartbeat: Heartbeat | None, seconds: float) -> bool:
        """Takes the latest heartbeat, `seconds` after the look before. Returns whether it shows work."""
        previous = self.heartbeat
        self.heartbeat = heartbeat
        self.still_seconds += seconds
        self.silent_seconds += seconds
        if heartbeat is None or heartbeat == previous:
            return False
        self.heard = time.time()
        self.silent_seconds = 0
        if previous and heartbeat.progress == previous.progress:
            return False
        self.still_seconds = 0
        return heartbeat.activity != WAITING

    def stall(self) -> str | None:
        """What is wrong with it, if anything."""
        if self.is_finished:
            return None
        if self.heartbeat and self.silent_seconds > self.stall_timeout:
            return f"Rank {self.rank} has not responded for {self.stall_timeout:.0f} s (it was {self.activity})"
        if self.still_seconds > self.patience:
            return f"Rank {self.rank} has stalled for {self.patience:.0f} s ({self.activity})"
        return None

    def news(self, is_dismissed: bool) -> WorkerNews:
        activity = f"dismissed while {self.activity}" if is_dismissed else self.activity
        return WorkerNews(self.rank, activity, self.heard)
