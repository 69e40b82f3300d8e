"""Caches on a real S3 server on loopback."""

import os
import pickle

import pytest

from dflash_pipeline.api import FeatureCache, UserError, inspect
from dflash_pipeline.common.storage.store import open_store, read_whole
from support.buckets import s3_folder
from support.commands import extract_to, train_to
from support.features import assert_same_samples
from support.results import assert_same_weights, files_of

SHARD = "features/c/1/0"


@pytest.fixture
def url(tmp_path):
    with s3_folder(tmp_path.name) as url:
        yield url


@pytest.fixture
def uploaded(url, cache):
    store = open_store(url)
    for key, content in files_of(cache).items():
        store.write(key, [content])
    return FeatureCache.open(url)


def test_extract_mend_and_train_by_url(url, tmp_path, cache, run, target, data):
    assert extract_to(url, target, data).complete
    store = open_store(url)
    expected = files_of(cache)
    assert {key: read_whole(store, key) for key in store.sizes()} == expected

    damages = {"truncated": expected[SHARD][:10], "wrong checksum": expected[SHARD][::-1]}
    for fault, content in damages.items():
        store.write(SHARD, [content])
        assert fault in inspect(url, verify=True).damaged[SHARD]
        with pytest.raises(UserError, match=fault):
            list(FeatureCache.open(url))
    extract_to(url, target, data, verify=True)

    train_to(tmp_path / "run", url, steps=20, save_every=5)
    assert_same_weights(tmp_path / "run", run)


def test_a_cache_that_was_interrupted_in_planning_resumes(url, target, data):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dflash_pipeline.common.cache.writer.write_manifest", interrupt)
        with pytest.raises(KeyboardInterrupt):
            extract_to(url, target, data)
    assert extract_to(url, target, data).complete


def test_a_cache_pickles_without_its_keys(uploaded, cache):
    pickled = pickle.dumps(uploaded)
    for variable in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        assert os.environ[variable].encode() not in pickled
    assert_same_samples(pickle.loads(pickled), FeatureCache.open(cache))
