"""What each slot may see, and attention under that rule: compiled flex_attention on a GPU, SDPA anywhere."""

from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from dflash_pipeline.common.errors import UserError

TILE = 128
SDPA_QUERIES = 256


class Visibility(NamedTuple):
    """Keys are the context rows and then the slots. A query sees one range of each. All fields are int32 [slots]."""

    context_from: Tensor
    context_to: Tensor
    block_from: Tensor
    block_to: Tensor

    def allows(self, query: Tensor, key: Tensor) -> Tensor:
        in_context = (key >= self.context_from[query]) & (key < self.context_to[query])
        return in_context | ((key >= self.block_from[query]) & (key < self.block_to[query]))


def visibility(starts: Tensor, anchors: Tensor, rows: int, block: int, window: int | None, causal: bool) -> Visibility:
    """A block sees its own sample's rows strictly before the anchor, and itself. A window moves with each slot."""
    slot = torch.arange(block, device=anchors.device)
    first = rows + block * torch.arange(len(anchors), device=anchors.device)[:, None]  # each block's first key
    reach = window or rows + block
    context_from = starts[:, None].maximum(anchors[:, None] + slot - reach + 1).minimum(anchors[:, None])
    block_from = first + (slot - reach + 1).clamp_min(0)
    block_to = first + (slot + (1 if causal else reach)).clamp_max(block)
    ranges = torch.broadcast_tensors(context_from, anchors[:, None], block_from, block_to)
    return Visibility(*(bound.flatten().int() for bound in ranges))


def block_mask(seen: Visibility, rows: int) -> BlockMask:
    """The rule in tiles, found by comparing its ranges with the tiles' edges. The dense grid is never built."""
    slots = len(seen.block_to)
    edges = torch.arange(0, rows + slots, TILE, device=seen.block_to.device)
    context_from, context_to, block_from, block_to = (bound.view(-1, TILE, 1) for bound in seen)
    in_context = (context_from < edges + TILE) & (context_to > edges) & (context_from < context_to)
    touched = (in_context | ((block_from < edges + TILE) & (block_to > edges))).any(1)
    whole = ((context_from <= edges) & (context_to >= edges + TILE)).all(1)

    def listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
        tiles = tiles[None, None].int()
        return tiles.sum(3, dtype=torch.int32), tiles.argsort(dim=3, descending=True, stable=True).int()

    def rule(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return seen.allows(query, key)

    return BlockMask.from_kv_blocks(*listed(touched & ~whole), *listed(whole), BLOCK_SIZE=TILE, mask_mod=rule)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Visibility | BlockMask) -> Tensor:
    """q is [slots, heads, head size]; k and v are [context rows + slots, key heads, head size]."""
    q, k, v = (x[None].transpose(1, 2) for x in (q, k, v))
    if isinstance(mask, Visibility):
        parts = torch.arange(q.shape[2], device=q.device).split(SDPA_QUERIES)
        out = torch.cat([_sdpa(q, k, v, mask, queries) for queries in parts], 2)
    elif torch.compiler.is_compiling():
        # Every block reads the first keys, so their gradient is the backward's longest task. Copies share it out.
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        out = cast(Tensor, flex_attention(q, k, v, block_mask=mask))
    else:
        raise UserError(
            "flex_attention would run uncompiled and exhaust memory. Unset TORCHDYNAMO_DISABLE and the like."
        )
    return out[0].transpose(0, 1)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, seen: Visibility, queries: Tensor) -> Tensor:
    allowed = seen.allows(queries[:, None], torch.arange(k.shape[2], device=k.device))
    keys = allowed.any(0).nonzero()[:, 0]  # neighbouring slots see a small part of the pack
    k, v = k.index_select(2, keys), v.index_select(2, keys)
    return F.scaled_dot_product_attention(q.index_select(2, queries), k, v, allowed[:, keys], enable_gqa=True)
