"""A pack is some whole samples end to end, with the blocks drawn from them. It is what a device takes at once."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from dflash_pipeline.common.cache import FeatureCache
from dflash_pipeline.common.cache.entry_fields import tokens_of
from dflash_pipeline.common.cache.keys import TRAINING
from dflash_pipeline.common.workers import fp8
from dflash_pipeline.common.workers.host_memory import UploadPool, upload_beside_work

from .blocks import Blocks, draw_blocks
from .order import PackPlan


@dataclass(frozen=True)
class PackShape:
    tokens: int
    anchors: int
    block_size: int
    # Compiled code needs packs of the sizes that it was warmed for, and flex_attention is reliable only on whole tiles.
    tile: int | None  # None: packs are not padded
    long_tokens: int = 0  # in a pack of the samples that are longer than `tokens`

    def shortened(self) -> "PackShape":
        """With blocks of half the size, and as many more of them as make about the same number of slots."""
        block_size = self.block_size // 2
        return replace(self, block_size=block_size, anchors=self.anchors * self.block_size // block_size)

    def padded_tokens(self, real: int, is_long: bool) -> int:
        if self.tile is None:
            return max(real, 1)
        return _round_up(self.long_tokens if is_long else self.tokens, self.tile)

    def padded_blocks(self, real: int) -> int:
        if self.tile is None:
            return max(real, 1)
        blocks_of_whole_tiles = self.tile // math.gcd(self.tile, self.block_size)
        # A layer may take only some slots of each block, and float8 products must still get whole groups of rows.
        return _round_up(self.anchors, math.lcm(blocks_of_whole_tiles, fp8.ALIGNMENT))


@dataclass(frozen=True)
class Pack:
    cache: int
    array: str  # of that cache: training or held-out samples
    real_tokens: int  # the rest is padding, which is zero throughout
    entries: Tensor  # uint8 [tokens, entry bytes]
    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]: within what is stored of each sample. No window reaches across a gap in that.
    blocks: Blocks
    block_size: int
    is_long: bool = False

    def to(self, device: torch.device) -> "Pack":
        """Call it on the device's default stream, by which the reader tells when it may reuse the pack's memory."""
        pack = replace(self, entries=upload_beside_work(self.entries, device))
        return pack.map(lambda tensor: tensor.to(device, non_blocking=True))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Pack":
        return replace(
            self,
            entries=change(self.entries),
            ids=change(self.ids),
            positions=change(self.positions),
            blocks=self.blocks.map(change),
        )


class PackReader:
    """Reads packs into host memory, from which they can travel to `device` while it computes."""

    def __init__(self, caches: Sequence[FeatureCache], shape: PackShape, device: torch.device) -> None:
        self.caches = caches
        self.shape = shape
        self.device = device
        self._pinned = device.type == "cuda"
        self._pool = UploadPool(device)

    def blank(self, cache: int = 0, array: str = TRAINING, is_long: bool = False, short_blocks: bool = False) -> Pack:
        """A pack without samples, which adds nothing to the loss."""
        return self._read(
            PackPlan(cache, np.empty(0, np.int64), (0,), is_long=is_long, short_blocks=short_blocks), array
        )

    def read(self, plan: PackPlan) -> Pack:
        return self._read(plan, self.caches[plan.cache].shard_of(plan.samples[0]).array)

    def is_filled(self, plan: PackPlan) -> bool:
        cache = self.caches[plan.cache]
        return all(cache.ledger.is_done(cache.shard_of(sample).key) for sample in plan.samples)

    def _read(self, plan: PackPlan, array: str) -> Pack:
        cache = self.caches[plan.cache]
        lengths = cache.index.lengths[plan.samples]
        shape = self.shape.shortened() if plan.short_blocks else self.shape
        size = shape.padded_tokens(int(lengths.sum()), plan.is_long)
        entries = self._room_for_entries(size, cache.manifest.entry_bytes(array))
        positions = np.zeros(size, np.int64)
        filled = 0
        for sample, length in zip(plan.samples, lengths.tolist()):
            cache.read_entries(sample, entries.numpy()[filled : filled + length])
            positions[filled : filled + length] = np.arange(length)
            filled += length
        entries.numpy()[filled:] = 0

        tokens = tokens_of(entries.numpy())
        blocks = draw_blocks(tokens.mask, positions, shape.anchors, plan.seed, plan.part)
        blocks = blocks.padded_to(shape.padded_blocks(len(blocks.anchors)))
        ids = torch.from_numpy(tokens.ids)
        pack = Pack(
            plan.cache, array, filled, entries, ids, torch.from_numpy(positions), blocks, shape.block_size, plan.is_long
        )
        return pack.map(Tensor.pin_memory) if self._pinned else pack  # the entries are pinned already, and not copied

    def _room_for_entries(self, tokens: int, entry_bytes: int) -> Tensor:
        if self._pinned and self.shape.tile:
            return self._pool.take(tokens * entry_bytes).view(tokens, entry_bytes)
        # Packs that are not padded have every size, and torch reuses its memory for them by rounding those up.
        return torch.empty(tokens, entry_bytes, dtype=torch.uint8, pin_memory=self._pinned)


def _round_up(count: int, unit: int) -> int:
    return math.ceil(count / unit) * unit
