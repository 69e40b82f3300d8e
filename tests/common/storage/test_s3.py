"""The store on a real S3 server on loopback."""

import pytest

from dflash_pipeline.api import UserError, inspect
from support.buckets import s3_folder
from support.commands import extract_to


@pytest.fixture
def url(tmp_path):
    with s3_folder(tmp_path.name) as url:
        yield url


def test_a_missing_bucket_or_key_is_explained(url, target, data):
    with pytest.raises(UserError, match="bucket exists"):
        extract_to("s3://nowhere/cache", target, data)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("AWS_ACCESS_KEY_ID")
        with pytest.raises(UserError, match="no keys"):
            inspect(url)
