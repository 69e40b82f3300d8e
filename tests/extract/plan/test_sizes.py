"""Sizes, known before the target runs."""

import re
import shutil

import pytest

from dflash_pipeline.api import FeatureCache, UserError, inspect
from dflash_pipeline.common.cache import arrays, reader
from dflash_pipeline.common.cache.codecs import CODECS
from dflash_pipeline.common.storage.folder import FolderStore
from dflash_pipeline.extract.plan import tokenizing
from support.commands import dflash, extract_command, extract_to
from support.results import files_of


@pytest.mark.parametrize("codec", CODECS)
def test_the_dry_runs_size_is_within_3_percent(tmp_path, caches, target, data, codec):
    predicted, real = extract_to(tmp_path, target, data, codec=codec, dry_run=True), inspect(caches(codec))
    assert predicted.bytes == predicted.bytes_by_codec[codec] == pytest.approx(real.bytes, rel=0.03)
    assert (predicted.samples, predicted.tokens, predicted.shards) == (real.samples, real.tokens, real.shards)


def test_a_dry_run_needs_no_weights_and_writes_nothing(tmp_path, target, data):
    bare = shutil.copytree(target, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    result = dflash(*extract_command(tmp_path / "cache", bare, data), "--dry-run", "--preview", 2)
    assert result.exit_code == 0 and not (tmp_path / "cache").exists()
    for expected in ("Lengths", "By codec", "Free space", "answer tokens", "--turns last", f"{data}:2", "⟦"):
        assert expected in result.stdout


def test_max_size_picks_the_most_faithful_codec_that_fits(tmp_path, target, data):
    sizes = extract_to(tmp_path, target, data, dry_run=True).bytes_by_codec
    assert extract_to(tmp_path, target, data, dry_run=True, max_size="1GiB").codec == "bf16"
    summary = extract_to(tmp_path, target, data, max_size=f"{(sizes['q8'] - 1) / 1000}kB")
    assert summary.codec == "q4" and summary.bytes < sizes["q8"]
    with pytest.raises(UserError, match="max-size is 1kB"):
        extract_to(tmp_path / "other", target, data, max_size="1kB")


def test_a_run_that_cannot_fit_names_remedies_that_do(tmp_path, target, data, monkeypatch):
    room = extract_to(tmp_path, target, data, dry_run=True).bytes_by_codec["q4"] + 1
    monkeypatch.setattr(FolderStore, "free_bytes", lambda _: room)
    with pytest.raises(UserError, match="--codec q4") as refusal:
        extract_to(tmp_path, target, data)
    limit = int(re.search(r"--limit (\d+)", str(refusal.value))[1])
    assert limit > 10 and extract_to(tmp_path, target, data, limit=limit).bytes <= room


def test_pca_says_when_there_are_too_few_tokens(tmp_path, target, data):
    with pytest.raises(UserError, match="too few tokens to calibrate pca"):
        extract_to(tmp_path, target, data, codec="pca", limit=3)


def test_planning_on_all_cores_and_in_many_chunks_gives_the_same_samples(tmp_path, cache, target, data, monkeypatch):
    monkeypatch.setattr(tokenizing, "BATCH_ROWS", 4)
    monkeypatch.setattr(tokenizing, "cores", lambda: 3)
    for module in (arrays, reader):
        monkeypatch.setattr(module, "TOKEN_CHUNK", 100)
    extract_to(tmp_path, target, data)
    assert len(list((tmp_path / "input_ids" / "c").iterdir())) > 10
    assert files_of(tmp_path / "features") == files_of(cache / "features")
    assert len(FeatureCache.open(tmp_path)) == 60
