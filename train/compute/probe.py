"""A check of an attention that training may use on a device, forward and backward, against dense SDPA."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_pipeline.common.workers.compiler import Compiler
from dflash_pipeline.common.workers.devices import compute_dtype
from dflash_pipeline.train.model.config import MAX_HEAD_SIZE, Reach
from dflash_pipeline.train.model.layers import Mask

from .attention import Visibility, in_tiles, visibility
from .walks import in_walks

CONTEXT = 512
SAMPLE_TOKENS = 300
BLOCKS = 32
BLOCK_SIZE = 16
SLOTS = BLOCKS * BLOCK_SIZE
HEADS = 8
KEY_HEADS = 2
TOLERANCE = 0.02


def attention_error(device: torch.device, own_kernels: bool = False) -> float:
    """The largest relative error among the output and the gradients. Those kernels need a device that has them."""
    generator = torch.Generator().manual_seed(0)

    def random(tokens: int, heads: int) -> Tensor:
        return torch.randn(tokens, heads, MAX_HEAD_SIZE, generator=generator).to(device)

    anchors = torch.randint(1, CONTEXT, (BLOCKS,), generator=generator).sort().values.to(device)
    starts = anchors // SAMPLE_TOKENS * SAMPLE_TOKENS
    seen = visibility(starts, anchors, CONTEXT, BLOCK_SIZE, Reach(window=None, causal=False))
    exact = [random(SLOTS, HEADS), random(CONTEXT + SLOTS, KEY_HEADS), random(CONTEXT + SLOTS, KEY_HEADS)]
    slope = random(SLOTS, HEADS)

    compiler = Compiler.for_device(device, "bf16")
    mask: Mask = seen
    if compiler.compiles:
        mask = in_walks(seen, CONTEXT) if own_kernels else in_tiles(seen, CONTEXT)
    rounded = [x.to(compute_dtype(device), copy=True).requires_grad_() for x in exact]
    exact = [x.requires_grad_() for x in exact]
    ours = _with_gradients(compiler(_attend)(mask, *rounded), rounded, slope)
    theirs = _with_gradients(_attend_densely(seen, *exact), exact, slope)
    errors = [(found - expected).norm() / expected.norm() for found, expected in zip(ours, theirs)]
    return float(torch.stack(errors).max())


def _attend(mask: Mask, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return mask.attend(q, k, v)


def _attend_densely(seen: Visibility, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    grid = seen.allows(torch.arange(len(q), device=q.device)[:, None], torch.arange(len(k), device=q.device))
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, grid, enable_gqa=True).transpose(0, 1)


def _with_gradients(out: Tensor, inputs: list[Tensor], slope: Tensor) -> list[Tensor]:
    with torch.autograd.set_multithreading_enabled(False):
        return [out.detach(), *torch.autograd.grad(out, inputs, slope.to(out.dtype))]
