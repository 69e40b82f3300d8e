"""LiLiCorr (arXiv 2608.20530): a small transformer reads every slot's best tokens at once, and scores each step from
one slot's candidates to the next one's. The draft follows those scores from left to right.

A new one has DFlash 2's convolutions too. The parameters have the names and shapes that vLLM and SGLang load.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_pipeline.common.errors import UserError

from .config import MAX_LAYERS, MAX_SIZE, YARN, DrafterConfig, SlotCost, named_class
from .convolution import CONVOLUTION_KEYS, ConvolvedConfig, ConvolvedLayer, initialize_convolution, is_convolution
from .drafter import Drafter, LogitBias, Prediction, Scores, States
from .layers import Layer
from .sampling import Drawn, draw_in_turn

# The published drafters have 8 candidates, 2 layers and 8 heads, and a width of 1,024 under a hidden size of 4,096.
CANDIDATES = 8
SCORER_LAYERS = 2
NARROWING = 2  # the scorer is narrower than the drafter by at least this factor
MAX_WIDTH = 1024
MAX_HEADS = 8
HEAD_SIZE = 64  # unless that makes too many heads
LOGIT_SCALE = 8.0  # of the scores, which are cosines
LOSS_WEIGHT = 1.0  # of the scorer's loss, beside the main one
MATRICES = (  # those of the scorer that Muon takes
    "layers.*_proj?weight",
    "pass_hidden_proj.weight",
    "context_proj.weight",
    "factor_input_proj.weight",
    "token_proj.weight",
    "*_head.weight",
)

ENGINES_CANDIDATES = (1, 2, 4, 8, 16)
RANK_FEATURES = 5
SCORER = "lilicorr."
KEYS = {  # in config.json, for each field
    "candidates": "lilicorr_candidate_topk",
    "scorer_width": "lilicorr_hidden_size",
    "scorer_layers": "lilicorr_num_layers",
    "scorer_heads": "lilicorr_num_heads",
    "scorer_mlp_ratio": "lilicorr_mlp_ratio",
    "vector_size": "lilicorr_factor_dim",
    "vector_eps": "lilicorr_vector_eps",
    "logit_scale": "lilicorr_logit_scale",
}

# How a new scorer starts: see `_initialize_scorer`.
INIT_GAIN = 0.5  # of a random matrix: the size of its outputs, for inputs of size 1
DOUBT = 0  # the channel that holds how far down a candidate ranks
DOUBT_GAIN = 0.015  # makes the second candidate score about 1.5 below the first, and the eighth 3 to 4
OUTGOING_SIZE = 0.25
SAMPLED_TOKENS = 4096  # by which the embedding is measured
SILENT_AT_FIRST = ("pass_hidden_proj.weight", "out_proj.weight", "down_proj.weight", "out_head.weight")


@dataclass(frozen=True, kw_only=True)
class LiLiCorrConfig(ConvolvedConfig):
    arch: ClassVar[str] = "lilicorr"
    class_name: ClassVar[str] = "LiLiCorrDraftModel"
    sglang_serves: ClassVar[tuple[str, ...]] = (YARN,)
    llama_cpp_loads: ClassVar[bool] = False
    own_keys: ClassVar[tuple[str, ...]] = (*KEYS.values(), *CONVOLUTION_KEYS.values(), "lilicorr_enabled")
    own_matrices: ClassVar[tuple[str, ...]] = tuple(SCORER + pattern for pattern in MATRICES)
    may_be_zero: ClassVar[tuple[str, ...]] = (*DrafterConfig.may_be_zero, *CONVOLUTION_KEYS)  # no convolutions

    candidates: int  # of each slot
    scorer_width: int
    scorer_layers: int
    scorer_heads: int
    scorer_mlp_ratio: float = 2.0
    vector_size: int  # of the vectors whose cosines are the scores
    vector_eps: float = 1e-4
    logit_scale: float

    def __post_init__(self) -> None:
        super().__post_init__()
        # Engines would look the candidates up in the target's embedding, and score all slots but the anchor's.
        if self.own_embedding or self.draft_vocabulary or self.first_slot != 1:
            raise UserError("LiLiCorr cannot have an embedding of its own, a draft_vocab_size or sample_from_anchor")

    @property
    def scorer_mlp(self) -> int:
        return int(self.scorer_width * self.scorer_mlp_ratio)

    def slot_cost(self) -> SlotCost:
        width = self.scorer_width
        layers = self.scorer_layers * (4 * width + 2 * self.scorer_mlp)
        outputs = layers + 3 * width + 2 * self.vector_size  # of the matrices, which each have `width` inputs
        affinities = self.scorer_layers * self.scorer_heads * self.draft_tokens * self.candidates
        saved = self.hidden + 2 * outputs + affinities
        weights = width * (self.hidden + outputs)
        return SlotCost(self.candidates * weights, self.candidates * saved, super().slot_cost().other_work)

    def size_rules(self) -> dict[str, bool]:
        return super().size_rules() | {
            f"its {KEYS['candidates']} must be one of {ENGINES_CANDIDATES}": self.candidates in ENGINES_CANDIDATES,
            "it cannot have more candidates than tokens": self.candidates <= self.vocabulary,
            f"its {KEYS['scorer_layers']} cannot exceed {MAX_LAYERS}": self.scorer_layers <= MAX_LAYERS,
            f"its {KEYS['scorer_heads']} must divide the width": self.scorer_width % self.scorer_heads == 0,
            f"its {KEYS['scorer_mlp_ratio']} is out of range": 1 <= self.scorer_mlp <= MAX_SIZE,
            f"its {KEYS['vector_eps']} must be positive": self.vector_eps > 0,
            f"its {KEYS['logit_scale']} must be positive": self.logit_scale > 0,
            "it must set conv_kernel_size and conv_group_size, or neither": bool(self.conv_width)
            == bool(self.conv_group),
        }

    @classmethod
    def new_fields(cls, hidden: int) -> dict[str, Any]:
        width = min(2 ** int(math.log2(hidden / NARROWING)), MAX_WIDTH)
        return {
            "candidates": CANDIDATES,
            "scorer_width": width,
            "scorer_layers": SCORER_LAYERS,
            "scorer_heads": min(math.ceil(width / HEAD_SIZE), MAX_HEADS),
            "vector_size": width,
            "logit_scale": LOGIT_SCALE,
        }

    @classmethod
    def upgraded_from(cls, config: DrafterConfig) -> Self | None:
        if config.own_embedding or config.first_slot != 1:
            return None
        return super().upgraded_from(config)

    def to_json(self) -> dict[str, Any]:
        config = super().to_json()
        config["dflash_config"] |= {key: getattr(self, field) for field, key in (KEYS | CONVOLUTION_KEYS).items()}
        return config

    @classmethod
    def recognises(cls, keys: dict[str, Any]) -> bool:
        return named_class(keys) == cls.class_name

    @classmethod
    def own_fields(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """The scorer's keys have no defaults, since no tensor would show a wrong guess at some of them."""
        if not keys.get("lilicorr_enabled", True):
            raise UserError("its config sets lilicorr_enabled to false, which engines refuse")
        fields = {field: keys[key] for field, key in KEYS.items()}
        fields["scorer_width"] = fields["scorer_width"] or keys["hidden_size"]
        return fields | {field: keys.get(key) or 0 for field, key in CONVOLUTION_KEYS.items()}


class FeedForward(nn.Module):
    def __init__(self, inputs: int, middle: int, outputs: int) -> None:
        super().__init__()
        self.up_proj = nn.Linear(inputs, middle)
        self.down_proj = nn.Linear(middle, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.up_proj(x)))


class CandidateAttention(nn.Module):
    """Among all of a block's candidates. They are too few for a fused kernel to pay, and the bias needs a gradient."""

    def __init__(self, config: LiLiCorrConfig) -> None:
        super().__init__()
        width = config.scorer_width
        self.heads = config.scorer_heads
        self.in_proj_weight = nn.Parameter(torch.empty(3 * width, width))
        self.in_proj_bias = nn.Parameter(torch.empty(3 * width))
        self.out_proj = nn.Linear(width, width)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        """`x` is [blocks, slots × candidates, width]."""
        projected = F.linear(x, self.in_proj_weight, self.in_proj_bias).unflatten(2, (3, self.heads, -1))
        q, k, v = projected.permute(2, 0, 3, 1, 4).unbind()  # [blocks, heads, slots × candidates, head size]
        affinities = (q @ k.mT).float() / math.sqrt(q.shape[3]) + bias
        mixed = affinities.softmax(3).to(v.dtype) @ v
        return self.out_proj(mixed.transpose(1, 2).flatten(2))


class ScorerLayer(nn.Module):
    def __init__(self, config: LiLiCorrConfig) -> None:
        super().__init__()
        width = config.scorer_width
        self.attn_norm = nn.RMSNorm(width, config.eps)
        self.attn = CandidateAttention(config)
        self.mlp_norm = nn.RMSNorm(width, config.eps)
        self.mlp = FeedForward(width, config.scorer_mlp, width)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        x = x + self.attn(self.attn_norm(x), bias)
        return x + self.mlp(self.mlp_norm(x))


class Scorer(nn.Module):
    """Gives each candidate an incoming and an outgoing vector. A step scores the cosine of the two that it joins."""

    def __init__(self, config: LiLiCorrConfig) -> None:
        super().__init__()
        width = config.scorer_width
        self.config = config
        self.token_proj = nn.Identity() if width == config.hidden else nn.Linear(config.hidden, width)
        self.pass_hidden_proj = nn.Linear(config.hidden, width)
        self.feature_norm = nn.LayerNorm(RANK_FEATURES)
        self.feature_mlp = FeedForward(RANK_FEATURES, width, width)
        self.slot_embedding = nn.Parameter(torch.empty(1, 1, config.draft_tokens, 1, width))
        self.rank_embedding = nn.Parameter(torch.empty(1, 1, 1, config.candidates, width))
        self.relative_slot_bias = nn.Parameter(torch.empty(config.scorer_heads, 2 * config.block_size - 1))
        self.same_slot_bias = nn.Parameter(torch.empty(config.scorer_heads))
        self.layers = nn.ModuleList(ScorerLayer(config) for _ in range(config.scorer_layers))
        self.output_norm = nn.RMSNorm(width, config.eps)
        self.context_proj = nn.Linear(config.hidden, width)
        self.anchor_norm = nn.RMSNorm(width, config.eps)
        self.factor_input_proj = nn.Linear(3 * width, width)
        self.in_head = nn.Linear(width, config.vector_size)
        self.out_head = nn.Linear(width, config.vector_size)
        self.anchor_out_head = nn.Linear(width, config.vector_size)

    def forward(
        self,
        embedded: Tensor,  # [blocks, slots, candidates, hidden], the best first. The slots may be fewer than a block's.
        logprobs: Tensor,  # float32 [blocks, slots, candidates], over the whole vocabulary
        hidden: Tensor,  # [blocks, slots, hidden]
        latest_context: Tensor,  # [blocks, hidden]
    ) -> Tensor:
        """float32 [blocks, slots, the candidate of the slot before, candidates]. The first slot's rows are alike."""
        _, slots, candidates = logprobs.shape
        x = self.token_proj(embedded) + self.pass_hidden_proj(hidden)[:, :, None]
        x = x + self.feature_mlp(self.feature_norm(_rank_features(logprobs).to(x.dtype)))
        x = x + self.slot_embedding[0, :, :slots] + self.rank_embedding[0]
        x = x.flatten(1, 2)
        bias = self._attention_bias(slots, candidates)
        for layer in self.layers:
            x = layer(x, bias)

        anchor = self.anchor_norm(self.context_proj(latest_context))[:, None]
        x = self._with_anchor(self.output_norm(x), anchor)
        incoming = self._unit(self.in_head(x))
        from_anchor = self._unit(self.anchor_out_head(anchor)).expand(-1, candidates, -1)
        outgoing = torch.cat([from_anchor, self._unit(self.out_head(x))[:, :-candidates]], 1)
        cosines = outgoing.unflatten(1, (slots, candidates)) @ incoming.unflatten(1, (slots, candidates)).mT
        return self.config.logit_scale * cosines.float()

    def _attention_bias(self, slots: int, candidates: int) -> Tensor:
        """[heads, slots × candidates, slots × candidates], by how many slots the query lies after the key."""
        places = torch.arange(slots, device=self.same_slot_bias.device)
        distances = places[:, None] - places
        by_slot = self.relative_slot_bias.float()[:, distances + self.config.block_size - 1]
        by_slot = by_slot + self.same_slot_bias[:, None, None] * (distances == 0)
        by_candidate = by_slot[:, :, None, :, None].expand(-1, -1, candidates, -1, candidates)
        return by_candidate.reshape(-1, slots * candidates, slots * candidates)

    def _with_anchor(self, x: Tensor, anchor: Tensor) -> Tensor:
        """One projection of x, the anchor and their product, in parts, so that the anchor's is taken once a block."""
        of_x, of_anchor, of_product = self.factor_input_proj.weight.chunk(3, 1)
        shared = F.linear(anchor, of_anchor, self.factor_input_proj.bias)
        return F.silu(F.linear(x, of_x) + F.linear(x * anchor, of_product) + shared)

    def _unit(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors, dim=-1, eps=self.config.vector_eps)


def _rank_features(logprobs: Tensor) -> Tensor:
    """[blocks, slots, candidates, RANK_FEATURES]: what the drafter itself thinks of each candidate."""
    candidates = logprobs.shape[2]
    ranks = torch.arange(candidates, device=logprobs.device).float().expand_as(logprobs)
    is_best = (ranks == 0).float()
    behind_the_best = logprobs - logprobs[..., :1]
    return torch.stack([logprobs, logprobs.exp(), behind_the_best, ranks / max(candidates - 1, 1), is_best], 3)


class LiLiCorrDrafter(Drafter):
    config: LiLiCorrConfig

    def __init__(self, config: LiLiCorrConfig) -> None:
        super().__init__(config)
        self.candidates = config.candidates
        self.lilicorr = Scorer(config)

    def new_layer(self, number: int) -> Layer:
        return ConvolvedLayer(self.config, number) if self.config.conv_width else super().new_layer(number)

    def compiled_parts(self) -> list[nn.Module]:
        return [*super().compiled_parts(), self.lilicorr]

    def initialize(self, name: str, weight: Tensor, generator: torch.Generator, embedding: Tensor) -> None:
        if name.startswith(SCORER):
            _initialize_scorer(name.removeprefix(SCORER), weight, generator, embedding)
        elif is_convolution(name):
            initialize_convolution(name, weight)
        else:
            super().initialize(name, weight, generator, embedding)

    def inherited(self, name: str, weight: Tensor) -> Tensor:
        """A shorter block drops the last slots and the longest distances. A longer one repeats them."""
        if name == SCORER + "slot_embedding":
            slots = torch.arange(self.config.draft_tokens, device=weight.device)
            return weight[:, :, slots.clamp_max(weight.shape[2] - 1)]
        if name == SCORER + "relative_slot_bias":
            reach = self.config.block_size - 1
            middle = weight.shape[1] // 2
            distances = torch.arange(-reach, reach + 1, device=weight.device)
            if reach > middle:  # the table's ends are never trained: no two slots are that far apart
                distances = distances.clamp(1 - middle, middle - 1)
            return weight[:, middle + distances]
        return weight

    def predict(self, states: States, previous: Tensor, bias: LogitBias | None, scores: Scores) -> Prediction:
        """The scorer learns from the cross-entropy among the candidates, along the true path while they hold it.

        A draft that is right so far is on that path, so these tokens are right for exactly as long as the draft is.
        """
        logprobs = scores.candidate_logits - scores.normaliser[..., None]
        steps = self._steps(states, scores.candidates, logprobs)
        was_true = scores.candidates[:, :-1] == previous[:, 1:, None]
        is_true_row = F.pad(was_true, (0, 0, 1, 0), value=True)  # all of the first slot's are the anchor's
        is_found, rows = is_true_row.max(2)
        logits = steps.take_along_dim(rows[..., None, None], 2)[:, :, 0]
        log_likelihoods = (scores.candidate_shares * logits.log_softmax(2)).sum(2)
        loss = -LOSS_WEIGHT * (log_likelihoods * scores.weights * is_found.cumprod(1)).sum()
        tokens = scores.candidates.gather(2, logits.argmax(2, keepdim=True))[..., 0]
        return Prediction(tokens, loss)

    def draft(self, states: States, logits: Tensor, anchor: Tensor, temperature: float) -> Drawn:
        best = logits.log_softmax(1).topk(self.candidates)
        steps = self._steps(states, best.indices[None], best.values[None])[0]

        def after(slot: int, rank: Tensor) -> Tensor:
            return F.embedding(rank, steps[slot])  # indexing would wait for the GPU

        ranks = draw_in_turn(after, len(logits), torch.zeros_like(anchor), temperature)
        return ranks.among(best.indices, logits.shape[1], temperature)

    def _steps(self, states: States, candidates: Tensor, logprobs: Tensor) -> Tensor:
        return self.lilicorr(
            F.embedding(candidates, states.embedding), logprobs, states.hidden, states.latest_context()
        )


def _initialize_scorer(name: str, weight: Tensor, generator: torch.Generator, embedding: Tensor) -> None:
    """The scores replace the logits, so a random scorer would draft at random. This one starts with each slot's best.

    One channel carries a doubt, which grows with the rank, into the incoming vectors, and every outgoing vector points
    against it. The other channels carry a random image of the token, from which the outgoing vectors learn at once.
    """
    if name.endswith("norm.weight"):
        weight.fill_(1)
    elif name.endswith("weight") and not name.endswith(SILENT_AT_FIRST):
        weight.normal_(std=INIT_GAIN / math.sqrt(weight.shape[1]), generator=generator)

    if name == "token_proj.weight":
        _fit_to_embedding(weight, embedding)
        weight[DOUBT] = 0
    elif name == "rank_embedding":
        weight[..., DOUBT] = torch.arange(1, weight.shape[3] + 1, device=weight.device).log2()
    elif name == "factor_input_proj.weight":
        weight[DOUBT] = 0
        weight[DOUBT, DOUBT] = 1
    elif name == "in_head.weight":
        weight[DOUBT] = 0
        weight[DOUBT, DOUBT] = DOUBT_GAIN * math.sqrt(len(weight))
    elif name.endswith("out_head.bias"):
        weight[DOUBT] = -OUTGOING_SIZE * math.sqrt(len(weight))


def _fit_to_embedding(weight: Tensor, embedding: Tensor) -> None:
    """Makes a projection blind to what all tokens share, and its outputs of one size whatever the embedding's is."""
    sample = embedding[:: math.ceil(len(embedding) / SAMPLED_TOKENS)].float()
    shared = F.normalize(sample.mean(0), dim=0)
    weight -= torch.outer(weight @ shared, shared)
    weight *= INIT_GAIN / (sample @ weight.T).std()
