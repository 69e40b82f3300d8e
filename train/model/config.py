"""A drafter's shape, and the config.json that vLLM, SGLang, llama.cpp and the reference loader all read alike."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NamedTuple, Self

from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.typed import as_type

MAX_HEAD_SIZE = 128  # beyond it, flex_attention's backward needs more shared memory than sm_120 cards have
MIN_HEAD_SIZE = 16  # flex_attention's smallest
MAX_LAYERS = 256
MAX_SIZE = 1 << 24  # of any width or count
POSITIONS = ("max_positions", "window")  # which cost nothing, and so have no limit
# Keys of other people's drafters that would change what the model computes, and the values that do not.
HARMLESS_VALUES = {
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


class Reach(NamedTuple):
    """How far a layer's attention reaches."""

    window: int | None
    causal: bool  # within a block


@dataclass(frozen=True, kw_only=True)
class DrafterConfig:
    """Plain DFlash. Every other architecture extends this class in its own file."""

    arch: ClassVar[str] = "dflash"  # the value of --arch
    class_name: ClassVar[str] = "DFlashDraftModel"  # by which engines know the architecture
    engine_method: ClassVar[str] = "dflash"  # their name for its way of drafting
    sglang_block_flag: ClassVar[str] = "--speculative-num-draft-tokens"
    first_slot: ClassVar[int] = 1  # the first that predicts. Slot 0 holds the anchor.
    default_l1: ClassVar[float] = 0.0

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

    @property
    def draft_tokens(self) -> int:
        return self.block_size - self.first_slot

    def reach(self, sliding: bool) -> Reach:
        window = self.window if sliding else None
        causal = sliding if self.causal is None else self.causal
        return Reach(window, causal)

    def require_target(self, target: dict[str, Any], drafter: str) -> None:
        ours = {"hidden_size": self.hidden, "vocab_size": self.vocabulary, "num_hidden_layers": self.target_layers}
        wrong = [f"{key} {size}, not {target[key]}" for key, size in ours.items() if size != target[key]]
        if wrong:
            raise UserError(f"{drafter} was made for another target: one with {'; '.join(wrong)}.")

    def require_sizes(self) -> None:
        """Raises ValueError if no drafter could be built from these numbers."""
        for name, value in asdict(self).items():
            least = 0 if name == "mask_token" else 1
            if type(value) is int and (value < least or (value > MAX_SIZE and name not in POSITIONS)):
                raise ValueError(f"{name} cannot be {value}")
        rules = {
            f"it must have 1 to {MAX_LAYERS} layers": 1 <= len(self.sliding) <= MAX_LAYERS,
            f"it must have 1 to {MAX_LAYERS} taps": 1 <= len(self.taps) <= MAX_LAYERS,
            "its taps must be layers of the target": all(0 <= tap < self.target_layers for tap in self.taps),
            "its mask token must be in the vocabulary": self.mask_token < self.vocabulary,
            "its block must have a slot to draft": self.draft_tokens > 0,
            "its key heads must divide its heads": self.heads % self.key_heads == 0,
            "its heads are too large": self.heads * self.head_size <= MAX_SIZE,
            "its eps and theta must be positive": self.eps > 0 and self.rope_theta > 0,
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(rule)

    @classmethod
    def for_target(cls, target: dict[str, Any], **choices: Any) -> Self:
        """Layers as wide as the target's. Of its rope, only theta carries over."""
        hidden = target["hidden_size"]
        heads = target["num_attention_heads"]
        key_heads = target.get("num_key_value_heads") or heads
        head_size = target.get("head_dim") or hidden // heads
        if head_size > MAX_HEAD_SIZE:  # keep the keys' width, with as many query heads as the hidden size holds
            key_heads = key_heads * head_size // MAX_HEAD_SIZE
            head_size = MAX_HEAD_SIZE
            heads = key_heads
            while 2 * heads * head_size <= hidden:
                heads *= 2
        return cls(
            hidden=hidden,
            mlp=target.get("intermediate_size") or 3 * hidden,
            heads=heads,
            key_heads=key_heads,
            head_size=max(head_size, MIN_HEAD_SIZE),
            vocabulary=target["vocab_size"],
            eps=target.get("rms_norm_eps") or 1e-6,
            rope_theta=flat_keys(target).get("rope_theta") or 1e6,
            max_positions=target.get("max_position_embeddings") or 32768,
            target_layers=target["num_hidden_layers"],
            **choices,
        )

    @classmethod
    def upgraded_from(cls, config: "DrafterConfig") -> Self | None:
        """For fine-tuning another architecture into this one. None if that could not start as the same drafter."""
        return None

    def to_json(self) -> dict[str, Any]:
        config: dict[str, Any] = {
            "architectures": [self.class_name],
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
            "dflash_config": {
                "block_size": self.block_size,
                "mask_token_id": self.mask_token,
                "target_layer_ids": list(self.taps),
            },
        }
        if self.causal is not None:
            config["is_causal"] = self.causal
        return config

    @classmethod
    def recognises(cls, keys: dict[str, Any]) -> bool:
        """Whether a config.json, given as `flat_keys`, is of this architecture."""
        return True

    @classmethod
    def from_keys(cls, keys: dict[str, Any]) -> Self:
        harmless = HARMLESS_VALUES | {
            "sample_from_anchor": cls.first_slot == 0,
            "draft_vocab_size": keys.get("vocab_size"),
        }
        for key, value in harmless.items():
            if keys.get(key) not in (None, value):
                raise UserError(f"its config sets {key}, which is not supported")
        layers = as_type(int, keys["num_hidden_layers"], "num_hidden_layers")
        if layers > MAX_LAYERS:
            raise ValueError(f"it has more than {MAX_LAYERS} layers")
        kinds = as_type(list[str], keys.get("layer_types") or ["full_attention"] * layers, "layer_types")
        sliding = tuple(kind == "sliding_attention" for kind in kinds)
        if any(sliding) and not (keys.get("use_sliding_window") and keys.get("sliding_window")):
            raise UserError("it has sliding layers without use_sliding_window and sliding_window")
        return cls(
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
            **cls.own_fields(keys),
        )

    @classmethod
    def own_fields(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """The values of the fields that an architecture adds."""
        return {}


def flat_keys(config: dict[str, Any]) -> dict[str, Any]:
    """A config.json with its nested tables lifted to the top, since trainers differ on where a key goes."""
    rope = dict(config.get("rope_parameters") or config.get("rope_scaling") or {})
    if "type" in rope:
        rope["rope_type"] = rope["type"]
    return config | rope | config.get("dflash_config", {})
