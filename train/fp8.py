"""Matrix products in float8 with a scale per tensor: torchao's for the layers, and a weight cast once for the head."""

from importlib.util import find_spec

import torch
from torch import Tensor, nn

from ..common.errors import UserError

ALIGNMENT = 16


def convert_layers(layers: nn.Module, emulate: bool) -> None:
    """`fc` stays as it is: an attention sink's features would take up the whole range."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def fits(module: nn.Module, name: str) -> bool:
        return name.endswith("_proj") and all(size % ALIGNMENT == 0 for size in module.get_parameter("weight").shape)

    convert_to_float8_training(layers, config=Float8LinearConfig(emulate=emulate), module_filter_fn=fits)


def require_fp8(devices: list[str]) -> None:
    if not find_spec("torchao"):
        raise UserError("--precision fp8 needs torchao: install dflash-pipeline[fp8].")
    if any(device == "cpu" or torch.cuda.get_device_capability(device) < (8, 9) for device in devices):
        raise UserError("--precision fp8 needs GPUs of compute capability 8.9 or higher. Use --precision bf16.")


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax().float().clamp_min(1e-12) / torch.finfo(torch.float8_e4m3fn).max
    return (x.float() / scale).to(torch.float8_e4m3fn), scale


def product(x: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
    """x @ weight.T for a quantized weight, without gradient."""
    small, scale = quantize(x)
    return torch._scaled_mm(small, weight.T, scale, weight_scale, out_dtype=x.dtype, use_fast_accum=True)
