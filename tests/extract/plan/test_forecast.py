"""--dry-run."""

import shutil

import pytest

from dflash_pipeline.api import inspect
from dflash_pipeline.common.cache.codecs import CODECS
from support.commands import dflash, extract_command, extract_to


@pytest.mark.parametrize("codec", CODECS)
def test_the_dry_runs_size_is_within_3_percent(tmp_path, caches, target, data, codec):
    predicted = extract_to(tmp_path, target, data, codec=codec, dry_run=True)
    real = inspect(caches(codec))
    assert predicted.bytes == predicted.bytes_by_codec[codec]
    assert predicted.bytes == pytest.approx(real.bytes, rel=0.03)
    assert predicted.samples == real.samples
    assert predicted.tokens == real.tokens
    assert predicted.shards == real.shards


def test_a_dry_run_needs_no_weights_and_writes_nothing(tmp_path, target, data):
    without_weights = shutil.copytree(target, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    result = dflash(*extract_command(tmp_path / "cache", without_weights, data), "--dry-run", "--preview", 2)
    assert result.exit_code == 0
    assert not (tmp_path / "cache").exists()
    for expected in ("Lengths", "By codec", "Free space", "answer tokens", "--turns last", f"{data}:2", "⟦"):
        assert expected in result.stdout
