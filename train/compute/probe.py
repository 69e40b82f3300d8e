"""A check of the attention that training will use on a device, forward and backward, against dense SDPA."""

import torch
import torch.nn.functional as F

from dflash_pipeline.common.workers.compiler import Compiler
from dflash_pipeline.common.workers.devices import compute_dtype
from dflash_pipeline.common.workers.ranks import Worker
from dflash_pipeline.train.model.config import MAX_HEAD_SIZE

from .attention import attend, block_mask, visibility

ROWS, BLOCKS, BLOCK, HEADS, KEY_HEADS = 512, 32, 16, 8, 2
TOLERANCE = 0.02


def probe(worker: Worker) -> float:
    """The largest relative error among the output and the gradients."""
    device = torch.device(worker.devices[0])
    compiler, generator = Compiler.for_device(device, "bf16"), torch.Generator().manual_seed(0)
    anchors = torch.randint(1, ROWS, (BLOCKS,), generator=generator).sort().values.to(device)
    seen, slots = visibility(anchors // 300 * 300, anchors, ROWS, BLOCK, None, False), BLOCKS * BLOCK
    shapes = (slots, HEADS), (ROWS + slots, KEY_HEADS), (ROWS + slots, KEY_HEADS), (slots, HEADS)
    *exact, slope = (torch.randn(*shape, MAX_HEAD_SIZE, generator=generator).to(device) for shape in shapes)
    inputs = [x.to(compute_dtype(device), copy=True).requires_grad_() for x in exact]
    out = compiler(attend)(*inputs, block_mask(seen, ROWS) if compiler.backend else seen)
    grid = seen.allows(torch.arange(slots, device=device)[:, None], torch.arange(ROWS + slots, device=device))
    q, k, v = (x.requires_grad_().transpose(0, 1) for x in exact)
    expected = F.scaled_dot_product_attention(q, k, v, grid, enable_gqa=True).transpose(0, 1)
    with torch.autograd.set_multithreading_enabled(False):
        ours = out.detach(), *torch.autograd.grad(out, inputs, slope.to(out.dtype))
        theirs = expected.detach(), *torch.autograd.grad(expected, exact, slope)
    return float(torch.stack([(a - b).norm() / b.norm() for a, b in zip(ours, theirs)]).max())
