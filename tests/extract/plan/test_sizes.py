"""Sizes, known before the target runs, and the codec that they decide."""

import re

import pytest

from dflash_pipeline.api import UserError
from dflash_pipeline.common.storage.folder import FolderStore
from support.commands import extract_to


@pytest.fixture(scope="module")
def bytes_by_codec(tmp_path_factory, target, data):
    return extract_to(tmp_path_factory.mktemp("unused"), target, data, dry_run=True).bytes_by_codec


def test_max_size_picks_the_most_faithful_codec_that_fits(tmp_path, target, data, bytes_by_codec):
    assert extract_to(tmp_path, target, data, dry_run=True, max_size="1GiB").codec == "bf16"
    too_small_for_q8 = f"{(bytes_by_codec['q8'] - 1) / 1000}kB"
    summary = extract_to(tmp_path, target, data, max_size=too_small_for_q8)
    assert summary.codec == "q4"
    assert summary.bytes < bytes_by_codec["q8"]


def test_a_max_size_that_no_codec_fits_is_refused(tmp_path, target, data):
    with pytest.raises(UserError, match="max-size is 1kB"):
        extract_to(tmp_path, target, data, max_size="1kB")


def test_a_run_that_cannot_fit_names_remedies_that_do(tmp_path, target, data, bytes_by_codec, monkeypatch):
    room = bytes_by_codec["q4"] + 1
    monkeypatch.setattr(FolderStore, "free_bytes", lambda _: room)
    with pytest.raises(UserError, match="--codec q4") as refusal:
        extract_to(tmp_path, target, data)
    limit = int(re.search(r"--limit (\d+)", str(refusal.value))[1])
    assert limit > 10
    assert extract_to(tmp_path, target, data, limit=limit).bytes <= room


def test_pca_says_when_there_are_too_few_tokens(tmp_path, target, data):
    with pytest.raises(UserError, match="too few tokens to calibrate pca"):
        extract_to(tmp_path, target, data, codec="pca", limit=3)
