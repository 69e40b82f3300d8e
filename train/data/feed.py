"""Packs in order, read ahead on threads. With --follow, a pack waits until extraction has filled its shards."""

import math
import threading
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import islice
from typing import NamedTuple, Self

import torch

from dflash_pipeline.common.cache.rolling import Evicted
from dflash_pipeline.common.console import say
from dflash_pipeline.common.errors import Interrupted, UserError
from dflash_pipeline.common.workers.heartbeats import Watchdog
from dflash_pipeline.common.workers.signals import StopRequest

from .extractor import WAITING_FOR_EXTRACTION, ExtractorWatch
from .following import Following
from .order import PackPlan
from .pack import Pack, PackReader

READERS = 3
READ_AHEAD = 4
POLL_SECONDS = 0.2
NOTICE_SECONDS = 300


class _Request(NamedTuple):
    plan: PackPlan | None
    pack: Future[Pack]
    starved: threading.Event  # set while its shards are not filled


class PackFeed:
    """An iterator, to be used as a context. It gives a blank pack for a plan of None."""

    def __init__(
        self,
        reader: PackReader,
        plans: Iterable[PackPlan | None],
        follow: bool,
        watchdog: Watchdog,
        stop: StopRequest,
        following: Following | None = None,
    ) -> None:
        self.reader = reader
        self.plans = iter(plans)
        self.follow = follow
        self.watchdog = watchdog
        self.stop = stop
        self.following = following
        self._requests: deque[_Request] = deque()
        self._threads = ThreadPoolExecutor(READERS, initializer=self._adopt_device)
        self._closed = threading.Event()
        self._last_notice = -math.inf

    def __enter__(self) -> Self:
        if self.following:
            self.following.begin()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._threads.shutdown(cancel_futures=True)
        if self.following:
            self.following.end()

    def finish(self) -> None:
        """The run has saved its last step, so no extraction need wait for it to come back."""
        if self.following:
            self.following.finish()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Pack:
        self._request_ahead()
        if not self._requests:
            raise StopIteration
        try:
            return self._awaited(self._requests.popleft())
        except UserError:
            if self.following:
                self.following.give_up()
            raise

    def _request_ahead(self) -> None:
        for plan in islice(self.plans, READ_AHEAD + 1 - len(self._requests)):
            if plan and self.following:
                self.following.note_request(plan.position)
            starved = threading.Event()
            self._requests.append(_Request(plan, self._threads.submit(self._fetch, plan, starved), starved))
        if self.following and len(self._requests) <= READ_AHEAD:
            self.following.note_all_requested()

    def _awaited(self, request: _Request) -> Pack:
        store = self.reader.caches[request.plan.cache if request.plan else 0].store
        extractor = ExtractorWatch(store, self.watchdog.usual_patience.seconds)
        while not wait([request.pack], POLL_SECONDS).done:
            if request.starved.is_set():
                self._bear_with_extraction()
                extractor.look()
        return request.pack.result()

    def _fetch(self, plan: PackPlan | None, starved: threading.Event) -> Pack:
        if plan is None:
            return self.reader.blank()
        while (pack := self._read_if_filled(plan, starved)) is None:
            starved.set()
            if self._closed.wait(POLL_SECONDS):
                raise Interrupted("The pack is no longer wanted.")
        if self.following:
            self.following.note_read(plan.position)
        return pack

    def _read_if_filled(self, plan: PackPlan, starved: threading.Event) -> Pack | None:
        if self.follow and not self.reader.is_filled(plan):
            return None
        starved.clear()
        with suppress(Evicted):  # since it was last seen, as in the epoch before
            return self.reader.read(plan)
        return None

    def _bear_with_extraction(self) -> None:
        """This wait is no stall, however long it takes, but a signal ends it."""
        self.stop.raise_if_requested()
        if self.following:
            self.following.require_heard()
        self.watchdog.doing(WAITING_FOR_EXTRACTION)
        if time.monotonic() - self._last_notice > NOTICE_SECONDS:
            say("Waiting for `dflash extract` to fill more shards.")
            self._last_notice = time.monotonic()

    def _adopt_device(self) -> None:
        if self.reader.device.type == "cuda":  # or pinning would open a context on GPU 0, which extraction may be using
            torch.cuda.set_device(self.reader.device)
