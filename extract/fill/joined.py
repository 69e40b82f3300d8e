"""Runs the target on many samples joined end to end, with no padding and no leak between them.

Restarting the positions is not enough, so both kinds of attention are told where the samples begin. `bounds` has the
start of each sample and the end of the last, and `offsets` each token's position within its own sample. If samples
share their beginnings, `bounds` has the pieces of prefixes.py instead, and `forks` says how they hang together.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_pipeline.common.console import say
from dflash_pipeline.common.target.anatomy import body, decoder_layers
from dflash_pipeline.common.target.config import load_config, unsupported
from dflash_pipeline.common.target.float8 import load_in_float8
from dflash_pipeline.common.target.float8_modules import Arithmetic
from dflash_pipeline.common.target.taps import tapped
from dflash_pipeline.common.target.weights import load_model

from . import delta_net
from .attention import ATTENTION
from .prefixes import Forest, Forks

COMPILED_TYPES = ("llama", "qwen3", "qwen3_5_text")
JOINED_TYPES = (*COMPILED_TYPES, "qwen3_moe", "qwen3_5_moe_text")
PROBE_TOKENS = 64
WARMING_TOKENS = 2048  # kernels are laid out for their first call, so every worker makes the same large one
# Each float8 product is scaled by rows in the kernel that reads it. Without tiles of two dimensions, that kernel would
# load a scale for every element. Beside float8's rounding, the GPU's own exp is exact enough.
FLOAT8_OPTIONS: dict[str, Any] = {"triton.prefer_nd_tiling": True, "use_fast_math": True}
HEAD_TOLERANCE = 0.02  # relative. bfloat16 rounds each logit by up to 0.4%.


class States(NamedTuple):
    features: Tensor  # [tokens, taps × hidden]
    final: Tensor  # [tokens, hidden]: what the head reads
    rows: np.ndarray | None = None  # if samples share tokens: where each of theirs is among those above


class JoinedTarget:
    """A target of any other type, or with sliding layers, is run as it is, one sample at a time."""

    def __init__(self, model: Any, layers: Sequence[int], compile: bool, float8: Arithmetic | None = None) -> None:
        self.model = model
        self.float8 = float8
        self.layers = layers
        self.device = model.device
        self.joins = model.config._attn_implementation == ATTENTION
        self.compiled = compile and self.joins and model.config.model_type in COMPILED_TYPES
        if self.joins:
            self._join_linear_attention()
        self._require_plain_outputs()
        if self.compiled:
            for layer in decoder_layers(model):
                layer.forward = _compiled_for_any_length(layer.forward, float8)
            self(torch.zeros(WARMING_TOKENS, dtype=torch.long, device=self.device), [WARMING_TOKENS // 2] * 2)

    @classmethod
    def load(cls, target: str, devices: Sequence[str], layers: Sequence[int], compile: bool) -> "JoinedTarget":
        return cls(load_model(target, devices, **_loading_options(target)), layers, compile and _is_one_gpu(devices))

    @classmethod
    def in_float8(
        cls,
        target: str,
        tensors: dict[str, Any],
        devices: Sequence[str],
        layers: Sequence[int],
        compile: bool,
        after_reading: Callable[[], None] = lambda: None,
    ) -> "JoinedTarget":
        model, arithmetic = load_in_float8(target, tensors, devices, after_reading, **_loading_options(target))
        return cls(model, layers, compile and _is_one_gpu(devices), arithmetic)

    def exact(self) -> AbstractContextManager[None]:
        """Inside, a target in float8 computes as one that `load` gives."""
        return self.float8.exact() if self.float8 else nullcontext()

    @torch.no_grad()
    def __call__(self, input_ids: Tensor, lengths: Sequence[int]) -> States:
        """`input_ids` has the samples' tokens end to end."""
        if not self.joins:
            samples = [self._run(ids) for ids in input_ids.split(list(lengths))]
            return States(torch.cat([s.features for s in samples]), torch.cat([s.final for s in samples]))
        return self._run(input_ids, **self._joints(lengths))

    @torch.no_grad()
    def sharing(self, forest: Forest) -> States:
        """Only for a target that `joins`."""
        arrays = (forest.ids, forest.bounds, forest.offsets)
        input_ids, bounds, offsets = (torch.from_numpy(one).to(self.device, non_blocking=True) for one in arrays)
        forks = Forks(*(one.to(self.device, non_blocking=True) for one in forest.forks))
        states = self._run(input_ids, position_ids=offsets[None], bounds=bounds, offsets=offsets, forks=forks)
        return States(states.features, states.final, forest.rows)

    def warm_sharing(self) -> None:
        """The layers compile a second time for that."""
        if self.compiled:
            self.sharing(Forest.of([np.zeros(WARMING_TOKENS, np.int64)] * 2, [0, WARMING_TOKENS // 2]))

    def _joints(self, lengths: Sequence[int]) -> dict[str, Tensor]:
        bounds = torch.tensor([0, *lengths]).cumsum(0).int().to(self.device, non_blocking=True)
        offsets = torch.cat([torch.arange(length) for length in lengths]).to(self.device, non_blocking=True)
        return {"position_ids": offsets[None], "bounds": bounds, "offsets": offsets}

    @torch.no_grad()
    def _require_plain_outputs(self) -> None:
        """Whatever the config says, a tap must be one hidden state, and the stored head must give the logits."""
        config = self.model.config
        input_ids = torch.linspace(0, config.vocab_size - 1, PROBE_TOKENS, device=self.device).long()
        joints = self._joints([PROBE_TOKENS // 2] * 2) if self.joins else {}
        states = self._run(input_ids, **joints)
        if states.features.shape != (PROBE_TOKENS, len(self.layers) * config.hidden_size):
            raise unsupported(config, "its layers do not give one hidden state for each token")
        own = self.model(input_ids=input_ids[None], use_cache=False, **joints).logits[0].float()
        from_head = F.linear(states.final, self.model.lm_head.weight).float()
        error = float((from_head - own).norm() / own.norm())
        if error > HEAD_TOLERANCE:  # NaN is not, and is left to the screening of samples
            raise unsupported(config, f"its logits differ by {error:.0%} from what its head gives a drafter")

    def _run(self, input_ids: Tensor, **joints: Any) -> States:
        with tapped(self.model, self.layers) as taps:
            final = body(self.model)(input_ids=input_ids[None], use_cache=False, **joints).last_hidden_state
        return States(torch.cat(taps, 2)[0], final[0])

    def _join_linear_attention(self) -> None:
        mixers = [layer.linear_attn for layer in decoder_layers(self.model) if hasattr(layer, "linear_attn")]
        for mixer in mixers:
            mixer.forward = MethodType(delta_net.joined_forward, mixer)
        if mixers and self.device.type == "cuda" and not delta_net.has_fast_kernel():
            say("This target's linear attention is many times faster with `pip install flash-linear-attention`.")


def can_join(config: Any) -> bool:
    return config.model_type in JOINED_TYPES and not getattr(config, "sliding_window", None)


def _loading_options(target: str) -> dict[str, str]:
    return {"attn_implementation": ATTENTION} if can_join(load_config(target)) else {}


def _is_one_gpu(devices: Sequence[str]) -> bool:
    return len(devices) == 1 and devices[0] != "cpu"


def _compiled_for_any_length(forward: Callable, float8: Arithmetic | None) -> Callable:
    """Compiles a layer with the numbers of tokens and samples left open, and every other size fixed."""
    compiled = torch.compile(forward, fullgraph=True, options=FLOAT8_OPTIONS if float8 else None)

    def call(
        hidden_states: Tensor,
        *,
        position_embeddings: Any,
        bounds: Tensor,
        offsets: Tensor,
        forks: Forks | None = None,
        **_: Any,
    ) -> Tensor:
        joints = {"bounds": bounds, "offsets": offsets, "forks": forks}
        if float8 and float8.is_exact:  # it reads files
            return forward(hidden_states, position_embeddings=position_embeddings, **joints)
        for batched in (hidden_states, *position_embeddings):
            torch._dynamo.maybe_mark_dynamic(batched, 1)
        for vector in (bounds, offsets, *(forks or ())):
            torch._dynamo.maybe_mark_dynamic(vector, 0)
        return compiled(hidden_states, position_embeddings=position_embeddings, **joints)

    return call
