import math
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from dflash_pipeline.api import TrainSettings
from dflash_pipeline.common.cache import FeatureCache
from dflash_pipeline.train.cost.command import outline_run
from dflash_pipeline.train.cost.exchange import Exchange
from dflash_pipeline.train.cost.figures import Trainers, computed, head_rows_used
from dflash_pipeline.train.run.checkpoints import list_checkpoints
from dflash_pipeline.train.run.spec import Arithmetic
from support.commands import TINY_RUN, train_to
from support.drafters import disguised
from support.targets import load_target
from support.trainers import first_pack, make_trainer


def outline_of(cache, **options):
    settings = TrainSettings(cache=cache, out="unused", **TINY_RUN | options)
    return outline_run(settings, [FeatureCache.open(cache)], None)


def figures_of(outline, frozen_weights=0):
    arithmetic = Arithmetic("bf16", "sparse", feature_scaling=True, fsdp=False)
    trainers = Trainers(["cuda:0", "cuda:1"], arithmetic, frozen_weights, entry_bytes=100)
    return computed(outline, trainers, card_flops=1e12)


def test_a_drafters_own_embedding_and_head_count_in_its_checkpoints_and_its_export(tmp_path, cache, run, target):
    theirs = disguised(run / "drafter", tmp_path / "theirs", load_target(target))
    outline = outline_of(cache, init=theirs, steps=1)
    train_to(tmp_path / "run", cache, init=theirs, steps=1)
    checkpoint = list_checkpoints(tmp_path / "run")[-1].folder / "rank-0.safetensors"
    drafter = tmp_path / "run/drafter/model.safetensors"
    assert outline.checkpoint_bytes == pytest.approx(checkpoint.stat().st_size, rel=0.01)
    assert outline.drafter_bytes == pytest.approx(drafter.stat().st_size, rel=0.01)


@pytest.mark.parametrize(("write_seconds", "waits"), [(4, 4), (10, 10), (13, 4 * 3 + 13)])
def test_a_write_costs_time_only_at_the_end_or_if_the_next_save_must_wait(cache, write_seconds, waits):
    outline = outline_of(cache, steps=50, save_every=10, batch_packs=2, short_blocks=0)
    seconds = {"pack_seconds": 1, "update_seconds": 0, "round_seconds": 0, "copy_seconds": 0.5}
    instant = Exchange(fsdp=False, on_gpu=True, timed_rate=math.inf)
    figures = replace(figures_of(outline), **seconds, write_seconds=write_seconds, exchange=instant)
    assert 50 * figures.seconds_per_step(outline, world=2) == pytest.approx(50 + 5 * 0.5 + waits)


def test_the_hosts_memory_holds_a_checkpoint_or_each_ranks_frozen_weights(cache):
    outline = outline_of(cache)
    assert figures_of(outline).saving_host_bytes == outline.checkpoint_bytes
    assert figures_of(outline, frozen_weights=10**9).saving_host_bytes == 4 * 10**9


@pytest.mark.parametrize("arch", ["dflash", "dspark"])
@pytest.mark.parametrize("head_gradient", ["exact", "sparse", "sampled"])
def test_the_head_is_counted_as_the_loss_really_uses_it(cache, arch, head_gradient):
    trainer = make_trainer(cache, arch=arch, head_gradient=head_gradient)
    drafter = trainer.model.config
    pack = first_pack(trainer)
    with torch.no_grad():
        states = trainer.pack_pass.states(pack)
    states.hidden.requires_grad_()
    trainer.parallel.before_pack(first=True, last=True)
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * math.prod(left) * right[1]}  # torch omits it
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        trainer.pack_pass.loss(states, trainer.pack_pass.labels(pack), backward=True)
    for_a_slot = 2 * drafter.hidden * sum(head_rows_used(drafter, head_gradient)) + 6 * drafter.slot_cost().weights
    assert counter.get_total_flops() == pytest.approx(states.hidden[..., 0].numel() * for_a_slot, rel=0.03)
