"""Runs the target on many samples joined end to end, with no padding and no leak between them.

Restarting the positions is not enough: linear attention would carry its state, and its convolution its window, from
one sample into the next. So both kinds of token mixer are given the samples' bounds. They are custom operators, which
lets a whole layer compile once for every mixture of lengths.
"""

import inspect
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from dflash_pipeline.common.console import say
from dflash_pipeline.common.target.config import load_config
from dflash_pipeline.common.target.taps import tapped
from dflash_pipeline.common.target.weights import load_model

ATTENTION = "packed_samples"  # transformers takes any name with "flash" in it for FlashAttention
COMPILED_TYPES = ("llama", "qwen3", "qwen3_5_text")
PACKED_TYPES = (*COMPILED_TYPES, "qwen3_moe", "qwen3_5_moe_text")


class PackedTarget:
    """A target of any other type, or with sliding layers, is run as it is, one sample at a time."""

    def __init__(self, model: Any, layers: Sequence[int], compile: bool) -> None:
        self.model, self.layers, self.device = model, layers, model.device
        self.packs = model.config._attn_implementation == ATTENTION
        self.compiled = compile and self.packs and model.config.model_type in COMPILED_TYPES
        if not self.packs:
            return
        mixers = [layer.linear_attn for layer in model.base_model.layers if hasattr(layer, "linear_attn")]
        for mixer in mixers:
            mixer.forward = MethodType(_linear_attention, mixer)
        if mixers and self.device.type == "cuda" and not find_spec("fla"):
            say("This target's linear attention is many times faster with `pip install flash-linear-attention`.")
        if self.compiled:
            for layer in model.base_model.layers:
                layer.forward = _for_any_length(layer.forward)

    @classmethod
    def load(cls, target: str, devices: Sequence[str], layers: Sequence[int], compile: bool) -> "PackedTarget":
        config = load_config(target)
        packs = config.model_type in PACKED_TYPES and not getattr(config, "sliding_window", None)
        model = load_model(target, devices, **{"attn_implementation": ATTENTION} if packs else {})
        return cls(model, layers, compile and len(devices) == 1 and devices[0] != "cpu")

    @torch.no_grad()
    def __call__(self, input_ids: Tensor, lengths: Sequence[int]) -> tuple[Tensor, Tensor]:
        """For the samples' tokens end to end: features [tokens, taps × hidden], and what the head reads."""
        if not self.packs:
            features, hidden = zip(*(self._run(ids) for ids in input_ids.split(list(lengths))))
            return torch.cat(features), torch.cat(hidden)
        bounds = torch.tensor([0, *lengths]).cumsum(0).int().to(self.device, non_blocking=True)
        positions = torch.cat([torch.arange(length) for length in lengths]).to(self.device, non_blocking=True)
        return self._run(input_ids, position_ids=positions[None], bounds=bounds, offsets=positions)

    def _run(self, input_ids: Tensor, **packing: Tensor) -> tuple[Tensor, Tensor]:
        with tapped(self.model, self.layers) as taps:
            hidden = self.model.base_model(input_ids=input_ids[None], use_cache=False, **packing).last_hidden_state
        return torch.cat(taps, 2)[0], hidden[0]


def _for_any_length(forward: Any) -> Any:
    """Compiles a layer with the numbers of tokens and samples left open, and every other size fixed."""
    compiled = torch.compile(forward, fullgraph=True)

    def call(hidden_states: Tensor, *, position_embeddings: Any, bounds: Tensor, offsets: Tensor, **_: Any) -> Tensor:
        for tensor, dimension in (
            (hidden_states, 1),
            *((x, 1) for x in position_embeddings),
            (bounds, 0),
            (offsets, 0),
        ):
            torch._dynamo.maybe_mark_dynamic(tensor, dimension)
        return compiled(hidden_states, position_embeddings=position_embeddings, bounds=bounds, offsets=offsets)

    return call


def _attention(_module: Any, q: Tensor, k: Tensor, v: Tensor, _mask: Any, *, scaling: float, bounds: Tensor,
               **_: Any) -> tuple[Tensor, None]:  # fmt: skip
    q, k, v = (x[0].transpose(0, 1).contiguous() for x in (q, k, v))
    return _causal_attention(q, k, v, bounds, scaling)[None], None


AttentionInterface.register(ATTENTION, _attention)


@torch.library.custom_op("dflash::causal_attention", mutates_args=())
def _causal_attention(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, scale: float) -> Tensor:
    """All are [tokens, heads, head size]. Sample n is the tokens from bounds[n] to bounds[n + 1]."""
    if q.is_cuda:  # the kernel behind torch's varlen_attn, whose own signature differs between versions
        flash = torch.ops.aten._flash_attention_forward
        return flash(q, k, v, bounds, bounds, len(q), len(q), 0.0, True, False, scale=scale)[0]
    samples = ([x[None, a:b].transpose(1, 2) for x in (q, k, v)] for a, b in pairwise(bounds.tolist()))
    attend: Any = partial(F.scaled_dot_product_attention, is_causal=True, scale=scale, enable_gqa=True)
    return torch.cat([attend(*sample)[0].transpose(0, 1) for sample in samples]).contiguous()


def _linear_attention(mixer: Any, hidden_states: Tensor, *, bounds: Tensor, offsets: Tensor, **_: Any) -> Tensor:
    """Qwen3.5's gated delta net, from the module's own weights. `offsets` is each token's position in its sample."""
    x = hidden_states[0]
    mixed, kernel = mixer.in_proj_qkv(x), mixer.conv1d.weight[:, 0].float()  # [tokens, channels], [channels, width]
    convolved = sum(
        F.pad(mixed, (0, 0, back, 0))[: len(x)] * kernel[:, -1 - back] * (offsets >= back)[:, None]
        for back in range(kernel.shape[1])
    )
    q, k, v = F.silu(torch.as_tensor(convolved)).to(x.dtype).split([mixer.key_dim, mixer.key_dim, mixer.value_dim], 1)
    q, k = (_unit(part.unflatten(1, (-1, mixer.head_k_dim))) for part in (q, k))
    v = v.unflatten(1, (-1, mixer.head_v_dim)).contiguous()
    decay = -mixer.A_log.float().exp() * F.softplus(mixer.in_proj_a(x).float() + mixer.dt_bias)
    out = _delta_rule(q, k, v, decay, mixer.in_proj_b(x).sigmoid(), bounds)
    out = mixer.norm(out.flatten(0, 1), mixer.in_proj_z(x).view(-1, mixer.head_v_dim))
    return mixer.out_proj(out.view(1, len(x), -1))


def _unit(x: Tensor) -> Tensor:
    return (x * (x.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


@torch.library.custom_op("dflash::delta_rule", mutates_args=())
def _delta_rule(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, bounds: Tensor) -> Tensor:
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    def run(kernel: Any, part: slice, **options: Any) -> Tensor:
        inputs, gates = (
            (q[None, part], k[None, part], v[None, part]),
            {"g": decay[None, part], "beta": beta[None, part]},
        )
        return kernel(*inputs, **gates, **options)[0][0]

    if q.is_cuda and find_spec("fla"):
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        return run(chunk_gated_delta_rule, slice(None), cu_seqlens=bounds).contiguous()
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    plain = inspect.unwrap(torch_chunk_gated_delta_rule)  # the wrapper would send CPU tensors to a GPU kernel
    return torch.cat([run(plain, slice(a, b)) for a, b in pairwise(bounds.tolist())]).contiguous()


_causal_attention.register_fake(lambda q, *_: torch.empty_like(q))
_delta_rule.register_fake(lambda q, k, v, *_: torch.empty_like(v))
