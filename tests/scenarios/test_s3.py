"""Caches on a real S3 server on loopback."""

import pytest

from dflash_pipeline.api import FeatureCache, UserError, inspect
from dflash_pipeline.common.storage import s3
from dflash_pipeline.common.storage.store import open_store, read_whole
from support.commands import extract_to, train_to
from support.results import files_of, last_tensors

KEYS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_REGION": "us-east-1"}


@pytest.fixture(scope="module")
def endpoint():
    import httpx
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    url = "http://{}:{}".format(*server.get_host_and_port())
    httpx.put(f"{url}/bucket").raise_for_status()
    yield url
    server.stop()


@pytest.fixture
def url(endpoint, monkeypatch, tmp_path):
    for name, value in (KEYS | {"AWS_ENDPOINT_URL": endpoint, "AWS_ENDPOINT_URL_S3": endpoint}).items():
        monkeypatch.setenv(name, value)
    return f"s3://bucket/{tmp_path.name}"


def test_extract_mend_and_train_by_url(url, tmp_path, cache, run, target, data):
    assert extract_to(url, target, data).complete
    store, key = open_store(url), "features/c/1/0"
    expected = files_of(cache)
    assert {key: read_whole(store, key) for key in store.sizes()} == expected
    for damaged, fault in ((expected[key][:10], "truncated"), (expected[key][::-1], "wrong checksum")):
        store.write(key, [damaged])
        assert fault in inspect(url, verify=True).damaged[key]
        with pytest.raises(UserError, match=fault):
            list(FeatureCache.open(url))[::-1]
    extract_to(url, target, data, verify=True)
    train_to(tmp_path / "run", url, steps=20, save_every=5)
    assert all(tensor.equal(last_tensors(run)[key]) for key, tensor in last_tensors(tmp_path / "run").items())


def test_a_live_lease_is_respected_and_a_dead_one_taken_over(url, monkeypatch):
    monkeypatch.setattr(s3, "LEASE_SECONDS", 2)
    store = open_store(url)
    with store.lock("lock", "busy"), pytest.raises(UserError, match="busy"), store.lock("lock", "busy"):
        pass
    store.write("lock", [b"left by a killed process"])
    with store.lock("lock", "busy"):
        assert read_whole(store, "lock") != b"left by a killed process"
    assert read_whole(store, "lock") == b""


def test_a_cache_that_was_interrupted_in_planning_resumes(url, target, data, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("dflash_pipeline.common.cache.writer.write_manifest", interrupt)
        extract_to(url, target, data)
    assert extract_to(url, target, data).complete


def test_a_missing_bucket_or_key_is_explained(url, target, data, monkeypatch):
    with pytest.raises(UserError, match="bucket exists"):
        extract_to("s3://nowhere/cache", target, data)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(UserError, match="no keys"):
        inspect(url)
