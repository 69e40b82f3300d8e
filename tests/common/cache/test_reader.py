"""`FeatureCache` in other people's programs."""

import pickle

import pytest
from torch.utils.data import DataLoader

from dflash_pipeline.api import FeatureCache
from support.features import assert_same_samples


def test_a_cache_pickles_without_what_it_has_read(cache):
    opened = FeatureCache.open(cache)
    unread = pickle.dumps(opened)
    samples = list(opened)
    assert len(pickle.dumps(opened)) == len(unread)
    assert_same_samples(pickle.loads(pickle.dumps(opened)), samples)


def test_a_pickled_cache_opens_from_any_working_directory(cache, tmp_path, monkeypatch):
    monkeypatch.chdir(cache.parent)
    pickled = pickle.dumps(FeatureCache.open(cache.name))
    monkeypatch.chdir(tmp_path)
    assert_same_samples(pickle.loads(pickled), FeatureCache.open(cache))


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_data_loaders_worker_reads_the_same_samples(cache, start_method):
    opened = FeatureCache.open(cache)
    samples = list(opened)
    loader = DataLoader(opened, batch_size=None, num_workers=1, multiprocessing_context=start_method, timeout=240)
    assert_same_samples(loader, samples)
