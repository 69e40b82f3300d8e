"""Matrix products in float8, with a scale per tensor.

The casts are those of torchao's tensorwise recipe, and are tested against it. torchao itself casts the weights anew for
every pack, and sums its backward products in the slower, more exact way.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dflash_pipeline.common.errors import UserError

ALIGNMENT = 16
VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2


class Cast(NamedTuple):
    """Tensor cores read float8 only along the dimension that is summed, so a backward pass needs the transpose."""

    rows: Tensor
    columns: Tensor
    scale: Tensor

    def transposed(self) -> "Cast":
        return Cast(self.columns, self.rows, self.scale)


def cast(x: Tensor, dtype: torch.dtype = VALUES) -> Cast:
    largest = torch.linalg.vector_norm(x.detach(), torch.inf, 1).amax()  # by rows, which fuses with what makes x
    scale = largest.float().clamp_min(1e-12) / torch.finfo(dtype).max
    rows, columns = _both_layouts(x.detach(), scale, dtype)
    return Cast(rows, columns, scale)


def product(a: Cast, rows: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """a @ b.T, given b's rows and scale. Fast accumulation errs by 0.4% over 17,408 terms: a tenth of the casts."""
    return torch._scaled_mm(a.rows, rows.T, a.scale, scale, out_dtype=dtype, use_fast_accum=True)


class Linear(nn.Module):
    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight
        self.held: Cast | None = None

    def forward(self, x: Tensor) -> Tensor:
        flat, weight = x.flatten(0, -2), cast(self.weight) if self.held is None else self.held
        return _Products.apply(flat, self.weight, *cast(flat), *weight).unflatten(0, x.shape[:-1])


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, _weight: Tensor, *casts: Tensor) -> Tensor:
        inputs, weight = Cast(*casts[:3]), Cast(*casts[3:])
        ctx.save_for_backward(inputs.columns, inputs.scale, weight.columns, weight.scale)
        return product(inputs, weight.rows, weight.scale, x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, input_scale, weight, weight_scale = ctx.saved_tensors
        small, dtype = cast(gradient, GRADIENTS), gradient.dtype
        to_input = product(small, weight, weight_scale, dtype)
        return to_input, product(small.transposed(), inputs, input_scale, dtype), *[None] * 6


def convert_layers(layers: nn.Module) -> None:
    """`fc` stays as it is: an attention sink's features would take up the whole range."""
    for name, weight in list(layers.named_parameters()):
        if name.endswith("_proj.weight") and not any(size % ALIGNMENT for size in weight.shape):
            layers.set_submodule(name.removesuffix(".weight"), Linear(weight))


@contextmanager
def weights_held(model: nn.Module) -> Iterator[None]:
    """Casts the weights once for all the packs inside, during which they must not change."""
    linears = [module for module in model.modules() if isinstance(module, Linear)]
    try:
        for linear in linears:
            linear.held = cast(linear.weight)
        yield
    finally:
        for linear in linears:
            linear.held = None


def require_fp8(devices: list[str]) -> None:
    if any(device == "cpu" or torch.cuda.get_device_capability(device) < (8, 9) for device in devices):
        raise UserError("--precision fp8 needs GPUs of compute capability 8.9 or higher. Use --precision bf16.")


def _plain_layouts(x: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    small = (x.float() * scale.reciprocal()).to(dtype).contiguous()
    return small, small.T.clone(memory_format=torch.contiguous_format)


@torch.library.custom_op("dflash::both_layouts", mutates_args=())
def _both_layouts(x: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if not x.is_cuda:
        return _plain_layouts(x, scale, dtype)
    from .cast_kernel import both_layouts

    return both_layouts(x.contiguous(), scale, dtype)


_both_layouts.register_fake(_plain_layouts)
