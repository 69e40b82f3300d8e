"""DSpark: the anchor's slot predicts too, the previous token biases the logits, and a head guesses at acceptance."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import DrafterConfig
from .drafter import Drafter, LogitBias, Prediction, Scores
from .layers import linear
from .sampling import Drawn, draw_in_turn


@dataclass(frozen=True, kw_only=True)
class DSparkConfig(DrafterConfig):
    arch: ClassVar[str] = "dspark"
    class_name: ClassVar[str] = "Qwen3DSparkModel"
    engine_method: ClassVar[str] = "dspark"
    sglang_block_flag: ClassVar[str] = "--speculative-dspark-block-size"
    first_slot: ClassVar[int] = 0
    default_l1: ClassVar[float] = 0.9

    markov_rank: int = 256
    confidence: bool = True
    confidence_sees_markov: bool = True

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
        return bool(keys.get("markov_rank"))

    @classmethod
    def own_fields(cls, keys: dict[str, Any]) -> dict[str, Any]:
        return {
            "markov_rank": keys["markov_rank"],
            "confidence": bool(keys.get("enable_confidence_head")),
            "confidence_sees_markov": bool(keys.get("confidence_head_with_markov")),
        }


class MarkovHead(nn.Module):
    """A low-rank function of the previous token, to add to the logits."""

    def __init__(self, config: DSparkConfig) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(config.vocabulary, config.markov_rank)
        self.markov_w2 = linear(config.markov_rank, config.vocabulary)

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

    def forward(self, hidden: Tensor, markov_states: Tensor) -> Tensor:
        if self.sees_markov:
            hidden = torch.cat([hidden, markov_states], -1)
        return self.proj(hidden)[..., 0].float()


class DSparkDrafter(Drafter):
    def __init__(self, config: DSparkConfig) -> None:
        super().__init__(config)
        self.markov_head = MarkovHead(config)
        self.confidence_head = ConfidenceHead(config) if config.confidence else None

    def initialize(self, name: str, weight: Tensor, generator: torch.Generator) -> None:
        """The bias and the confidence's logit start at zero."""
        if name == "markov_head.markov_w1.weight":
            weight.normal_(generator=generator)
        elif not name.startswith(("markov_head.", "confidence_head.")):
            super().initialize(name, weight, generator)

    def logit_bias(self, previous: Tensor) -> LogitBias:
        return LogitBias(self.markov_head.markov_w1(previous), self.markov_head.markov_w2.weight)

    def predict(self, hidden: Tensor, previous: Tensor, bias: LogitBias | None, scores: Scores) -> Prediction:
        """The confidence learns the overlap with the teacher, which is the chance that a sampled draft stands."""
        tokens = scores.candidates[..., 0]
        if self.confidence_head is None:
            return Prediction(tokens, None)
        assert bias is not None
        confidence = self.confidence_head(hidden, bias.states)
        loss = F.binary_cross_entropy_with_logits(confidence, scores.overlap, scores.weights, reduction="sum")
        return Prediction(tokens, loss)

    def draft(self, hidden: Tensor, logits: Tensor, anchor: Tensor, temperature: float) -> Drawn:
        def biased(slot: int, previous: Tensor) -> Tensor:
            return logits[slot] + self.markov_head(previous)

        return draw_in_turn(biased, len(logits), anchor, temperature)
