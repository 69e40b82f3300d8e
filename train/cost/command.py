"""From the settings of `train` to its outline and its rehearsal."""

import math
import time
from dataclasses import replace

from dflash_pipeline.common.cache import FeatureCache
from dflash_pipeline.train.choose_drafter import choose_drafter
from dflash_pipeline.train.compute.optimizer import OptimizerRecipe
from dflash_pipeline.train.model.saved import SavedDrafter
from dflash_pipeline.train.resolve import data_and_schedule, resolve
from dflash_pipeline.train.settings import TrainSettings

from .figures import TrainingFigures
from .outline import RunOutline
from .rehearsal import MOST_STEPS, rehearse_run

STEP_SECONDS = 1.5  # a rehearsed step has no more packs than fit in this


def outline_run(settings: TrainSettings, caches: list[FeatureCache], coefficients: int | None) -> RunOutline:
    """It reads only the caches' manifests and indexes. `coefficients` is for a first cache with the learned codec."""
    init = SavedDrafter.open(settings.init) if settings.init else None
    manifest = caches[0].manifest
    drafter = choose_drafter(replace(settings, retarget=True), init, replace(manifest, fingerprints={"target": ""}))
    data, schedule = data_and_schedule(settings, caches, drafter)
    return RunOutline(
        drafter=drafter,
        data=data,
        schedule=schedule,
        optimizer=OptimizerRecipe(muon=settings.optimizer == "muon", weight_decay=settings.weight_decay),
        fc_inputs=coefficients if coefficients and not init else manifest.feature_shape.width,
        fine_tunes=init is not None,
        save_every=settings.save_every,
        keep=settings.keep,
    )


def for_rehearsal(
    settings: TrainSettings, outline: RunOutline, world: int, pack_seconds: float, cache: str, out: str
) -> TrainSettings:
    """The same drafter on packs of the same shape. `pack_seconds` is a guess."""
    packs_each = min(math.ceil(settings.batch_packs / world), math.ceil(STEP_SECONDS / pack_seconds))
    return replace(
        settings,
        cache=[cache],
        out=out,
        follow=False,
        retarget=True,
        pick="last",
        epochs=None,
        steps=max(outline.schedule.steps, MOST_STEPS),
        pack_tokens=outline.data.pack_tokens,
        anchors=outline.data.anchors,
        batch_packs=packs_each * world,
    )


def rehearse(settings: TrainSettings, devices: list[str], started: float) -> TrainingFigures:
    """`started` is the Unix time at which this process was."""
    launch_seconds = time.time() - started
    return rehearse_run(resolve(settings), devices, launch_seconds)
