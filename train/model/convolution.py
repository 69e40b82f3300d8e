"""DFlash 2's short convolution around each sublayer, for the architectures that have it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_pipeline.common.errors import UserError

from .config import DrafterConfig, SlotCost
from .layers import Layer, Mask, Memory, Rope, linear

INWARD = 0
OUTWARD = 1
PASSES_AS_WEIGHTS = 5800  # for each channel of a layer. It is fitted to DFlash 2's step in docs/performance.md.
CONVOLUTION_KEYS = {"conv_width": "conv_kernel_size", "conv_group": "conv_group_size"}  # in config.json, by field


@dataclass(frozen=True, kw_only=True)
class ConvolvedConfig(DrafterConfig):
    causal: bool | None = False
    conv_width: int = 2
    conv_group: int = 16  # channels that share a shift of the kernel

    def __post_init__(self) -> None:
        if self.conv_group and self.hidden % self.conv_group:
            raise UserError(
                f"--arch {self.arch} needs a hidden size that {self.conv_group} divides, not {self.hidden}."
            )

    def slot_cost(self) -> SlotCost:
        if not self.conv_width:
            return SlotCost()
        shifts = 2 * 2 * self.conv_width * self.hidden // self.conv_group  # for two sublayers, and two ways
        return SlotCost(other_work=len(self.sliding) * self.hidden * (shifts + PASSES_AS_WEIGHTS))

    @classmethod
    def upgraded_from(cls, config: DrafterConfig) -> Self | None:
        if type(config) is not DrafterConfig or config.draft_vocabulary:
            return None
        fields = vars(config) | cls.new_fields(config.hidden)
        if not any(config.sliding):  # spelled out, as in released DFlash 2 drafters. Every layer keeps its reach.
            fields["causal"] = bool(config.causal)
        return cls(**fields)


class BlockConvolution(nn.Module):
    """Mixes each slot with those before it, on the way into a sublayer and on the way out.

    The kernel is a learned base for each channel, shifted by an amount that depends on the slot's input.
    """

    def __init__(self, config: ConvolvedConfig) -> None:
        super().__init__()
        self.group = config.conv_group
        self.width = config.conv_width
        self.base_kernel = nn.Parameter(torch.empty(2, self.width, config.hidden))  # [way, lag, channel]
        self.kernel_projection = linear(config.hidden, 2 * self.width * config.hidden // self.group)

    def forward(self, x: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        shifts = self.kernel_projection(x).unflatten(2, (2, self.width, -1, 1))  # [blocks, slots, way, lag, groups, 1]
        x = self._convolve(x, INWARD, shifts)
        x = sublayer(x)
        return self._convolve(x, OUTWARD, shifts)

    def _convolve(self, x: Tensor, way: int, shifts: Tensor) -> Tensor:
        grouped = x.unflatten(2, (-1, self.group))
        out = torch.zeros_like(x)
        for lag, base in enumerate(self.base_kernel[way].unbind()):
            earlier = F.pad(grouped, (0, 0, 0, 0, lag, 0))[:, : x.shape[1]]
            kernel = base.view(-1, self.group) + shifts[:, :, way, lag]
            out = out + (earlier * kernel).flatten(2)
        return out


class ConvolvedLayer(Layer):
    """Slots differ and are read wherever they are mixed, so the first and the last layer leave nothing out."""

    def __init__(self, config: ConvolvedConfig, number: int) -> None:
        super().__init__(config, number)
        self.attention_conv = BlockConvolution(config)
        self.mlp_conv = BlockConvolution(config)

    def forward(self, x: Tensor, context: Tensor, rope: Rope, mask: Mask, memory: Memory | None) -> Tensor:
        def attention(mixed: Tensor) -> Tensor:
            return self.self_attn(mixed, x.shape[1], context, rope, mask, memory)

        x = x + self.attention_conv(self.input_layernorm(x), attention)
        return x + self.mlp_conv(self.post_attention_layernorm(x), self.mlp)


def is_convolution(name: str) -> bool:
    return name.endswith(("base_kernel", "kernel_projection.weight"))


def initialize_convolution(name: str, weight: Tensor) -> None:
    """It starts as no change, so a DFlash drafter can be upgraded in place. `weight` holds zeros."""
    if name.endswith("base_kernel"):
        weight[:, 0] = 1
