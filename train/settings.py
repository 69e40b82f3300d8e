"""The options of `train` and `eval`."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Final, Literal, Self

from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.settings import (
    DATA_HELP,
    DEVICES_HELP,
    Data,
    DataSettings,
    Location,
    Settings,
    comma_list,
    local_path,
    option,
)

# The defaults of options that stay None until the drafter and the caches are known.
ARCH = "dflash"
DRAFT_LAYERS = 5
BLOCK_SIZE = 16
EPOCHS = 3
MUON_LR = 3e-3
MUON_LR_WIDTH = 576  # the hidden size up to which that rate holds
ADAMW_LR = 6e-4
FINE_TUNING_LR_SHARE = 0.1
MOMENTUM = 0.9
INITIAL_OUTPUTS: Final = "random"
SHORT_BLOCKS = 0.6
FEATURE_LOSS = 4.0
HeadGradient = Literal["sparse", "sampled", "exact"]
HEAD_GRADIENT: Final = "sampled"
# A resumed run keeps its own values of these, whatever their defaults have become.
KEPT_ON_RESUMING = ("momentum", "initial_outputs", "short_blocks", "feature_loss", "head_gradient")

MOST_CONCURRENCY = 4096


@dataclass(frozen=True, kw_only=True)
class TrainSettings(Settings):
    # Caches and the drafter to start from are compared by content, so their paths are free to move.
    cache: Sequence[Location] = option(
        "A cache: a folder or an s3:// URL. Repeat for several of one target.", free=True
    )
    cache_weights: str | Sequence[float] | None = option(
        "Each cache's share of the packs, as in 4,1 or 80%,20%. An epoch is then one pass over the first cache.",
        None,
        added=True,
    )
    out: Location = option("The run's folder.", free=True)
    devices: str | None = option(DEVICES_HELP, None, free=True)
    epochs: int | None = option(f"Passes over the caches. Default: {EPOCHS}.", None, low=1, free=True)
    steps: int | None = option("Train for this many steps instead.", None, low=0, free=True)
    follow: bool = option("Start while `dflash extract` is still filling the caches.", False, free=True)
    staying_only: bool = option("Of a rolling cache, train only on the samples that stay.", False, added=True)
    dry_run: bool = option("Time a few steps, print what the run will take, and write nothing.", False, free=True)

    arch: Literal["dflash", "dflash2", "dspark", "lilicorr"] | None = option(
        f"The drafter's architecture. Default: {ARCH}.", None
    )
    draft_layers: int | None = option(f"The drafter's depth. Default: {DRAFT_LAYERS}.", None, low=1, high=256)
    block_size: int | None = option(
        f"Slots in a block, the anchor's included. Default: {BLOCK_SIZE}.", None, low=2, high=4096
    )
    sliding_window: int | None = option("Make layers slide, with a window of this many tokens.", None, low=2)
    sliding_layers: int | None = option(
        "How many layers slide, from the first. Default: all but the last.", None, low=1
    )
    mask_token: int | None = option("The mask token's id. Default: one that the cache found unused.", None, low=0)
    init: Location | None = option("Fine-tune this drafter: a folder or a Hub name.", None, free=True)
    retarget: bool = option("Let --init start from a drafter of other weights of the same shape.", False, free=True)

    pack_tokens: int = option("Context positions in a pack. Longer samples get longer packs of their own.", 4096, low=1)
    anchors: int = option("Blocks drawn from each pack.", 512, low=1)
    batch_packs: int = option("Packs in a step, whatever the number of devices.", 24, low=1, high=1 << 20)
    seed: int = option("Seeds the weights, the order of the packs and the anchors.", 0, low=0)

    weighting: Literal["decay", "dpace", "both"] = option("How a block's slots are weighted.", "dpace")
    gamma: float | None = option("Slot k's decay is exp(-(k-1)/gamma). Default: the paper's.", None, low=0.1)
    distill: float = option("The label's share from the target's top-k; the rest is the data's.", 1.0, low=0, high=1)
    teacher_temperature: float = option("Sharpens the target's top-k, below 1.", 0.6, low=0.01)
    l1: float | None = option("The L1 loss's share. Default: 0.9 for dspark, else 0.", None, low=0, high=1)
    feature_loss: float | None = option(
        f"The weight of a second loss, for guessing the target's features. Default: {FEATURE_LOSS}, or 0 with --init.",
        None,
        low=0,
        added=True,
        formerly=0.0,
    )
    feature_scaling: bool = option("Divide features by their channel's size; the export folds it into fc.", True)

    optimizer: Literal["muon", "adamw"] = option("For the matrices. Everything else always uses AdamW.", "muon")
    lr: float | None = option("The peak learning rate. Default: by optimizer and width, less for --init.", None, low=0)
    warmup_steps: int | None = option("Default: a twentieth of the run, at most 200.", None, low=1, free=True)
    momentum: float | None = option(f"Muon's. Default: {MOMENTUM}.", None, low=0, high=0.999, added=True, formerly=0.95)
    initial_outputs: Literal["zero", "random"] | None = option(
        f"How the last matrix of each attention and MLP starts. Default: {INITIAL_OUTPUTS}.",
        None,
        added=True,
        formerly="random",
    )
    short_blocks: float | None = option(
        f"The share of the run that begins it with blocks of half the size. Default: {SHORT_BLOCKS}, or 0 with --init.",
        None,
        low=0,
        high=0.8,
        added=True,
        formerly=0.0,
    )
    weight_decay: float = option("Decoupled, on the matrices.", 0.0, low=0)
    precision: Literal["bf16", "fp8"] = option("Of the matrix products on a GPU. The CPU uses float32.", "bf16")
    head_gradient: HeadGradient | None = option(
        "Sparse treats the unlikeliest tokens as one. Sampled gives only a sample of them logits at all. "
        f"Default: {HEAD_GRADIENT}.",
        None,
    )
    fsdp: bool = option("Shard the drafter over the devices, for cards too small for a replica.", False, free=True)

    save_every: int = option("Steps between checkpoints, each of which is validated.", 500, low=1, free=True)
    keep: int = option(
        "Recent checkpoints to keep, besides the best and the one to lengthen the run from.", 2, low=1, free=True
    )
    pick: Literal["best", "last"] = option("Which checkpoint becomes drafter/.", "best", free=True)
    stall_timeout: float = option("End the run after this many seconds without progress.", 600.0, low=1, free=True)
    wandb: str | None = option("Also log to this Weights & Biases project.", None, free=True)

    @property
    def weights(self) -> list[float] | None:
        """Of the caches."""
        if self.cache_weights is None:
            return None
        words = [word.strip() for word in str(self.cache_weights).split(",")]
        try:
            weights = [float(word.removesuffix("%")) for word in words]
        except ValueError:
            weights = [math.nan]
        has_one_unit = len({word.endswith("%") for word in words}) == 1
        if not has_one_unit or not all(0 < weight < math.inf for weight in weights):
            raise UserError(f"--cache-weights takes numbers above 0, as in 4,1 or 80%,20%, not {self.cache_weights!r}.")
        return weights

    def __post_init__(self) -> None:
        object.__setattr__(self, "cache_weights", comma_list(self.cache_weights))
        super().__post_init__()
        object.__setattr__(self, "out", local_path(self.out, "--out"))
        if self.weights and len(self.weights) != len(self.cache):
            raise UserError(f"--cache-weights needs one for each --cache: {len(self.cache)}, not {len(self.weights)}.")
        if self.epochs is not None and self.steps is not None:
            raise UserError("Give --epochs or --steps, not both.")
        if self.sliding_layers and not self.sliding_window:
            raise UserError("--sliding-layers needs --sliding-window.")

    def resuming(self, recipe: dict[str, Any]) -> Self:
        """For a run that was begun with that recipe."""
        own = self.defining().implied | recipe
        return replace(self, **{name: own[name] for name in KEPT_ON_RESUMING if getattr(self, name) is None})


@dataclass(frozen=True, kw_only=True)
class EvalSettings(DataSettings):
    drafter: Sequence[Location] = option(
        "A drafter: a folder or a Hub name. Repeat to compare several. With --server: the one that it serves.", ()
    )
    data: Sequence[Data] = option(DATA_HELP, ())
    cache: Location | None = option("Take the prompts that this cache held out, instead of --data.", None)
    max_new_tokens: int = option("The longest answer.", 256, low=2)
    temperature: float = option("0 is greedy. Above it, drafts go through exact rejection sampling.", 0.0, low=0)
    draft_tokens: int | None = option("Tokens to draft for each pass. Default: the whole block's.", None, low=1)
    seed: int = option("Seeds the sampling in this process, --shuffle and --mix.", 0, low=0)

    server: str | None = option("Measure the vLLM, SGLang or llama.cpp that runs at this URL.", None)
    baseline_server: str | None = option("A server of the same target without the drafter, for the speed-up.", None)
    concurrency: str | int | Sequence[int] = option("Requests in flight to a server. List several, as in 1,8,32.", "1")
    served_name: str | None = option("The model's name on the servers. Default: the one that they list.", None)
    timeout: float = option("Seconds to wait for the whole of one answer from a server.", 600.0, low=0.001, free=True)
    api_key_env: str = option("The environment variable that holds the servers' key.", "OPENAI_API_KEY")

    @property
    def concurrencies(self) -> list[int]:
        """From the lowest."""
        words = [word.strip() for word in str(self.concurrency).split(",")]
        if not all(re.fullmatch("[0-9]{1,4}", word) and 1 <= int(word) <= MOST_CONCURRENCY for word in words):
            raise UserError(f"--concurrency takes numbers from 1 to {MOST_CONCURRENCY}, as in 1,8,32.")
        return sorted(set(map(int, words)))

    def __post_init__(self) -> None:
        object.__setattr__(self, "concurrency", comma_list(self.concurrency))
        super().__post_init__()
        if not self.drafter and not self.server:
            raise UserError("Give a --drafter to measure in this process, or a --server.")
        if self.server and len(self.drafter) > 1:
            raise UserError("A server has one drafter. Give only that --drafter, or none.")
        if (self.concurrencies != [1] or self.baseline_server or self.served_name) and not self.server:
            raise UserError("--concurrency, --baseline-server and --served-name need --server.")
        if bool(self.data) == bool(self.cache):
            raise UserError("Give the prompts with either --data or --cache.")
        if self.cache and self.mix is not None:
            raise UserError("--mix needs --data. The prompts that --cache held out are a mixture already.")
