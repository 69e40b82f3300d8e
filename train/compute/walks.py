"""The visibility rule for attention_kernels.py, which takes the place of flex_attention where it has been tuned.

A walk lists the tiles that one tile meets: first a run of those that it sees whole, and then those that need the rule.
Unlike flex_attention's, these kernels start the longest walks first and need no copy of the keys for each head.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dflash_pipeline.common.workers.devices import is_hopper

from .attention import Visibility

TILE = 64
HEAD_SIZE = 128

# The columns of a table of walks. All count tiles.
OWN_TILE = 0
WHOLE_FROM = 1
WHOLE_TO = 2
PARTIAL_COUNT = 3
PARTIALS = 4  # and on


class Walks(NamedTuple):
    bounds: Tensor  # [the fields of Visibility, slots]
    of_queries: Tensor  # a row for each tile of queries, over tiles of keys
    of_keys: Tensor  # and the other way round

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out, _ = _forward(q.contiguous(), k.contiguous(), v.contiguous(), *self)
        return out


def has_kernels(device: torch.device, head_size: int) -> bool:
    return is_hopper(device) and head_size == HEAD_SIZE


def in_walks(seen: Visibility, context: int) -> Walks:
    touched, whole = seen.in_squares(TILE, context)
    return Walks(torch.stack(list(seen)), _table(touched, whole), _table(touched.T, whole.T))


def _table(touched: Tensor, whole: Tensor) -> Tensor:
    """Both are bool [own tiles, other tiles]. Whole tiles after the first run of them count as partial."""
    whole_from = whole.int().argmax(1, keepdim=True)
    is_before = torch.arange(whole.shape[1], device=whole.device) < whole_from
    in_run = (whole | is_before).cummin(1).values & whole
    partial = touched & ~in_run
    own_tile = torch.arange(len(whole), device=whole.device)[:, None]
    whole_to = whole_from + in_run.sum(1, keepdim=True)
    partials = partial.int().argsort(dim=1, descending=True, stable=True)
    table = torch.cat([own_tile, whole_from, whole_to, partial.sum(1, keepdim=True), partials], 1)
    longest_first = touched.sum(1).argsort(descending=True, stable=True)
    return table[longest_first].int().contiguous()


@torch.library.custom_op("dflash::walked_attention", mutates_args=())
def _forward(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, of_queries: Tensor, of_keys: Tensor
) -> tuple[Tensor, Tensor]:
    from .attention_kernels import forward  # Triton comes only with a torch for GPUs

    return forward(q, k, v, bounds, of_queries)


@torch.library.custom_op("dflash::walked_attention_backward", mutates_args=())
def _backward(
    slope: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bounds: Tensor,
    of_queries: Tensor,
    of_keys: Tensor,
    out: Tensor,
    normalisers: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    from .attention_kernels import backward

    return backward(slope, q, k, v, bounds, of_queries, of_keys, out, normalisers)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, *output)


def _differentiate(ctx: Any, slope: Tensor, _of_normalisers: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(slope.contiguous(), *ctx.saved_tensors), None, None, None


_forward.register_fake(lambda q, *_: (torch.empty_like(q), q.new_empty(q.shape[1], len(q), dtype=torch.float32)))
_backward.register_fake(lambda _slope, q, k, v, *_: (torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)))
_forward.register_autograd(_differentiate, setup_context=_save)
