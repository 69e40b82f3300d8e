"""What training takes. Here it is computed, and rehearsal.py measures the same."""

import math
from dataclasses import dataclass

from dflash_pipeline.common.cache.codecs import BF16_BYTES
from dflash_pipeline.train.compute import newton_schulz
from dflash_pipeline.train.compute.feature_loss import FEATURE_HEAD
from dflash_pipeline.train.compute.head import kept_tokens
from dflash_pipeline.train.compute.loss import CHUNK_SLOTS
from dflash_pipeline.train.compute.optimizer import is_matrix
from dflash_pipeline.train.compute.shortlist import PROBED_EVERY
from dflash_pipeline.train.data.feed import READ_AHEAD
from dflash_pipeline.train.distributed.sums import MOST_NARROW_PACKS
from dflash_pipeline.train.model.config import DrafterConfig
from dflash_pipeline.train.run.spec import Arithmetic
from dflash_pipeline.train.run.tensor_files import FC

from .exchange import FLOAT_BYTES, Exchange, StepWork
from .outline import RunOutline

# Fitted to the 27B drafter's loop in docs/performance.md.
SHARE_OF_THE_CARD = {"bf16": 0.86, "fp8": 1.34}  # the rate of a pack's arithmetic, against a large bf16 product's
SAVED_PER_SLOT = 8  # hidden states that a layer keeps for its backward pass, besides the MLP's three
FP8_COPIES = 2  # of a matrix, a byte each: it is kept in both layouts
# Estimates.
START_SECONDS = 60.0
DISK_BYTES_PER_SECOND = 5e8  # a 27B checkpoint takes about 30 s
COPY_BYTES_PER_SECOND = 2e10  # from a GPU to pinned memory, over PCIe 4
LIBRARIES_BYTES = 3 * 10**9
EXPORT_COPIES = 3  # of the drafter, on its way to a file


@dataclass(frozen=True)
class TrainingFigures:
    launch_seconds: float  # before it looks at the caches
    warm_up_seconds: float  # from there to the first step
    pack_seconds: float
    update_seconds: float  # once a step, of all ranks together
    exchange: Exchange
    round_seconds: float  # of validation
    copy_seconds: float  # for which a checkpoint pauses training
    write_seconds: float  # of a checkpoint, while training goes on
    export_seconds: float
    gpu_bytes: int  # of the fullest device
    host_bytes: int  # of a rank, without its snapshot
    saving_host_bytes: int  # what all ranks together take besides, for their snapshots or while they load
    exporting_host_bytes: int  # of the command's own process
    timed: bool

    def step_work(self, outline: RunOutline, world: int) -> StepWork:
        packs = math.ceil(outline.data.batch_packs / world)
        return StepWork(outline.weights, world, packs, self.pack_seconds, self.update_seconds / world)

    def seconds_per_step(self, outline: RunOutline, world: int) -> float:
        """With its share of the validations and saves."""
        steps = max(outline.schedule.steps, 1)
        work = self.step_work(outline, world)
        step = work.seconds + self.exchange.added_seconds(work)
        validation = math.ceil(outline.validation_rounds / world) * self.round_seconds
        pauses = outline.saves * (validation + self.copy_seconds)
        # A save waits for the write before it, and the run's end for the last.
        between_saves = steps / outline.saves * step + validation
        waits = (outline.saves - 1) * max(self.write_seconds - between_saves, 0) + self.write_seconds
        return step + (pauses + waits) / steps

    def all_host_bytes(self, world: int) -> int:
        commands_own = 0 if world == 1 else self.host_bytes // 2  # it holds the libraries, and no device
        return max(world * self.host_bytes + self.saving_host_bytes + commands_own, self.exporting_host_bytes)


@dataclass(frozen=True)
class Trainers:
    """How the ranks are set up, and what they hold of the caches."""

    devices: list[str]
    arithmetic: Arithmetic
    frozen_weights: int
    entry_bytes: int

    @property
    def on_gpu(self) -> bool:
        return self.devices[0] != "cpu"


def computed(outline: RunOutline, trainers: Trainers, card_flops: float) -> TrainingFigures:
    """`card_flops` is what a device sustains on a large matrix product."""
    world = len(trainers.devices)
    arithmetic = trainers.arithmetic
    pack_seconds = _pack_seconds(outline, arithmetic, card_flops)
    device_bytes = computed_device_bytes(outline, trainers)
    packs_bytes = (READ_AHEAD + 2) * outline.data.long_pack_tokens * trainers.entry_bytes
    host_bytes = LIBRARIES_BYTES + packs_bytes
    loading_bytes = world * BF16_BYTES * trainers.frozen_weights  # on their way to the devices, before any snapshot
    return TrainingFigures(
        launch_seconds=0,
        warm_up_seconds=START_SECONDS,
        pack_seconds=pack_seconds,
        update_seconds=_update_flops(outline) / card_flops,
        exchange=Exchange(arithmetic.fsdp, trainers.on_gpu),
        round_seconds=pack_seconds / 2,
        copy_seconds=outline.checkpoint_bytes / world / COPY_BYTES_PER_SECOND,
        write_seconds=outline.checkpoint_bytes / DISK_BYTES_PER_SECOND,
        export_seconds=(outline.checkpoint_bytes + outline.drafter_bytes) / DISK_BYTES_PER_SECOND,
        gpu_bytes=device_bytes if trainers.on_gpu else 0,
        host_bytes=host_bytes if trainers.on_gpu else host_bytes + device_bytes,
        saving_host_bytes=max(outline.checkpoint_bytes, loading_bytes),
        exporting_host_bytes=LIBRARIES_BYTES + (EXPORT_COPIES + 2) * outline.drafter_bytes,
        timed=False,
    )


def computed_device_bytes(outline: RunOutline, trainers: Trainers) -> int:
    drafter = outline.drafter
    world = len(trainers.devices)
    number_bytes = BF16_BYTES if trainers.on_gpu else FLOAT_BYTES
    weights = sum(outline.weights.values())
    replica = (number_bytes + FLOAT_BYTES) * weights  # and the sums of its gradients
    if trainers.arithmetic.fsdp:
        replica = 3 * FLOAT_BYTES * weights // world + number_bytes * weights // len(drafter.sliding)
    elif trainers.arithmetic.precision == "fp8" and math.ceil(outline.data.batch_packs / world) <= MOST_NARROW_PACKS:
        matrices = sum(count for name, count in outline.weights.items() if is_matrix(name))
        replica -= (FLOAT_BYTES - number_bytes) * matrices
    held = number_bytes * trainers.frozen_weights + replica + outline.optimizer_bytes // world
    if trainers.arithmetic.precision == "fp8":
        held += drafter.vocabulary * drafter.hidden + FP8_COPIES * _layer_weights(outline)

    slots = outline.data.anchors * drafter.block_size
    saved = len(drafter.sliding) * slots * (3 * drafter.mlp + SAVED_PER_SLOT * drafter.hidden)
    saved += slots * drafter.slot_cost().saved
    logits = 2 * min(slots, CHUNK_SLOTS) * drafter.vocabulary
    features = 3 * outline.data.long_pack_tokens * outline.fc_inputs
    return int(held + number_bytes * (saved + logits + features))


def _pack_seconds(outline: RunOutline, arithmetic: Arithmetic, card_flops: float) -> float:
    """A weight takes two operations for each token on the way forward, and four on the way back."""
    drafter = outline.drafter
    context = outline.data.pack_tokens
    slots = outline.data.anchors * drafter.block_size
    keys_and_values = 2 * len(drafter.sliding) * drafter.key_heads * drafter.head_size * drafter.hidden
    per_slot = _layer_weights(outline) + outline.weights.get(FEATURE_HEAD, 0)
    layers = 6 * (slots * per_slot + context * keys_and_values)
    fc = 4 * context * outline.weights[FC]  # features need no gradient
    for_a_row = 2 * outline.data.anchors * drafter.draft_tokens * drafter.hidden
    rows_forward, rows_back = head_rows_used(drafter, arithmetic.head_gradient)
    added = drafter.slot_cost()

    in_its_precision = layers + fc + for_a_row * rows_forward
    in_bf16 = for_a_row * rows_back + 6 * slots * (added.weights + added.other_work)
    rates = {precision: share * card_flops for precision, share in SHARE_OF_THE_CARD.items()}
    return in_its_precision / rates[arithmetic.precision] + in_bf16 / rates["bf16"]


def head_rows_used(drafter: DrafterConfig, head_gradient: str) -> tuple[float, float]:
    """For each slot, on the way forward and on the way back."""
    rows = drafter.head_rows
    kept = kept_tokens(rows)
    if head_gradient == "exact" or kept is None or drafter.slot_cost().needs_exact_head:
        return rows, rows
    if head_gradient == "sparse":
        return rows, kept
    return rows / PROBED_EVERY + kept, kept


def _update_flops(outline: RunOutline) -> float:
    """Muon's. Every matrix has the hidden size for one side."""
    hidden = outline.drafter.hidden
    flops = 0
    for name, count in outline.weights.items():
        if outline.optimizer.uses_muon(name):
            flops += newton_schulz.flops(hidden, count // hidden)
    return flops


def _layer_weights(outline: RunOutline) -> int:
    return sum(count for name, count in outline.weights.items() if is_matrix(name) and name.startswith("layers."))
