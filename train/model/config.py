"""A drafter's shape, and the config.json that vLLM, SGLang, llama.cpp and the reference loader all read alike."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NamedTuple, Self

from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.target.drafter_keys import rope_table
from dflash_pipeline.common.typed import as_type

from .yarn import Yarn

MAX_HEAD_SIZE = 128  # beyond it, flex_attention's backward needs more shared memory than sm_120 cards have
MIN_HEAD_SIZE = 16  # flex_attention's smallest
MAX_LAYERS = 256
MAX_SIZE = 1 << 24  # of any width or count
POSITIONS = ("max_positions", "window")  # which cost nothing, and so have no limit
FULL = "full_attention"
SLIDING = "sliding_attention"
OTHER_CLASS_NAMES = {"DSparkDraftModel": "Qwen3DSparkModel"}  # SpecForge's, which engines take for the same
QWEN3_FULL_LAYERS = 28  # transformers' default for max_window_layers

# What only other trainers' drafters have. Not every engine serves them.
OWN_EMBEDDING = "an embedding of its own"
OWN_HEAD = "a head of its own"
REDUCED_VOCABULARY = "a reduced vocabulary"
OTHER_FIRST_SLOT = "an unusual sample_from_anchor"
YARN = "YaRN"
YARN_MAGNITUDE = "an attention_factor for YaRN"


class Reach(NamedTuple):
    """How far a layer's attention reaches."""

    window: int | None
    causal: bool  # within a block


class SlotCost(NamedTuple):
    """What an architecture adds for each slot in training, roughly. It serves the forecast."""

    weights: int = 0  # counted as often as they are used
    saved: int = 0  # numbers kept for the backward pass
    other_work: int = 0  # as the number of weights whose products would take as long
    needs_exact_head: bool = False  # whatever --head-gradient says


@dataclass(frozen=True, kw_only=True)
class DrafterConfig:
    """Plain DFlash. Every other architecture extends this class in its own file."""

    arch: ClassVar[str] = "dflash"  # the value of --arch
    class_name: ClassVar[str] = "DFlashDraftModel"  # by which engines know the architecture
    engine_method: ClassVar[str] = "dflash"  # their name for its way of drafting
    sglang_block_flag: ClassVar[str] = "--speculative-num-draft-tokens"
    sglang_serves: ClassVar[tuple[str, ...]] = (OWN_HEAD, YARN)  # of the `rarities`
    llama_cpp_loads: ClassVar[bool] = True
    own_keys: ClassVar[tuple[str, ...]] = ()  # those that the architecture adds to config.json
    own_matrices: ClassVar[tuple[str, ...]] = ()  # patterns for the parameters that it adds and that Muon should take
    may_be_zero: ClassVar[tuple[str, ...]] = ("mask_token", "first_slot")  # of the fields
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
    target_layers: int | None  # the speculators format does not say
    taps: tuple[int, ...]
    mask_token: int
    block_size: int
    sliding: tuple[bool, ...]  # for each layer
    window: int | None = None
    causal: bool | None = None  # within a block. None: in sliding layers only
    first_slot: int = 1  # the first that predicts. Slot 0 holds the anchor.
    yarn: Yarn | None = None
    own_embedding: bool = False
    own_head: bool = False
    draft_vocabulary: int | None = None  # the rows of its own head, if they are fewer than the target's

    @property
    def draft_tokens(self) -> int:
        return self.block_size - self.first_slot

    @property
    def head_rows(self) -> int:
        return self.draft_vocabulary or self.vocabulary

    @property
    def sglang_block(self) -> int:
        """The value of `sglang_block_flag`."""
        return self.block_size

    def slot_cost(self) -> SlotCost:
        return SlotCost()

    def rarities(self) -> list[str]:
        """What it has that no new drafter of its architecture does."""
        present = {
            OWN_EMBEDDING: self.own_embedding,
            OWN_HEAD: self.own_head,
            REDUCED_VOCABULARY: self.draft_vocabulary,
            OTHER_FIRST_SLOT: self.first_slot != type(self).first_slot,
            YARN: self.yarn,
            YARN_MAGNITUDE: self.yarn and self.yarn.attention_factor is not None,
        }
        return [rarity for rarity, is_present in present.items() if is_present]

    def reach(self, sliding: bool) -> Reach:
        window = self.window if sliding else None
        causal = sliding if self.causal is None else self.causal
        return Reach(window, causal)

    def require_target(self, target: dict[str, Any], drafter: str) -> None:
        ours = {"hidden_size": self.hidden, "vocab_size": self.vocabulary, "num_hidden_layers": self.target_layers}
        wrong = [f"{key} {size}, not {target[key]}" for key, size in ours.items() if size not in (None, target[key])]
        if not wrong and max(self.taps) >= target["num_hidden_layers"]:
            wrong.append(f"a layer {max(self.taps)}, where this one has {target['num_hidden_layers']} layers")
        if wrong:
            raise UserError(f"{drafter} was made for another target: one with {'; '.join(wrong)}.")

    def require_sizes(self) -> None:
        """Raises ValueError if no drafter could be built from these numbers."""
        for name, value in asdict(self).items():
            least = 0 if name in self.may_be_zero else 1
            if type(value) is int and (value < least or (value > MAX_SIZE and name not in POSITIONS)):
                raise ValueError(f"{name} cannot be {value}")
        for rule, holds in self.size_rules().items():
            if not holds:
                raise ValueError(rule)

    def size_rules(self) -> dict[str, bool]:
        """Whether each holds."""
        return {
            f"it must have 1 to {MAX_LAYERS} layers": 1 <= len(self.sliding) <= MAX_LAYERS,
            f"it must have 1 to {MAX_LAYERS} taps": 1 <= len(self.taps) <= MAX_LAYERS,
            "its taps must be layers of the target": max(self.taps) < (self.target_layers or MAX_SIZE),
            "its draft_vocab_size cannot exceed its vocab_size": self.head_rows <= self.vocabulary,
            "its mask token must be in the vocabulary": self.mask_token < self.vocabulary,
            "its block must have a slot to draft": self.draft_tokens > 0,
            "its key heads must divide its heads": self.heads % self.key_heads == 0,
            "its heads are too large": self.heads * self.head_size <= MAX_SIZE,
            "its eps must be positive, and its theta above 1": self.eps > 0 and self.rope_theta > 1,
        }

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
            rope_theta=(target | rope_table(target)).get("rope_theta") or 1e6,
            max_positions=target.get("max_position_embeddings") or 32768,
            target_layers=target["num_hidden_layers"],
            **cls.new_fields(hidden) | choices,
        )

    @classmethod
    def new_fields(cls, hidden: int) -> dict[str, Any]:
        """For a new drafter: the values of those fields that an architecture adds without a default."""
        return {}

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
            "layer_types": [SLIDING if slides else FULL for slides in self.sliding],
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
        if self.first_slot != type(self).first_slot:
            config["sample_from_anchor"] = config["dflash_config"]["sample_from_anchor"] = self.first_slot == 0
        if self.yarn:
            given = {key: value for key, value in asdict(self.yarn).items() if value is not None}
            config["rope_parameters"] |= {"rope_type": "yarn", **given}
        if self.own_embedding:
            config["has_own_embed_tokens"] = True
        if self.own_head:
            config["has_own_lm_head"] = True  # without which SGLang would take the target's
        if self.draft_vocabulary:
            config["draft_vocab_size"] = self.draft_vocabulary
        return config

    @classmethod
    def recognises(cls, keys: dict[str, Any]) -> bool:
        """Whether a config.json, given as `drafter_keys`, is of this architecture."""
        return True

    @classmethod
    def from_keys(cls, keys: dict[str, Any]) -> Self:
        listed = _listed_as_sliding(keys)
        sliding = listed
        causal = keys.get("is_causal")
        if causal is None:
            causal = keys.get("causal")
        if keys.get("use_swa") and not any(listed):  # vLLM then slides every layer, and makes none causal for that
            sliding = (True,) * len(listed)
            causal = bool(causal)
        draft_vocabulary = keys.get("draft_vocab_size")
        if draft_vocabulary == keys["vocab_size"]:
            draft_vocabulary = None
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
            target_layers=keys.get("num_target_layers"),
            taps=tuple(keys["target_layer_ids"]),
            mask_token=keys["mask_token_id"],
            block_size=keys["block_size"],
            sliding=sliding,
            window=_window(keys) if any(sliding) else None,
            causal=causal,
            first_slot=_first_slot(keys, usual=cls.first_slot),
            yarn=_yarn(keys),
            own_embedding=bool(keys.get("has_own_embed_tokens")),
            own_head=bool(keys.get("has_own_lm_head") or draft_vocabulary),
            draft_vocabulary=draft_vocabulary,
            **cls.own_fields(keys),
        )

    @classmethod
    def own_fields(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """The values of the fields that an architecture adds."""
        return {}


def named_class(keys: dict[str, Any]) -> str | None:
    names = as_type(list[str], keys.get("architectures") or [], "architectures")
    if not names:
        return None
    return OTHER_CLASS_NAMES.get(names[0], names[0])


def _listed_as_sliding(keys: dict[str, Any]) -> tuple[bool, ...]:
    layers = as_type(int, keys["num_hidden_layers"], "num_hidden_layers")
    if layers > MAX_LAYERS:
        raise ValueError(f"it has more than {MAX_LAYERS} layers")
    if not keys.get("layer_types"):  # then Qwen3's config class makes the list
        slides = bool(keys.get("use_sliding_window") and keys.get("sliding_window"))
        return tuple(slides and layer >= keys.get("max_window_layers", QWEN3_FULL_LAYERS) for layer in range(layers))
    kinds = as_type(list[str], keys["layer_types"], "layer_types")
    if len(kinds) != layers or not set(kinds) <= {FULL, SLIDING}:
        raise ValueError(f"layer_types must name {FULL} or {SLIDING} for each of its {layers} layers")
    return tuple(kind == SLIDING for kind in kinds)


def _window(keys: dict[str, Any]) -> int:
    if keys.get("swa_window_size"):
        return keys["swa_window_size"]
    if not (keys.get("use_sliding_window") and keys.get("sliding_window")):
        raise UserError("it has sliding layers without use_sliding_window and sliding_window")
    return keys["sliding_window"]


def _yarn(keys: dict[str, Any]) -> Yarn | None:
    if keys.get("rope_type") != "yarn":
        return None
    return as_type(Yarn, {"original_max_position_embeddings": keys["max_position_embeddings"]} | keys)


def _first_slot(keys: dict[str, Any], usual: int) -> int:
    first_slot = usual
    if keys.get("sample_from_anchor") is not None:
        first_slot = 0 if as_type(bool, keys["sample_from_anchor"], "sample_from_anchor") else 1
    if keys.get("dspark_bonus_anchor") not in (None, first_slot == 1):  # an older name for the opposite
        raise UserError("its dspark_bonus_anchor contradicts its sample_from_anchor, which is what engines read")
    return first_slot
