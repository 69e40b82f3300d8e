"""The drafter, in plain PyTorch. Its parameters have the names of the serving format."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_pipeline.train.compute.attention import attend

from .config import DrafterConfig

INIT_STD = 0.02
Rope = tuple[Tensor, Tensor]  # cosines and sines, [context rows + slots, 1, head size / 2]
Memory = list[Tensor]  # while decoding: a layer's keys and values for the context so far


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def rotate(x: Tensor, rope: Rope) -> Tensor:
    cos, sin = (part[-len(x) :] for part in rope)
    first, second = x.float().chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.head_size = size = config.head_size
        self.q_proj, self.o_proj = (
            linear(config.hidden, config.heads * size),
            linear(config.heads * size, config.hidden),
        )
        self.k_proj, self.v_proj = (linear(config.hidden, config.key_heads * size) for _ in range(2))
        self.q_norm, self.k_norm = nn.RMSNorm(size, config.eps), nn.RMSNorm(size, config.eps)

    def forward(self, x: Tensor, context: Tensor, rope: Rope, mask: Any, memory: Memory | None) -> Tensor:
        slots, heads = x.flatten(0, 1), (-1, self.head_size)
        q = rotate(self.q_norm(self.q_proj(slots).unflatten(1, heads)), rope)
        k = rotate(self.k_norm(torch.cat([self.k_proj(context), self.k_proj(slots)]).unflatten(1, heads)), rope)
        v = torch.cat([self.v_proj(context), self.v_proj(slots)]).unflatten(1, heads)
        if memory is not None:
            k, v = (torch.cat(pair) for pair in zip(memory, (k, v))) if memory else (k, v)
            memory[:] = k[: -len(slots)], v[: -len(slots)]
        return self.o_proj(attend(q, k, v, mask).flatten(1)).view_as(x)


class MLP(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = linear(config.hidden, config.mlp), linear(config.hidden, config.mlp)
        self.down_proj = linear(config.mlp, config.hidden)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class BlockConvolution(nn.Module):
    """DFlash 2 mixes each slot with the one before it, on the way into a sublayer and on the way out."""

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.group = config.conv_group
        self.base_kernel = nn.Parameter(torch.empty(2, config.conv_width, config.hidden))  # in and out, lag, channel
        self.kernel_projection = linear(config.hidden, 2 * config.conv_width * config.hidden // self.group)

    def forward(self, x: Tensor, sublayer: Any) -> Tensor:
        shifts = self.kernel_projection(x).unflatten(2, (*self.base_kernel.shape[:2], -1, 1))
        return self._convolve(sublayer(self._convolve(x, 0, shifts)), 1, shifts)

    def _convolve(self, x: Tensor, side: int, shifts: Tensor) -> Tensor:
        grouped, out = x.unflatten(2, (-1, self.group)), torch.zeros_like(x)
        for lag, base in enumerate(self.base_kernel[side].unbind()):
            earlier = F.pad(grouped, (0, 0, 0, 0, lag, 0))[:, : x.shape[1]]
            out = out + (earlier * (base.view(-1, self.group) + shifts[:, :, side, lag])).flatten(2)
        return out


class Layer(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = nn.RMSNorm(config.hidden, config.eps), Attention(config)
        self.post_attention_layernorm, self.mlp = nn.RMSNorm(config.hidden, config.eps), MLP(config)
        self.attention_conv, self.mlp_conv = (
            BlockConvolution(config) if config.arch == "dflash2" else None for _ in range(2)
        )

    def forward(self, x: Tensor, context: Tensor, rope: Rope, mask: Any, memory: Memory | None) -> Tensor:
        def attention(normed: Tensor) -> Tensor:
            return self.self_attn(normed, context, rope, mask, memory)

        normed = self.input_layernorm(x)
        x = x + (attention(normed) if self.attention_conv is None else self.attention_conv(normed, attention))
        normed = self.post_attention_layernorm(x)
        return x + (self.mlp(normed) if self.mlp_conv is None else self.mlp_conv(normed, self.mlp))


class Selector(nn.Module):
    """DFlash 2 rescores a slot's best tokens by how well each follows the token chosen before."""

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.hidden_projection = linear(config.hidden, config.selector_rank)
        self.predecessor_codebook = nn.Parameter(torch.empty(config.vocabulary, config.selector_rank))
        self.successor_codebook = nn.Parameter(torch.empty(config.vocabulary, config.selector_rank))

    def forward(self, hidden: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
        query = F.embedding(previous, self.predecessor_codebook) * self.hidden_projection(hidden)
        return (F.embedding(candidates, self.successor_codebook) * query[..., None, :]).sum(-1, dtype=torch.float32)


class MarkovHead(nn.Module):
    """DSpark adds to the logits a low-rank function of the token chosen before."""

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(config.vocabulary, config.markov_rank)
        self.markov_w2 = linear(config.markov_rank, config.vocabulary)


class ConfidenceHead(nn.Module):
    """DSpark predicts each slot's chance of being accepted, as a logit, so that an engine can verify fewer."""

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.sees_markov = config.confidence_sees_markov
        self.proj = nn.Linear(config.hidden + config.markov_rank * self.sees_markov, 1)

    def forward(self, hidden: Tensor, markov: Tensor) -> Tensor:
        return self.proj(torch.cat([hidden, markov], -1) if self.sees_markov else hidden)[..., 0].float()


class Drafter(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.config, dspark = config, config.arch == "dspark"
        self.fc = linear(len(config.taps) * config.hidden, config.hidden)
        self.hidden_norm, self.norm = nn.RMSNorm(config.hidden, config.eps), nn.RMSNorm(config.hidden, config.eps)
        self.layers = nn.ModuleList(Layer(config) for _ in config.sliding)
        self.candidate_selector = Selector(config) if config.arch == "dflash2" else None
        self.markov_head = MarkovHead(config) if dspark else None
        self.confidence_head = ConfidenceHead(config) if dspark and config.confidence else None

    def forward(
        self, features: Tensor, x: Tensor, positions: Tensor, mask: Callable[[bool], Any], memory: Sequence[Memory] = ()
    ) -> Tensor:
        """From features [rows, taps × hidden] and the blocks' embeddings `x` [blocks, slots, hidden], what the head
        reads for each slot that predicts. `positions` are the rows' and then the slots'. `mask` takes `sliding`.
        """
        half = self.config.head_size // 2
        angles = positions[:, None, None] * self.config.rope_theta ** (-torch.arange(half, device=x.device) / half)
        context, rope = self.hidden_norm(self.fc(features)), (angles.cos(), angles.sin())
        for number, (layer, sliding) in enumerate(zip(self.layers, self.config.sliding)):
            x = layer(x, context, rope, mask(sliding), memory[number] if memory else None)
        return self.norm(x[:, self.config.first_slot :])


def empty_drafter(config: DrafterConfig) -> Drafter:
    """Shapes without storage."""
    with torch.device("meta"):
        return Drafter(config)


def initial_weight(name: str, shape: torch.Size, seed: int, device: torch.device) -> Tensor:
    """The additions of DFlash 2 and DSpark start as no change, so a DFlash drafter can be upgraded in place."""
    weight = torch.zeros(shape, device=device)
    if name.endswith("norm.weight"):
        return weight + 1
    if name.endswith("base_kernel"):
        weight[:, 0] = 1
    elif name.endswith(("predecessor_codebook", "markov_w1.weight")):
        weight.normal_(generator=torch.Generator(device).manual_seed(seed))
    elif not any(part in name for part in ("kernel_projection", "successor_codebook", "markov_w2", "confidence_head")):
        weight.normal_(std=INIT_STD, generator=torch.Generator(device).manual_seed(seed))
    return weight
