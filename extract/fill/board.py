"""Where the workers and their foreman leave each other messages, on one machine or on several.

No call waits for another process, so one connection serves all threads. Each raises RuntimeError if its server is gone.
"""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

import torch.distributed as dist

from dflash_pipeline.common.cache.shard import Shard
from dflash_pipeline.common.workers.heartbeats import Heartbeat
from dflash_pipeline.common.workers.ranks import launched, loopback_client, loopback_server, meeting_point

COMMON_TASK = -1  # the files that all shards have in common. Every other task fills a shard.
LONGEST_PERIOD_SECONDS = 1.0
# The activities that the foreman treats in a way of their own.
LOADING = "loading the target"
WAITING = "waiting for the other workers"
WAITING_FOR_TRAINING = "waiting for training to move on"
FINISHED = "finished"


@dataclass(frozen=True)
class Notice:
    """From the foreman to all workers."""

    number: int = 0  # it grows as long as the foreman lives
    all_done: bool = False
    dismissed: list[int] = field(default_factory=list)  # ranks
    added: list[int] = field(default_factory=list)  # the next tasks among those that a rolling cache has added
    orphans: list[tuple[int, int]] = field(default_factory=list)  # unfinished tasks, each with its dismissed holder


def shard_of(task: int, shards: list[Shard]) -> Shard:
    """A task is its shard's place. A rolling shard is filled many times, so it gets a multiple of their count added."""
    return shards[task % len(shards)]


def look_period(stall_timeout: float) -> float:
    """Seconds from one heartbeat or notice to the next."""
    return min(stall_timeout / 5, LONGEST_PERIOD_SECONDS)


class Board:
    def __init__(self, store: Any) -> None:
        self.store = store

    def __reduce__(self) -> tuple[Any, tuple[int]]:
        return _on_loopback, (self.store.port,)

    def claim(self, task: int, rank: int, holder: int | None = None) -> bool:
        """Gives the task to `rank`, if `holder` still has it."""
        expected = "" if holder is None else str(holder)
        return self.store.compare_set(f"task/{task}", expected, str(rank)) == str(rank).encode()

    def holder(self, task: int) -> int | None:
        return self._read(f"task/{task}")

    def send_heartbeat(self, rank: int, heartbeat: Heartbeat) -> None:
        self.store.set(f"heartbeat/{rank}", json.dumps(asdict(heartbeat)))

    def heartbeat(self, rank: int) -> Heartbeat | None:
        content = self._read(f"heartbeat/{rank}")
        return Heartbeat(**content) if content else None

    def post(self, notice: Notice) -> None:
        self.store.set("notice", json.dumps(asdict(notice)))

    def notice(self) -> Notice:
        return Notice(**self._read("notice") or {})

    def _read(self, key: str) -> Any:
        return json.loads(self.store.get(key)) if self.store.check([key]) else None


def open_board(world: int) -> Board:
    """Under a launcher, every rank calls this. Otherwise the command does, and hands the board to its workers."""
    if launched():
        return Board(meeting_point("extraction"))
    if world == 1:
        return Board(dist.HashStore())
    return Board(loopback_server())


def _on_loopback(port: int) -> Board:
    return Board(loopback_client(port))
