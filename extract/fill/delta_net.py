"""Qwen3.5's linear attention, the gated delta net, for samples that are joined end to end.

transformers' own code would carry the recurrent state, and the convolution's window, from one sample into the next.
"""

import inspect
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def has_fast_kernel() -> bool:
    return find_spec("fla") is not None


def joined_forward(mixer: Any, hidden_states: Tensor, *, bounds: Tensor, offsets: Tensor, **_: Any) -> Tensor:
    """Takes the place of the module's `forward`, and uses its weights."""
    x = hidden_states[0]  # [tokens, hidden]
    mixed = _causal_convolution(mixer.in_proj_qkv(x), mixer.conv1d.weight[:, 0].float(), offsets)
    q, k, v = F.silu(mixed).to(x.dtype).split([mixer.key_dim, mixer.key_dim, mixer.value_dim], 1)
    q = _unit_length(q.unflatten(1, (-1, mixer.head_k_dim)))
    k = _unit_length(k.unflatten(1, (-1, mixer.head_k_dim)))
    v = v.unflatten(1, (-1, mixer.head_v_dim)).contiguous()
    log_decay = -mixer.A_log.float().exp() * F.softplus(mixer.in_proj_a(x).float() + mixer.dt_bias)
    write_strength = mixer.in_proj_b(x).sigmoid()
    out = _delta_rule(q, k, v, log_decay, write_strength, bounds)
    gate = mixer.in_proj_z(x).view(-1, mixer.head_v_dim)
    return mixer.out_proj(mixer.norm(out.flatten(0, 1), gate).view(1, len(x), -1))


def _causal_convolution(x: Tensor, kernel: Tensor, offsets: Tensor) -> Tensor:
    """x is [tokens, channels] and the kernel [channels, width]. No token reaches back past its sample's start."""
    terms = []
    for lag in range(kernel.shape[1]):
        earlier = F.pad(x, (0, 0, lag, 0))[: len(x)]
        in_same_sample = (offsets >= lag)[:, None]
        terms.append(earlier * kernel[:, -1 - lag] * in_same_sample)
    return sum(terms[1:], start=terms[0])


def _unit_length(x: Tensor) -> Tensor:
    return (x * (x.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


@torch.library.custom_op("dflash::delta_rule", mutates_args=())
def _delta_rule(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, strength: Tensor, bounds: Tensor) -> Tensor:
    """q, k and v are [tokens, heads, head size], and the two gates are [tokens, heads]."""
    if q.is_cuda and has_fast_kernel():
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        gates = {"g": log_decay[None], "beta": strength[None]}
        out, _state = chunk_gated_delta_rule(q[None], k[None], v[None], **gates, cu_seqlens=bounds)
        return out[0].contiguous()

    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    plain_rule = inspect.unwrap(torch_chunk_gated_delta_rule)  # the wrapper would send CPU tensors to a GPU kernel
    values_per_key = v.shape[1] // k.shape[1]
    q = q.repeat_interleave(values_per_key, 1)
    k = k.repeat_interleave(values_per_key, 1)
    outs = []
    for start, stop in pairwise(bounds.tolist()):
        sample = None, slice(start, stop)  # as a batch of one
        out, _state = plain_rule(q[sample], k[sample], v[sample], g=log_decay[sample], beta=strength[sample])
        outs.append(out[0])
    return torch.cat(outs).contiguous()


_delta_rule.register_fake(lambda q, k, v, *_: torch.empty_like(v))
