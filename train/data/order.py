"""Which samples share a pack, and the order of the packs. Both depend only on the caches, the seed and the epoch."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dflash_pipeline.common.cache import FeatureCache

POOL_SAMPLES = 4096  # are packed together: enough for about 1% padding, and few enough for --follow to start early
PACK_FIELDS = np.dtype([("cache", "i8"), ("pool", "i8"), ("size", "i8")])  # a pool is known by its first sample


@dataclass(frozen=True)
class PackPlan:
    cache: int  # a pack comes from one cache, so that one codec decodes it
    samples: np.ndarray
    seed: tuple[int, ...]  # for its anchors


class _OpenPack(NamedTuple):
    room: int
    number: int


def best_fit(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """The pack of each sample. The longest go first, each into the pack where it leaves the least room."""
    pack_of_sample = np.empty(len(lengths), np.int64)
    packs: list[_OpenPack] = []  # the fullest first
    for sample in np.argsort(-lengths, kind="stable").tolist():
        length = int(lengths[sample])
        tightest = bisect_left(packs, _OpenPack(length, 0))
        pack = packs.pop(tightest) if tightest < len(packs) else _OpenPack(capacity, len(packs))
        insort(packs, _OpenPack(pack.room - length, pack.number))
        pack_of_sample[sample] = pack.number
    return pack_of_sample


class Packing:
    """The packs of the caches' training samples, or of their held-out ones."""

    def __init__(
        self,
        caches: Sequence[FeatureCache],
        capacity: int,
        seed: int,
        held_out: bool = False,
        left_out: Sequence[np.ndarray] | None = None,  # for each cache: bool [samples]
    ) -> None:
        self.seed = seed
        members = []
        packs = []
        for number, cache in enumerate(caches):
            samples = cache.held_out_samples if held_out else cache.training_samples
            for first in range(samples.start, samples.stop, POOL_SAMPLES):
                pool = np.arange(first, min(first + POOL_SAMPLES, samples.stop))
                if left_out is not None:
                    pool = pool[~left_out[number][pool]]
                pack_of_sample = best_fit(cache.index.lengths[pool], capacity)
                members += pool[np.argsort(pack_of_sample, kind="stable")].tolist()
                packs += [(number, first, size) for size in np.bincount(pack_of_sample).tolist()]
        self.packs = np.array(packs, PACK_FIELDS)
        self.members = np.array(members, np.int64)  # the samples of all packs, end to end
        self.ends = np.cumsum(self.packs["size"])
        self._latest_order: dict[int, np.ndarray] = {}  # by its epoch

    def __len__(self) -> int:
        return len(self.packs)

    def plan(self, position: int) -> PackPlan:
        """The pack at a position in the endless series of epochs."""
        epoch, place = divmod(position, len(self))
        if epoch not in self._latest_order:
            self._latest_order = {epoch: self._shuffle(epoch)}
        number = int(self._latest_order[epoch][place])
        pack = self.packs[number]
        samples = self.members[self.ends[number] - pack["size"] : self.ends[number]]
        return PackPlan(int(pack["cache"]), samples, (self.seed, epoch, number))

    def share(self, positions: range, rank: int, world: int) -> list[PackPlan | None]:
        """One rank's part of these packs. None makes all parts equally long, so all ranks make the same collectives."""
        plans: list[PackPlan | None] = [self.plan(position) for position in positions[rank::world]]
        longest = len(positions[::world])
        return plans + [None] * (longest - len(plans))

    def _shuffle(self, epoch: int) -> np.ndarray:
        order = np.random.default_rng([self.seed, epoch]).permutation(len(self))
        if epoch > 0:
            return order
        # The first epoch takes each cache's pools in the order of their filling, and interleaves the caches evenly.
        shuffled = self.packs[order]
        by_cache_and_pool = order[np.lexsort((shuffled["pool"], shuffled["cache"]))]
        packs_of_cache = np.bincount(self.packs["cache"])
        progress = np.concatenate([(np.arange(count) + 0.5) / max(count, 1) for count in packs_of_cache])
        return by_cache_and_pool[np.argsort(progress, kind="stable")]
