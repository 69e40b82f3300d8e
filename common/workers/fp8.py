"""Matrix products in float8, with a scale per tensor.

The casts are those of torchao's tensorwise recipe, and are tested against it. torchao itself casts the weights anew for
every pack, and sums its backward products in the slower, more exact way.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dflash_pipeline.common.errors import UserError

ALIGNMENT = 16
VALUES = torch.float8_e4m3fn
GRADIENTS = torch.float8_e5m2  # less precision, and more range


class Operand(NamedTuple):
    """A matrix in float8. Its true values are these times the scale."""

    values: Tensor
    scale: Tensor

    def rows(self, numbers: Tensor) -> "Operand":
        as_bytes = self.values.view(torch.uint8)  # which every version of torch can index
        return Operand(as_bytes[numbers].view(self.values.dtype), self.scale)


class Cast(NamedTuple):
    """Tensor cores read float8 only along the dimension that is summed, so a backward pass needs the transpose."""

    plain: Operand
    transposed: Operand


def cast(x: Tensor, dtype: torch.dtype = VALUES) -> Cast:
    largest = torch.linalg.vector_norm(x.detach(), torch.inf, 1).amax()  # by rows, which fuses with what makes x
    scale = largest.float().clamp_min(1e-12) / torch.finfo(dtype).max
    plain, transposed = _both_layouts(x.detach(), scale, dtype)
    return Cast(Operand(plain, scale), Operand(transposed, scale))


def product(a: Operand, b: Operand, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    """a @ b.T + bias. Fast accumulation errs by 0.4% over 17,408 terms, which is a tenth of what the casts do."""
    return torch._scaled_mm(a.values, b.values.T, a.scale, b.scale, bias=bias, out_dtype=dtype, use_fast_accum=True)


def fits(weight: Tensor) -> bool:
    """Whether tensor cores take a matrix of this shape in float8."""
    return all(size % ALIGNMENT == 0 for size in weight.shape)


class Linear(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight
        self.held: Cast | None = None

    def forward(self, x: Tensor) -> Tensor:
        flat = x.flatten(0, -2)
        weight = cast(self.weight) if self.held is None else self.held
        return _Products.apply(flat, self.weight, cast(flat), weight).unflatten(0, x.shape[:-1])


class _Products(torch.autograd.Function):
    """The first two arguments only receive the gradients. The arithmetic is on their casts."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, _weight: Tensor, small_x: Cast, small_weight: Cast) -> Tensor:
        ctx.save_for_backward(*small_x.transposed, *small_weight.transposed)
        return product(small_x.plain, small_weight.plain, x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x_values, x_scale, weight_values, weight_scale = ctx.saved_tensors
        small_gradient = cast(gradient, GRADIENTS)
        to_x = product(small_gradient.plain, Operand(weight_values, weight_scale), gradient.dtype)
        to_weight = product(small_gradient.transposed, Operand(x_values, x_scale), gradient.dtype)
        return to_x, to_weight, None, None


def is_projection(name: str) -> bool:
    """Whether a parameter is a matrix of an attention or an MLP, by the names that transformers gives them."""
    return name.endswith("_proj.weight")


def convert_projections(module: nn.Module) -> None:
    """Makes the projections below `module` compute in float8. One with a bias stays as it is."""
    for name, weight in list(module.named_parameters()):
        owner = name.removesuffix(".weight")
        if is_projection(name) and fits(weight) and module.get_submodule(owner).bias is None:
            module.set_submodule(owner, Linear(weight))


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


@contextmanager
def weights_held_from_first_call(layers: Iterable[nn.Module]) -> Iterator[None]:
    """`weights_held` for each layer, from when it is first called. Its earlier hooks may still be bringing them."""
    held: set[nn.Module] = set()

    def hold(layer: nn.Module, _arguments: Any) -> None:
        if layer not in held:
            held.add(layer)
            stack.enter_context(weights_held(layer))

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(hold))
        yield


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
