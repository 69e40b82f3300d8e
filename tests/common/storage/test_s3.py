"""The store on a real S3 server on loopback."""

import pytest

from dflash_pipeline.api import UserError, inspect
from dflash_pipeline.common.storage import s3
from dflash_pipeline.common.storage.store import open_store, read_whole
from support.buckets import s3_folder
from support.commands import extract_to


@pytest.fixture
def url(tmp_path):
    with s3_folder(tmp_path.name) as url:
        yield url


def test_a_live_lease_is_respected_and_a_dead_one_taken_over(url, monkeypatch):
    monkeypatch.setattr(s3, "LEASE_SECONDS", 2)
    store = open_store(url)
    with store.lock("lock", "busy"), pytest.raises(UserError, match="busy"), store.lock("lock", "busy"):
        pass
    store.write("lock", [b"left by a killed process"])
    with store.lock("lock", "busy"):
        assert read_whole(store, "lock") != b"left by a killed process"
    assert read_whole(store, "lock") == b""


def test_a_missing_bucket_or_key_is_explained(url, target, data):
    with pytest.raises(UserError, match="bucket exists"):
        extract_to("s3://nowhere/cache", target, data)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("AWS_ACCESS_KEY_ID")
        with pytest.raises(UserError, match="no keys"):
            inspect(url)
