"""A rank that will read no more must let go of its window, or the other ranks would wait for ever."""

import pytest
import torch

from dflash_pipeline.api import FeatureCache, UserError
from dflash_pipeline.common.cache.followers import Follower
from dflash_pipeline.common.workers.heartbeats import Watchdog
from dflash_pipeline.common.workers.ranks import Worker
from dflash_pipeline.common.workers.signals import StopRequest
from dflash_pipeline.train.data.feed import PackFeed
from dflash_pipeline.train.data.following import Following, Seat
from dflash_pipeline.train.data.order import Packing
from dflash_pipeline.train.data.pack import PackReader, PackShape
from support.rolling import CAP, planned


@pytest.fixture
def feed_of(tmp_path, target, data, monkeypatch):
    """For one rank's positions in a run of two epochs."""
    planned(tmp_path, target, data, rolling=str(CAP))
    cache = FeatureCache.open(tmp_path)
    packing = Packing([cache], 256, seed=0)

    def make(positions, read=lambda plan: plan):
        reader = PackReader([cache], PackShape(256, 4, 4, None), torch.device("cpu"))
        monkeypatch.setattr(reader, "read", read)
        stop = StopRequest()
        seat = Seat(Follower("a", 0), ranks=2, is_trial=False)
        following = Following(cache.store, seat, packing, range(2 * len(packing)), stop)
        watchdog = Watchdog(Worker(0, 1, ["cpu"]), 600)
        return PackFeed(reader, map(packing.plan, positions), False, watchdog, stop, following)

    make.last_turn = 2 * cache.manifest.rolling.windows - 1
    return make


def test_a_rank_needs_nothing_after_its_last_pack(feed_of):
    with feed_of([0, 2]) as feed:
        assert feed.following.needed_turn() == 0
        next(feed)
        next(feed)
        assert feed.following.needed_turn() > feed_of.last_turn


def test_a_rank_needs_nothing_after_an_error(feed_of):
    def fail(plan):
        raise UserError("damaged")

    with feed_of(range(12), fail) as feed:
        with pytest.raises(UserError, match="damaged"):
            next(feed)
        assert feed.following.needed_turn() > feed_of.last_turn


def test_a_rank_needs_nothing_after_a_signal(feed_of):
    with feed_of(range(12)) as feed:
        next(feed)
        assert feed.following.needed_turn() < feed_of.last_turn
        feed.stop.request()
        assert feed.following.needed_turn() > feed_of.last_turn
