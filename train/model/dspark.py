"""DSpark: the anchor's slot predicts too, the previous token biases the logits, and a head guesses at acceptance.

DeepSpec saves its plain DFlash drafters as DSpark without a Markov head. Their anchor's slot predicts all the same.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import OTHER_FIRST_SLOT, YARN, DrafterConfig, SlotCost, named_class
from .drafter import Drafter, LogitBias, Prediction, Scores, States
from .layers import linear
from .sampling import Drawn, draw_in_turn


@dataclass(frozen=True, kw_only=True)
class DSparkConfig(DrafterConfig):
    arch: ClassVar[str] = "dspark"
    class_name: ClassVar[str] = "Qwen3DSparkModel"
    engine_method: ClassVar[str] = "dspark"
    sglang_block_flag: ClassVar[str] = "--speculative-dspark-block-size"
    sglang_serves: ClassVar[tuple[str, ...]] = (OTHER_FIRST_SLOT, YARN)
    own_keys: ClassVar[tuple[str, ...]] = (
        "markov_rank",
        "enable_confidence_head",
        "confidence_head_with_markov",
        "confidence_head_alpha",
    )
    may_be_zero: ClassVar[tuple[str, ...]] = (*DrafterConfig.may_be_zero, "markov_rank")
    default_l1: ClassVar[float] = 0.9

    first_slot: int = 0
    markov_rank: int = 256  # 0: it has no Markov head
    confidence: bool = True
    confidence_sees_markov: bool = True

    @property
    def sglang_block(self) -> int:
        return self.draft_tokens

    def slot_cost(self) -> SlotCost:
        return SlotCost(weights=self.markov_rank * self.head_rows, needs_exact_head=self.markov_rank > 0)

    def rarities(self) -> list[str]:
        rarities = super().rarities()
        if not self.markov_rank:
            rarities.append("a markov_rank of 0")
        return rarities

    def to_json(self) -> dict[str, Any]:
        config = super().to_json()
        config |= config["dflash_config"]  # DSpark's loaders look for these at the top
        config["markov_rank"] = self.markov_rank
        config["markov_head_type"] = "vanilla"
        config["enable_confidence_head"] = self.confidence
        config["confidence_head_with_markov"] = self.confidence_sees_markov
        return config

    @classmethod
    def recognises(cls, keys: dict[str, Any]) -> bool:
        return named_class(keys) == cls.class_name or bool(keys.get("markov_rank"))

    @classmethod
    def own_fields(cls, keys: dict[str, Any]) -> dict[str, Any]:
        rank = keys.get("markov_rank") or 0
        return {
            "markov_rank": rank,
            "confidence": bool(keys.get("enable_confidence_head", keys.get("confidence_head_alpha"))),
            "confidence_sees_markov": bool(rank and keys.get("confidence_head_with_markov")),
        }


class MarkovHead(nn.Module):
    """A low-rank function of the previous token, to add to the logits."""

    def __init__(self, config: DSparkConfig) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(config.vocabulary, config.markov_rank)
        self.markov_w2 = linear(config.markov_rank, config.head_rows)

    def forward(self, previous: Tensor) -> Tensor:
        return self.markov_w2(self.markov_w1(previous))


class ConfidenceHead(nn.Module):
    """Each slot's chance of being accepted, as a logit, so that an engine can verify fewer."""

    def __init__(self, config: DSparkConfig) -> None:
        super().__init__()
        self.sees_markov = config.confidence_sees_markov
        inputs = config.hidden
        if self.sees_markov:
            inputs += config.markov_rank
        self.proj = nn.Linear(inputs, 1)

    def forward(self, hidden: Tensor, markov_states: Tensor | None) -> Tensor:
        if self.sees_markov:
            assert markov_states is not None
            hidden = torch.cat([hidden, markov_states], -1)
        return self.proj(hidden)[..., 0].float()


class DSparkDrafter(Drafter):
    def __init__(self, config: DSparkConfig) -> None:
        super().__init__(config)
        self.markov_head = MarkovHead(config) if config.markov_rank else None
        self.confidence_head = ConfidenceHead(config) if config.confidence else None

    def initialize(self, name: str, weight: Tensor, generator: torch.Generator, embedding: Tensor) -> None:
        """The bias and the confidence's logit start at zero."""
        if name == "markov_head.markov_w1.weight":
            weight.normal_(generator=generator)
        elif not name.startswith(("markov_head.", "confidence_head.")):
            super().initialize(name, weight, generator, embedding)

    def logit_bias(self, previous: Tensor) -> LogitBias | None:
        if self.markov_head is None:
            return None
        return LogitBias(self.markov_head.markov_w1(previous), self.markov_head.markov_w2.weight)

    def predict(self, states: States, previous: Tensor, bias: LogitBias | None, scores: Scores) -> Prediction:
        """The confidence learns the overlap with the teacher, which is the chance that a sampled draft stands."""
        tokens = scores.candidates[..., 0]
        if self.confidence_head is None:
            return Prediction(tokens, None)
        confidence = self.confidence_head(states.hidden, bias.states if bias else None)
        loss = F.binary_cross_entropy_with_logits(confidence, scores.overlap, scores.weights, reduction="sum")
        return Prediction(tokens, loss)

    def draft(self, states: States, logits: Tensor, anchor: Tensor, temperature: float) -> Drawn:
        markov_head = self.markov_head
        if markov_head is None:
            return super().draft(states, logits, anchor, temperature)

        def biased(slot: int, previous: Tensor) -> Tensor:
            return logits[slot] + self.own.by_token(markov_head(previous))

        return draw_in_turn(biased, len(logits), anchor, temperature)
