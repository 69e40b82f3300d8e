"""A drafter's shape, and the config.json that vLLM, SGLang, llama.cpp and the reference loader all read alike."""

from dataclasses import dataclass
from typing import Any

from dflash_pipeline.common.errors import UserError

MAX_HEAD_SIZE = 128  # beyond it, flex_attention's backward needs more shared memory than sm_120 cards have
CLASS_NAMES = {"dflash": "DFlashDraftModel", "dflash2": "DFlash2DraftModel", "dspark": "Qwen3DSparkModel"}
# Keys of other people's drafters that would change what the model computes, and the values that do not.
UNSUPPORTED = {
    "attention_bias": False,
    "hidden_act": "silu",
    "partial_rotary_factor": 1,
    "rope_type": "default",
    "rope_is_neox_style": True,
    "use_swa": False,
    "output_multiplier": 1,
    "input_embedding_scale": 1,
    "final_logit_softcapping": 0,
    "markov_head_type": "vanilla",
    "transformer_layer_config": None,
}


@dataclass(frozen=True, kw_only=True)
class DrafterConfig:
    arch: str
    hidden: int
    mlp: int
    heads: int
    key_heads: int
    head_size: int
    vocabulary: int
    eps: float
    rope_theta: float
    max_positions: int
    target_layers: int
    taps: tuple[int, ...]
    mask_token: int
    block_size: int
    sliding: tuple[bool, ...]  # for each layer
    window: int | None = None
    causal: bool | None = None  # within a block. None: in sliding layers only
    conv_width: int = 2
    conv_group: int = 16
    selector_rank: int = 256
    selector_top_k: int = 16
    markov_rank: int = 256
    confidence: bool = True
    confidence_sees_markov: bool = True

    @property
    def first_slot(self) -> int:
        """The first slot that predicts. In DSpark the anchor's own slot does."""
        return 0 if self.arch == "dspark" else 1

    @property
    def draft_tokens(self) -> int:
        return self.block_size - self.first_slot

    def rule(self, sliding: bool) -> tuple[int | None, bool]:
        """A layer's window, and whether it is causal within a block."""
        return self.window if sliding else None, sliding if self.causal is None else self.causal

    def to_json(self) -> dict[str, Any]:
        shared = {"block_size": self.block_size, "mask_token_id": self.mask_token, "target_layer_ids": list(self.taps)}
        config: dict[str, Any] = {
            "architectures": [CLASS_NAMES[self.arch]],
            "model_type": "qwen3",
            "dtype": "bfloat16",
            "hidden_size": self.hidden,
            "intermediate_size": self.mlp,
            "num_hidden_layers": len(self.sliding),
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.key_heads,
            "head_dim": self.head_size,
            "hidden_act": "silu",
            "rms_norm_eps": self.eps,
            "attention_bias": False,
            "attention_dropout": 0.0,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": False,
            "max_position_embeddings": self.max_positions,
            "rope_theta": self.rope_theta,
            "rope_parameters": {"rope_type": "default", "rope_theta": self.rope_theta},
            "layer_types": ["sliding_attention" if slides else "full_attention" for slides in self.sliding],
            "use_sliding_window": any(self.sliding),
            "sliding_window": self.window,
            "num_target_layers": self.target_layers,
            "block_size": self.block_size,
            "dflash_config": shared,
        }
        if self.causal is not None:
            config["is_causal"] = self.causal
        if self.arch == "dflash2":
            shared |= {"conv_kernel_size": self.conv_width, "conv_group_size": self.conv_group}
            shared |= {"selector_rank": self.selector_rank, "selector_top_k": self.selector_top_k}
        if self.arch == "dspark":
            config |= shared | {"markov_rank": self.markov_rank, "markov_head_type": "vanilla"}
            config["enable_confidence_head"] = self.confidence
            config["confidence_head_with_markov"] = self.confidence_sees_markov
        return config

    @classmethod
    def from_json(cls, config: dict[str, Any]) -> "DrafterConfig":
        keys = config | _rope(config) | config.get("dflash_config", {})
        arch = "dspark" if keys.get("markov_rank") else "dflash2" if "selector_rank" in keys else "dflash"
        neutral = UNSUPPORTED | {"sample_from_anchor": arch == "dspark", "draft_vocab_size": keys.get("vocab_size")}
        if odd := [key for key, value in neutral.items() if keys.get(key) not in (None, value)]:
            raise UserError(f"its config sets {odd[0]}, which is not supported")
        kinds = keys.get("layer_types") or ["full_attention"] * keys["num_hidden_layers"]
        sliding = tuple(kind == "sliding_attention" for kind in kinds)
        if any(sliding) and not (keys.get("use_sliding_window") and keys.get("sliding_window")):
            raise UserError("it has sliding layers without use_sliding_window and sliding_window")
        optional = {"conv_width": "conv_kernel_size", "conv_group": "conv_group_size", "markov_rank": "markov_rank"}
        optional |= {"selector_rank": "selector_rank", "selector_top_k": "selector_top_k"}
        extras = {name: keys[key] for name, key in optional.items() if keys.get(key)}
        if arch == "dspark":
            extras["confidence"] = bool(keys.get("enable_confidence_head"))
            extras["confidence_sees_markov"] = bool(keys.get("confidence_head_with_markov"))
        return cls(
            arch=arch,
            hidden=keys["hidden_size"],
            mlp=keys["intermediate_size"],
            heads=keys["num_attention_heads"],
            key_heads=keys["num_key_value_heads"],
            head_size=keys["head_dim"],
            vocabulary=keys["vocab_size"],
            eps=keys["rms_norm_eps"],
            rope_theta=keys["rope_theta"],
            max_positions=keys["max_position_embeddings"],
            target_layers=keys["num_target_layers"],
            taps=tuple(keys["target_layer_ids"]),
            mask_token=keys["mask_token_id"],
            block_size=keys["block_size"],
            sliding=sliding,
            window=keys["sliding_window"] if any(sliding) else None,
            causal=keys.get("is_causal", keys.get("causal")),
            **extras,
        )

    @classmethod
    def for_target(cls, target: dict[str, Any], **choices: Any) -> "DrafterConfig":
        """Layers as wide as the target's. Of its rope, only theta carries over."""
        hidden, heads = target["hidden_size"], target["num_attention_heads"]
        key_heads, head_size = target.get("num_key_value_heads") or heads, target.get("head_dim") or hidden // heads
        if head_size > MAX_HEAD_SIZE:  # keep the keys' width, with as many query heads as the hidden size holds
            key_heads, head_size = key_heads * head_size // MAX_HEAD_SIZE, MAX_HEAD_SIZE
            heads = key_heads * 2 ** max((hidden // (key_heads * head_size)).bit_length() - 1, 0)
        return cls(
            hidden=hidden,
            mlp=target.get("intermediate_size") or 3 * hidden,
            heads=heads,
            key_heads=key_heads,
            head_size=max(head_size, 16),  # flex_attention's smallest
            vocabulary=target["vocab_size"],
            eps=target.get("rms_norm_eps") or 1e-6,
            rope_theta=(target | _rope(target)).get("rope_theta") or 1e6,
            max_positions=target.get("max_position_embeddings") or 32768,
            target_layers=target["num_hidden_layers"],
            **choices,
        )

    def require_target(self, target: dict[str, Any], drafter: str) -> None:
        ours = {"hidden_size": self.hidden, "vocab_size": self.vocabulary, "num_hidden_layers": self.target_layers}
        if wrong := [f"{key} {size}, not {target[key]}" for key, size in ours.items() if size != target[key]]:
            raise UserError(f"{drafter} was made for another target: one with {'; '.join(wrong)}.")


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return rope | ({"rope_type": rope["type"]} if "type" in rope else {})
