"""Packs in host memory: rows read ahead on threads, with their anchors drawn. No compiled code runs here."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from dflash_pipeline.common.cache.entries import tokens_of
from dflash_pipeline.common.cache.keys import TRAINING
from dflash_pipeline.common.cache.reader import FeatureCache
from dflash_pipeline.common.errors import Interrupted
from dflash_pipeline.train.compute.attention import TILE

from .order import PackPlan

READERS, READ_AHEAD = 3, 4
FOLLOW_SECONDS = 0.5


@dataclass(frozen=True)
class PackShape:
    tokens: int
    anchors: int
    block: int
    fixed: bool  # whether every pack is padded to the same size, as compiled code needs

    def padded(self, tokens: int, blocks: int) -> tuple[int, int]:
        """flex_attention is reliable only on whole tiles."""
        if not self.fixed:
            return max(tokens, 1), max(blocks, 1)
        unit = TILE // math.gcd(TILE, self.block)
        return -(-self.tokens // TILE) * TILE, -(-self.anchors // unit) * unit


@dataclass(frozen=True)
class Pack:
    cache: int
    array: str
    rows: Tensor  # uint8 [tokens, row bytes]; zeros in the padding
    tokens: Tensor  # [2, tokens]: the ids, and the positions within their samples
    blocks: Tensor  # [3, blocks]: the anchor's row, its sample's first row, and how many supervised tokens follow it
    real_tokens: int

    def to(self, device: torch.device) -> "Pack":
        rows, tokens, blocks = (part.to(device, non_blocking=True) for part in (self.rows, self.tokens, self.blocks))
        return replace(self, rows=rows, tokens=tokens, blocks=blocks)


def draw_blocks(mask: np.ndarray, positions: np.ndarray, count: int, seed: Sequence[int]) -> np.ndarray:
    """A sample's first token is never supervised, so no run of supervised tokens reaches into the next sample."""
    eligible = np.flatnonzero(mask[:-1] & mask[1:])
    anchors = np.sort(np.random.default_rng(seed).choice(eligible, min(count, len(eligible)), replace=False))
    gaps = np.flatnonzero(~np.append(mask, False))
    return np.stack([anchors, anchors - positions[anchors], gaps[np.searchsorted(gaps, anchors)] - anchors - 1])


class PackReader:
    def __init__(self, caches: Sequence[FeatureCache], shape: PackShape, device: torch.device) -> None:
        self.caches, self.shape, self.device = caches, shape, device

    def blank(self, cache: int = 0, array: str = TRAINING) -> Pack:
        """A pack without samples, which adds nothing to the loss."""
        return self._read(PackPlan(cache, np.empty(0, np.int64), (0,)), array)

    def read(self, plan: PackPlan) -> Pack:
        return self._read(plan, self.caches[plan.cache].shard_of(plan.samples[0]).array)

    @contextmanager
    def ahead(
        self, plans: Iterable[PackPlan | None], follow: bool, while_waiting: Callable[[], None]
    ) -> Iterator[Callable[[], Pack]]:
        """Yields a function that gives the next pack, or a blank one for None. With `follow` it waits for shards that
        are not filled yet, and calls `while_waiting` meanwhile, which may raise to give up.
        """
        plans, closed, starved = iter(plans), threading.Event(), set[int]()
        flying: deque[tuple[PackPlan | None, Future[Pack]]] = deque()

        def fetch(plan: PackPlan | None) -> Pack:
            if plan is None:
                return self.blank()
            cache = self.caches[plan.cache]
            for key in {cache.shard_of(sample).key for sample in plan.samples} if follow else ():
                while not cache.ledger.is_done(key):
                    starved.add(id(plan))
                    if closed.wait(FOLLOW_SECONDS):
                        raise Interrupted("The pack is no longer wanted.")
            starved.discard(id(plan))
            return self.read(plan)

        def next_pack() -> Pack:
            flying.extend((plan, pool.submit(fetch, plan)) for plan in islice(plans, READ_AHEAD + 1 - len(flying)))
            plan, future = flying.popleft()
            while not wait([future], FOLLOW_SECONDS).done:
                if id(plan) in starved:
                    while_waiting()
            return future.result()

        pool = ThreadPoolExecutor(READERS, initializer=self._adopt_device)
        try:
            yield next_pack
        finally:
            closed.set()
            pool.shutdown(cancel_futures=True)

    def _adopt_device(self) -> None:
        if self.device.type == "cuda":  # or pinning would open a context on GPU 0, which extraction may be using
            torch.cuda.set_device(self.device)

    def _read(self, plan: PackPlan, array: str) -> Pack:
        cache, pinned = self.caches[plan.cache], self.device.type == "cuda"
        lengths = cache.index.lengths[plan.samples]
        starts, real = np.cumsum(lengths) - lengths, int(lengths.sum())
        size = self.shape.padded(real, 0)[0]
        rows = torch.empty(size, cache.manifest.entry_bytes(array), dtype=torch.uint8, pin_memory=pinned)
        for sample, start, length in zip(plan.samples, starts, lengths):
            cache.read_entries(sample, rows.numpy()[start : start + length])
        rows.numpy()[real:] = 0
        found = tokens_of(rows.numpy())
        ids, mask = found.ids, found.mask
        positions = np.pad(np.arange(real) - np.repeat(starts, lengths), (0, size - real))
        blocks = draw_blocks(mask, positions, self.shape.anchors, plan.seed)
        blocks = np.pad(blocks, ((0, 0), (0, self.shape.padded(real, blocks.shape[1])[1] - blocks.shape[1])))
        tokens, drawn = torch.from_numpy(np.stack([ids, positions])), torch.from_numpy(blocks)
        if pinned:
            tokens, drawn = tokens.pin_memory(), drawn.pin_memory()
        return Pack(plan.cache, array, rows, tokens, drawn, real)
