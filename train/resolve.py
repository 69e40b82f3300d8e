"""From the settings of `train` to a run's spec: every default filled in, and every mismatch refused."""

import math
import socket
from dataclasses import asdict, replace
from pathlib import Path

from dflash_pipeline.common.cache import FeatureCache
from dflash_pipeline.common.console import say
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.storage.checksums import json_checksum
from dflash_pipeline.common.target.hub import portable_name

from . import settings as defaults
from .choose_drafter import choose_drafter, sliding_within
from .compute.optimizer import OptimizerRecipe
from .compute.recipe import LossRecipe, paper_gamma
from .compute.schedule import Schedule
from .data.caches import fingerprint, open_caches
from .data.directions import say_what_is_lacking
from .data.leaks import leaking_samples
from .data.order import Packing, describe_shares
from .model.config import DrafterConfig
from .model.engines import has_recurrent_layers
from .model.own_weights import own_shapes
from .model.provenance import TargetId
from .model.saved import SavedDrafter
from .run.checkpoints import list_checkpoints
from .run.origin import cache_facts, licence_of, public_name
from .run.spec import Arithmetic, Description, RunSpec, TrainingData
from .run.state import CacheId, Inputs, Origin
from .run.tensor_files import FC
from .settings import HeadGradient, TrainSettings

WARMUP_DIVISOR = 20
MAX_WARMUP_STEPS = 200
LEAST_BLOCK_TO_HALVE = 4
HELD_OUT_SEED = 0  # every run validates on the same blocks, so that runs compare


def resolve(
    settings: TrainSettings,
    separates_prompts: bool = True,
    begun_pack_tokens: int | None = None,
    begun_drafter: DrafterConfig | None = None,
) -> RunSpec:
    """The last three arguments are what the checkpoints of a run that is resumed say."""
    caches = open_caches(settings.cache, settings.follow, settings.staying_only)
    init = _open_init(settings, caches[0], begun_drafter)
    settings = sliding_within(settings, [cache.manifest for cache in caches], init)
    drafter = choose_drafter(settings, init, caches[0].manifest)
    say_what_is_lacking(caches, init.tensor(FC) if init else None, settings.weights)
    data = _training_data(settings, caches, separates_prompts, begun_pack_tokens)
    for line in describe_shares(data.caches, data.training):
        say(line)
    schedule = _schedule(settings, drafter, len(data.training))
    if init and schedule.steps and not data.held_out and settings.pick == "best":
        raise UserError(
            "The caches hold out no samples, so nothing could tell whether --init's drafter gets better or worse. "
            "Extract with a --val-fraction above 0, or add --pick last."
        )
    loss = LossRecipe(
        weighting=settings.weighting,
        gamma=settings.gamma or paper_gamma(drafter.block_size),
        distill=settings.distill,
        teacher_temperature=settings.teacher_temperature,
        l1=drafter.default_l1 if settings.l1 is None else settings.l1,
        feature_loss=feature_loss(settings),
    )
    optimizer = optimizer_recipe(settings)
    initial_outputs = settings.initial_outputs or defaults.INITIAL_OUTPUTS
    spelled_out = replace(
        settings,
        arch=drafter.arch,  # type: ignore[arg-type]
        draft_layers=len(drafter.sliding),
        block_size=drafter.block_size,
        mask_token=drafter.mask_token,
        pack_tokens=data.pack_tokens,
        lr=schedule.peak,
        gamma=loss.gamma,
        l1=loss.l1,
        feature_loss=loss.feature_loss,
        momentum=optimizer.momentum,
        initial_outputs=initial_outputs,
        short_blocks=schedule.short_share,
        head_gradient=_head_gradient(settings),
    )
    return RunSpec(
        out=Path(settings.out),
        drafter=drafter,
        init=init,
        seed=settings.seed,
        zero_outputs=initial_outputs == "zero",
        data=data,
        loss=loss,
        optimizer=optimizer,
        schedule=schedule,
        arithmetic=arithmetic(settings),
        save_every=settings.save_every,
        keep=settings.keep,
        stall_timeout=settings.stall_timeout,
        description=_description(spelled_out, caches, init, separates_prompts, is_new=begun_drafter is None),
    )


def arithmetic(settings: TrainSettings) -> Arithmetic:
    return Arithmetic(
        precision=settings.precision,
        head_gradient=_head_gradient(settings),
        feature_scaling=settings.feature_scaling,
        fsdp=settings.fsdp,
    )


def _head_gradient(settings: TrainSettings) -> HeadGradient:
    return settings.head_gradient or defaults.HEAD_GRADIENT


def as_begun(settings: TrainSettings) -> TrainSettings:
    """For a forecast. A run that --out holds already keeps parts of its recipe, whatever their defaults have become."""
    earlier = list_checkpoints(Path(settings.out))
    return settings.resuming(earlier[-1].state.recipe) if earlier else settings


def _open_init(settings: TrainSettings, cache: FeatureCache, begun: DrafterConfig | None) -> SavedDrafter | None:
    if not settings.init:
        return None
    init = SavedDrafter.open(settings.init)
    init.warn_if_changed()
    if begun:  # the first release read some drafters otherwise, and a run goes on with the model that it has
        return replace(init, config=begun)
    if own_shapes(init.config):
        init = init.without_copies_of(cache.frozen_weights())
    if own := own_shapes(init.config):
        say(f"{settings.init} has tensors that the run will use and export, but not train: {', '.join(own)}.")
    return init


def data_and_schedule(
    settings: TrainSettings, caches: list[FeatureCache], drafter: DrafterConfig
) -> tuple[TrainingData, Schedule]:
    """For a forecast: it reads no tokens, so prompts that another cache holds out still count."""
    data = _training_data(settings, caches, separates_prompts=False, begun_pack_tokens=None)
    return data, _schedule(settings, drafter, len(data.training))


def _training_data(
    settings: TrainSettings, caches: list[FeatureCache], separates_prompts: bool, begun_pack_tokens: int | None
) -> TrainingData:
    left_out = leaking_samples(caches) if separates_prompts else None
    longest_sample = max(int(cache.index.lengths.max()) for cache in caches)
    pack_tokens = settings.pack_tokens
    if begun_pack_tokens == longest_sample:  # a run of format 1 made all its packs that long
        pack_tokens = max(pack_tokens, longest_sample)
    return TrainingData(
        caches=tuple(map(str, settings.cache)),
        follow=settings.follow,
        follower=json_checksum([socket.gethostname(), str(Path(settings.out).absolute()), settings.dry_run]),
        is_trial=settings.dry_run,
        pack_tokens=pack_tokens,
        long_pack_tokens=max(pack_tokens, longest_sample),
        anchors=settings.anchors,
        batch_packs=settings.batch_packs,
        training=Packing(
            caches,
            pack_tokens,
            settings.seed,
            left_out=left_out,
            staying_only=settings.staying_only,
            weights=settings.weights,
        ),
        held_out=Packing(caches, pack_tokens, HELD_OUT_SEED, held_out=True),
    )


def _schedule(settings: TrainSettings, drafter: DrafterConfig, packs: int) -> Schedule:
    steps = settings.steps
    if steps is None:
        steps = math.ceil((settings.epochs or defaults.EPOCHS) * packs / settings.batch_packs)
    usual_warmup = min(max(steps // WARMUP_DIVISOR, 1), MAX_WARMUP_STEPS)
    short_share = _short_share(settings, drafter)
    return Schedule(_peak_rate(settings, drafter), settings.warmup_steps or usual_warmup, steps, short_share)


def _short_share(settings: TrainSettings, drafter: DrafterConfig) -> float:
    can_halve = drafter.block_size >= LEAST_BLOCK_TO_HALVE
    if settings.short_blocks is None:
        return defaults.SHORT_BLOCKS if can_halve and not settings.init else 0.0
    if settings.short_blocks and not can_halve:
        raise UserError(f"--short-blocks needs a --block-size of at least {LEAST_BLOCK_TO_HALVE}.")
    return float(settings.short_blocks)


def feature_loss(settings: TrainSettings) -> float:
    if settings.feature_loss is None:  # the head starts at random, and would pull a trained drafter about
        return 0.0 if settings.init else defaults.FEATURE_LOSS
    return float(settings.feature_loss)


def optimizer_recipe(settings: TrainSettings) -> OptimizerRecipe:
    momentum = defaults.MOMENTUM if settings.momentum is None else settings.momentum
    return OptimizerRecipe(muon=settings.optimizer == "muon", weight_decay=settings.weight_decay, momentum=momentum)


def _peak_rate(settings: TrainSettings, drafter: DrafterConfig) -> float:
    if settings.lr is not None:
        return settings.lr
    rate = defaults.ADAMW_LR
    if settings.optimizer == "muon":  # its update has a spectral norm that grows with the root of the width
        rate = defaults.MUON_LR * min(math.sqrt(defaults.MUON_LR_WIDTH / drafter.hidden), 1)
    if settings.init:
        rate *= defaults.FINE_TUNING_LR_SHARE
    return rate


def _description(
    settings: TrainSettings,
    caches: list[FeatureCache],
    init: SavedDrafter | None,
    separates_prompts: bool,
    is_new: bool,
) -> Description:
    manifest = caches[0].manifest
    is_hybrid = has_recurrent_layers(manifest.target_config)
    definition = settings.defining()
    recipe = definition.to_json()
    cache_ids = [CacheId(cache.identity, cache.calibration_checksum()) for cache in caches]
    inputs = Inputs(cache_ids, init.checksum() if init else None, separates_prompts)
    origin = Origin(
        caches=[cache_facts(cache, settings.staying_only) for cache in caches],
        init=public_name(portable_name(str(settings.init))) if settings.init else None,
        licence=licence_of(manifest) if is_new and not settings.dry_run else {},  # which may have to ask the Hub
    )
    return Description(
        target=TargetId(manifest.target, manifest.fingerprints["target"], manifest.target_commit, is_hybrid),
        options={name: value for name, value in asdict(settings).items() if value is not None},
        recipe=recipe,
        implied=definition.implied,
        identity=recipe | {"cache": [fingerprint(cache) for cache in caches], "init": inputs.init},
        inputs=inputs,
        origin=origin,
        wandb_project=settings.wandb,
    )
