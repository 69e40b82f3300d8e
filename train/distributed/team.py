"""The ranks of a run: their process group, and a watchdog that turns a hang into a message."""

import itertools
import json
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dflash_pipeline.common.errors import Interrupted, UserError
from dflash_pipeline.common.workers.processes import FOREVER, Worker, abort, launched, meeting_point

FIRST_COLLECTIVE, WAITING = "the first collective", "waiting for the other ranks"
FIRST_COLLECTIVE_SECONDS = 120
NETWORK_ADVICE = (
    "The ranks cannot reach each other. On PCIe machines, set NCCL_P2P_DISABLE=1. Across machines, check the firewall "
    "and NCCL_SOCKET_IFNAME. NCCL_DEBUG=INFO shows more."
)


class Team:
    def __init__(self, worker: Worker, patience: float) -> None:
        self.worker, self.device = worker, torch.device(worker.devices[0])
        self.patience, self.period = patience, min(patience / 5, 2)
        self.activity, self.beats, self.published = "starting", 0, dict[int, list]()
        self.stop, self.left = threading.Event(), threading.Event()

    def require_going(self) -> None:
        if self.stop.is_set():
            raise Interrupted("Stopped by a signal.")

    def doing(self, activity: str) -> None:
        """Tells the watchdog that this rank has moved on."""
        self.activity, self.beats = activity, self.beats + 1

    def sum(self, values: Tensor) -> list[float]:
        if self.worker.world > 1:
            self.doing(WAITING)
            dist.all_reduce(values)
        return values.tolist()

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.worker.world
        if self.worker.world > 1:
            self.doing(WAITING)
            dist.all_gather_object(values, value)
        return values

    def on_leader(self, action: Callable[[], None]) -> None:
        """Rank 0 acts while the others wait, since a rank that left early would get it killed. All raise its error."""
        failure = None
        if self.worker.rank == 0:
            try:
                action()
            except UserError as error:
                failure = error
        if failure := self.gather(failure)[0]:
            raise failure

    @contextmanager
    def joined(self, needs_group: bool) -> Iterator[None]:
        threading.Thread(target=self._watch, daemon=True).start()
        if launched():
            threading.Thread(target=self._exchange, args=[meeting_point("watch")], daemon=True).start()
        try:
            if self.worker.world > 1 or needs_group:
                self._connect()
            yield
            self.gather(None)  # nobody hangs up on a rank that still has something to receive
        finally:
            self.left.set()
            if dist.is_initialized() and (self.worker.world == 1 or not sys.exception()):
                dist.destroy_process_group()

    def _connect(self) -> None:
        rank, world, store = self.worker.rank, self.worker.world, meeting_point("group") if launched() else None
        if store:
            store.set(f"here/{rank}", "")
            store.wait([f"here/{other}" for other in range(world)])
        self.doing(FIRST_COLLECTIVE)
        backend, device = ("nccl", self.device) if self.device.type == "cuda" else ("gloo", None)
        try:  # The watchdog keeps time, since it can tell a rank that waits for data from one that is stuck.
            dist.init_process_group(
                backend, store=store or dist.HashStore(), rank=rank, world_size=world, timeout=FOREVER, device_id=device
            )
            dist.all_reduce(probe := torch.ones(1 << 16, device=self.device))
            if not (probe == world).all():
                raise RuntimeError("a sum over the ranks came out wrong")
        except RuntimeError as error:
            raise UserError(f"The start-up check failed: {str(error).splitlines()[0]}\n{NETWORK_ADVICE}") from error
        self.doing("starting")

    def _exchange(self, store: Any) -> None:
        """Publishes this rank's state and reads the others'. It blocks if the first machine freezes."""
        for tick in itertools.count():
            try:
                store.set(str(self.worker.rank), json.dumps([self.beats, self.activity, tick]))
                ranks = [rank for rank in range(self.worker.world) if store.check([str(rank)])]
                self.published = {rank: json.loads(store.get(str(rank))) for rank in ranks}
            except RuntimeError:
                if not self.left.wait(5):
                    abort(UserError("Lost the connection to the first machine. Run the same command to resume."))
            if self.left.wait(self.period):
                return

    def _watch(self) -> None:
        """Ends the process once no rank has moved for too long."""
        states, moved = dict[int, list](), time.monotonic()
        heard, now = dict.fromkeys(range(self.worker.world), -math.inf), moved
        while not self.left.wait(self.period):
            earlier, now = now, time.monotonic()
            latest = self.published | {self.worker.rank: [self.beats, self.activity, now]}
            for rank, state in latest.items():
                before = states.get(rank, [None] * 3)
                moved, heard[rank] = now if state[0] != before[0] else moved, now if state != before else heard[rank]
            states, connecting = latest, self.activity == FIRST_COLLECTIVE
            limit = min(self.patience, FIRST_COLLECTIVE_SECONDS) if connecting else self.patience
            if now - earlier > limit / 2:  # the whole job was suspended, this thread included
                moved = now
            if now - moved > limit:
                lines = [
                    f"  rank {rank}: {states[rank][1] if now - heard[rank] < limit / 2 else 'not responding'}"
                    for rank in heard
                ]
                advice = NETWORK_ADVICE if connecting else "Run the same command to resume, or raise --stall-timeout."
                abort(UserError("\n".join([f"The run has stalled for {limit:.0f} s:", *lines, advice])))
