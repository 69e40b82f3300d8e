"""What each slot may see, and attention under that rule: SDPA anywhere, and compiled flex_attention on a GPU.

walks.py takes the place of the second on some cards.
"""

from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from dflash_pipeline.common.errors import UserError
from dflash_pipeline.train.model.config import Reach

TILE = 128  # flex_attention works on squares of this many queries and keys
SDPA_QUERIES = 256
GPU_SDPA_PAIRS = 1 << 25  # of a query and a key. A GPU waits for the host after each part, so it takes larger ones.


class Visibility(NamedTuple):
    """Keys are the context and then the slots. A query sees one range of each. All fields are int32 [slots]."""

    context_from: Tensor
    context_to: Tensor
    block_from: Tensor
    block_to: Tensor

    def allows(self, query: Tensor, key: Tensor) -> Tensor:
        in_context = (key >= self.context_from[query]) & (key < self.context_to[query])
        in_block = (key >= self.block_from[query]) & (key < self.block_to[query])
        return in_context | in_block

    def in_squares(self, size: int, context: int) -> tuple[Tensor, Tensor]:
        """Two of bool [tiles of queries, tiles of keys]: the squares with any pair allowed, and those with all.

        They are found by comparing the rule's ranges with the tiles' edges. The dense grid is never built.
        """
        left = torch.arange(0, context + len(self.block_to), size, device=self.block_to.device)
        right = left + size
        ranges = Visibility(*(bound.view(-1, size, 1) for bound in self))  # by tile of queries
        has_context = ranges.context_from < ranges.context_to
        meets_context = (ranges.context_from < right) & (ranges.context_to > left) & has_context
        meets_block = (ranges.block_from < right) & (ranges.block_to > left)
        whole = (ranges.context_from <= left) & (ranges.context_to >= right)
        return (meets_context | meets_block).any(1), whole.all(1)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """With SDPA, a few queries at a time."""
        q, k, v = map(_heads_first, (q, k, v))
        at_once = max(GPU_SDPA_PAIRS // k.shape[2], SDPA_QUERIES) if q.is_cuda else SDPA_QUERIES
        parts = torch.arange(q.shape[2], device=q.device).split(at_once)
        return _tokens_first(torch.cat([self._attend_some(q, k, v, queries) for queries in parts], 2))

    def _attend_some(self, q: Tensor, k: Tensor, v: Tensor, queries: Tensor) -> Tensor:
        allowed = self.allows(queries[:, None], torch.arange(k.shape[2], device=k.device))
        keys = allowed.any(0).nonzero()[:, 0]  # neighbouring slots see a small part of the pack
        k = k.index_select(2, keys)
        v = v.index_select(2, keys)
        return F.scaled_dot_product_attention(q.index_select(2, queries), k, v, allowed[:, keys], enable_gqa=True)


class TiledVisibility(NamedTuple):
    """The same rule, in the form that flex_attention takes."""

    tiles: BlockMask

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            raise UserError(
                "flex_attention would run uncompiled and exhaust memory. Unset TORCHDYNAMO_DISABLE and the like."
            )
        q, k, v = map(_heads_first, (q, k, v))
        # Every block reads the first keys, so their gradient is the backward's longest task. Copies share it out.
        copies = q.shape[1] // k.shape[1]
        k = k.repeat_interleave(copies, 1)
        v = v.repeat_interleave(copies, 1)
        return _tokens_first(cast(Tensor, flex_attention(q, k, v, block_mask=self.tiles)))


def visibility(starts: Tensor, anchors: Tensor, context: int, block_size: int, reach: Reach) -> Visibility:
    """A block sees its own sample strictly before the anchor, and itself. A window moves with each slot.

    `starts` and `anchors` are [blocks]: places among the `context` tokens.
    """
    starts = starts[:, None]
    anchors = anchors[:, None]
    slot = torch.arange(block_size, device=anchors.device)
    first_key = context + block_size * torch.arange(len(anchors), device=anchors.device)[:, None]  # of each block
    window = reach.window or context + block_size
    earliest = slot - window + 1  # in slots of the block, and so negative where it is in the context
    stop = slot + 1 if reach.causal else slot + window

    context_from = starts.maximum(anchors + earliest).minimum(anchors)
    block_from = first_key + earliest.clamp_min(0)
    block_to = first_key + stop.clamp_max(block_size)
    bounds = torch.broadcast_tensors(context_from, anchors, block_from, block_to)
    return Visibility(*(bound.flatten().int() for bound in bounds))


def in_tiles(seen: Visibility, context: int) -> TiledVisibility:
    touched, whole = seen.in_squares(TILE, context)

    def rule(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return seen.allows(query, key)

    partial_counts, partial_places = _listed(touched & ~whole)
    whole_counts, whole_places = _listed(whole)
    tiles = BlockMask.from_kv_blocks(
        partial_counts, partial_places, whole_counts, whole_places, BLOCK_SIZE=TILE, mask_mod=rule
    )
    return TiledVisibility(tiles)


def _listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """From bool [query tiles, key tiles]: how many are set for each tile of queries, and their places first."""
    tiles = tiles[None, None].int()
    return tiles.sum(3, dtype=torch.int32), tiles.argsort(dim=3, descending=True, stable=True).int()


def _heads_first(x: Tensor) -> Tensor:
    """[tokens, heads, head size] to [1, heads, tokens, head size]"""
    return x[None].transpose(1, 2)


def _tokens_first(x: Tensor) -> Tensor:
    return x[0].transpose(0, 1)
