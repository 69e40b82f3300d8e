"""A training command resolved against its caches: every default filled in, every mismatch refused."""

import math
import time
from dataclasses import dataclass, replace
from typing import Any

from dflash_pipeline.common.cache import FeatureCache
from dflash_pipeline.common.cache.check import filled_faults, plan_faults
from dflash_pipeline.common.cache.damage import damage_error
from dflash_pipeline.common.cache.keys import COMMON_FILES
from dflash_pipeline.common.cache.manifest import read_manifest
from dflash_pipeline.common.console import say
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.settings import Location, flag
from dflash_pipeline.common.storage.checksums import checksum, json_checksum
from dflash_pipeline.common.storage.files import stream
from dflash_pipeline.common.storage.store import open_store
from dflash_pipeline.train.compute.loss import LossRecipe, paper_gamma
from dflash_pipeline.train.compute.optimizer import Schedule
from dflash_pipeline.train.data.order import Packing
from dflash_pipeline.train.model.config import DrafterConfig
from dflash_pipeline.train.model.saved import SavedDrafter

from . import settings as defaults
from .settings import TrainSettings


@dataclass(frozen=True)
class Job:
    settings: TrainSettings  # with no default left open, but for the length and the warm-up
    config: DrafterConfig
    recipe: LossRecipe
    schedule: Schedule
    packs: Packing
    held_out: Packing
    init: SavedDrafter | None
    target: dict[str, str]  # its name and fingerprint
    identity: dict[str, Any]  # what must be the same to resume


def resolve(settings: TrainSettings) -> Job:
    caches = [_open(url, settings.follow) for url in settings.cache]
    _require_compatible(caches)
    init = SavedDrafter.open(settings.init) if settings.init else None
    config = _fine_tuned(settings, init, caches[0]) if init else _fresh(settings, caches[0])
    if config.mask_token >= config.vocabulary:
        raise UserError(f"--mask-token must be below the vocabulary's size, {config.vocabulary}.")
    if config.arch == "dflash2" and config.hidden % config.conv_group:
        raise UserError(f"--arch dflash2 needs a hidden size that {config.conv_group} divides, not {config.hidden}.")
    lr = defaults.ADAMW_LR
    if settings.optimizer == "muon":  # its update has a spectral norm that grows with the root of the width
        lr = defaults.MUON_LR * min(math.sqrt(defaults.MUON_LR_WIDTH / config.hidden), 1)
    lr = settings.lr if settings.lr is not None else lr * (defaults.FINE_TUNING_LR_SHARE if init else 1)
    l1 = settings.l1 if settings.l1 is not None else defaults.DSPARK_L1 * (config.arch == "dspark")
    gamma = settings.gamma or paper_gamma(config.block_size)
    recipe = LossRecipe(settings.weighting, gamma, settings.distill, settings.teacher_temperature, l1)
    tokens = max(settings.pack_tokens, *(int(cache.index.lengths.max()) for cache in caches))
    shape: dict[str, Any] = {"arch": config.arch, "draft_layers": len(config.sliding), "block_size": config.block_size}
    settings = replace(settings, lr=lr, l1=l1, gamma=gamma, pack_tokens=tokens, mask_token=config.mask_token, **shape)
    packs = Packing(caches, tokens, settings.seed)
    steps = settings.steps
    if steps is None:
        steps = math.ceil((settings.epochs or defaults.EPOCHS) * len(packs) / settings.batch_packs)
    held_out = Packing(caches, tokens, 0, held_out=True)  # the same blocks in every run, so that runs compare
    if init and steps and not held_out and settings.pick == "best":
        raise UserError(
            "The caches hold out no samples, so nothing could tell whether --init's drafter gets better or worse. "
            "Extract with a --val-fraction above 0, or add --pick last."
        )
    identity = settings.defining().to_json() | {"cache": [_identity(cache) for cache in caches], "init": None}
    if init:
        identity["init"] = checksum(part for path in sorted(init.folder.glob("*.safetensors")) for part in stream(path))
    return Job(
        settings=settings,
        config=config,
        recipe=recipe,
        schedule=Schedule(lr, settings.warmup_steps or min(max(steps // 20, 1), 200), steps),
        packs=packs,
        held_out=held_out,
        init=init,
        target={"name": caches[0].manifest.target, "fingerprint": caches[0].manifest.fingerprints["target"]},
        identity=identity,
    )


def _open(url: Location, follow: bool) -> FeatureCache:
    def started() -> bool:
        manifest = read_manifest(store := open_store(url))
        return manifest is not None and all(map(FeatureCache(store, manifest).ledger.is_done, COMMON_FILES))

    if follow and not started():
        say(f"Waiting for `dflash extract` to plan and calibrate {url}.")
        while not started():
            time.sleep(1)
    cache = FeatureCache.open(url)
    if not follow and (unfinished := cache.unfinished()):
        left = len(set(unfinished) - set(COMMON_FILES))
        raise UserError(
            f"The cache {url} is unfinished: {left:,} of its {len(cache.shards):,} shards are not filled. Run its "
            "`dflash extract` again, or add --follow to train while that runs."
        )
    if faults := plan_faults(cache, deep=False) | filled_faults(cache, deep=False):
        raise damage_error(cache.url, faults)
    return cache


def _identity(cache: FeatureCache) -> str:
    manifest = cache.manifest
    return json_checksum([manifest.fingerprints, manifest.settings, manifest.codec, manifest.layers])


def _require_compatible(caches: list[FeatureCache]) -> None:
    def traits(cache: FeatureCache) -> dict[str, Any]:
        manifest = cache.manifest
        basis = cache.calibration_checksum() if manifest.codec == "pca" else None
        return {"target": manifest.fingerprints["target"], "taps": manifest.layers, "pca basis": basis}

    for cache in caches[1:]:
        if differing := [name for name, value in traits(cache).items() if value != traits(caches[0])[name]]:
            raise UserError(
                f"{cache.url} and {caches[0].url} differ in their {differing[0]}, so one drafter cannot train on both. "
                "Extract further caches from the same target with --like."
            )
    if len({cache.url for cache in caches}) < len(caches):
        raise UserError("--cache names the same cache twice.")


def _fresh(settings: TrainSettings, cache: FeatureCache) -> DrafterConfig:
    layers = settings.draft_layers or defaults.DRAFT_LAYERS
    sliding = (settings.sliding_layers or max(layers - 1, 1)) if settings.sliding_window else 0
    if sliding > layers:
        raise UserError(f"--sliding-layers {sliding} is more than the drafter's {layers} layers.")
    return DrafterConfig.for_target(
        cache.manifest.target_config,
        arch=settings.arch or "dflash",
        taps=tuple(cache.manifest.layers),
        mask_token=cache.manifest.mask_token if settings.mask_token is None else settings.mask_token,
        block_size=settings.block_size or defaults.BLOCK_SIZE,
        sliding=tuple(layer < sliding for layer in range(layers)),
        window=settings.sliding_window,
        causal=False if settings.arch == "dflash2" else None,
    )


def _fine_tuned(settings: TrainSettings, init: SavedDrafter, cache: FeatureCache) -> DrafterConfig:
    config, manifest, name = init.config, cache.manifest, str(settings.init)
    config.require_target(manifest.target_config, name)
    trained_for = init.provenance().get("target")
    if trained_for and trained_for["fingerprint"] != manifest.fingerprints["target"] and not settings.retarget:
        raise UserError(
            f"{name} was trained for another target ({trained_for['name']}) than the cache's ({manifest.target}). "
            "To adapt it to these weights, add --retarget."
        )
    if list(config.taps) != manifest.layers:
        raise UserError(
            f"{name} reads the taps {list(config.taps)}, but the cache holds {manifest.layers}. Extract with "
            f"--layers-from {name}."
        )
    if manifest.codec == "pca":
        raise UserError(
            "--init cannot train from a pca cache: the drafter relies on feature components that pca drops, so it "
            "would start out damaged. Extract with --codec q2 or better."
        )
    fixed = {"draft_layers": len(config.sliding), "sliding_window": config.window, "mask_token": config.mask_token}
    for option, value in (fixed | {"sliding_layers": sum(config.sliding)}).items():
        if getattr(settings, option) not in (None, value):
            raise UserError(f"{flag(option)} cannot change with --init: {name} has {value}.")
    if (config.arch, settings.arch) == ("dflash", "dflash2"):  # every layer keeps its rule, so step 0 is unchanged
        config = replace(config, arch="dflash2", causal=config.causal if any(config.sliding) else bool(config.causal))
    if settings.arch not in (None, config.arch):
        raise UserError(f"{name} is {config.arch} and cannot become {settings.arch}. Only dflash upgrades, to dflash2.")
    return replace(config, block_size=settings.block_size or config.block_size)
