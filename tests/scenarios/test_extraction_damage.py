"""Whatever happens to a cache's files is noticed, and the same command mends it."""

import os
import shutil

import pytest

from dflash_pipeline.api import FeatureCache, UserError, inspect
from dflash_pipeline.common.cache import keys
from support.commands import dflash, extract_to
from support.results import files_of, flip_bit

SHARD = "features/c/2/0"
DAMAGES = {
    "missing": lambda path: path.unlink(),
    "truncated": lambda path: os.truncate(path, path.stat().st_size - 1),
    "wrong checksum": flip_bit,
}


@pytest.fixture
def copy(tmp_path, cache):
    return shutil.copytree(cache, tmp_path / "copy")


@pytest.mark.parametrize("fault", DAMAGES)
def test_damage_is_named_and_only_that_shard_is_rebuilt(copy, cache, target, data, fault):
    DAMAGES[fault](copy / SHARD)
    result = dflash("inspect", copy, "--verify")
    assert result.exit_code == 1
    assert f"{SHARD}: {fault}" in result.stderr
    with pytest.raises(UserError, match=f"{SHARD}: {fault}"):
        list(FeatureCache.open(copy))

    others_written = {path: path.stat().st_mtime_ns for path in copy.glob("features/c/*/0") if path != copy / SHARD}
    extract_to(copy, target, data, verify=fault == "wrong checksum")
    assert files_of(copy) == files_of(cache)
    assert others_written == {path: path.stat().st_mtime_ns for path in others_written}


@pytest.mark.parametrize(
    "key",
    [
        "zarr.json",
        "index/c/0/0",
        "input_ids/c/0",
        "features/zarr.json",
        "validation/c/0/0",
        "meta/frozen.safetensors",
        "meta/calibration.safetensors",
        "meta/done/features.c.1.0.json",
    ],
)
@pytest.mark.parametrize("fault", ["missing", "wrong checksum"])
def test_every_other_file_is_checked_and_rebuilt_too(copy, cache, target, data, key, fault):
    DAMAGES[fault](copy / key)
    result = dflash("inspect", copy, "--verify")
    assert result.exit_code == 1 or "unfinished" in result.stdout
    extract_to(copy, target, data, verify=True)
    assert files_of(copy) == files_of(cache)


def test_a_calibration_that_cannot_be_reproduced_comes_only_from_its_copy(copy, cache, target, data, monkeypatch):
    monkeypatch.setattr("dflash_pipeline.extract.fill.common_files.calibration_tokens", lambda *_, available: 500)
    for key in (keys.CALIBRATION, keys.CALIBRATION_COPY, keys.record_key(keys.CALIBRATION)):
        flip_bit(copy / key)
        extract_to(copy, target, data, verify=True)
        assert files_of(copy) == files_of(cache)

    (copy / keys.CALIBRATION).unlink()
    (copy / keys.CALIBRATION_COPY).unlink()
    with pytest.raises(UserError, match="does not reproduce it"):
        extract_to(copy, target, data)
    assert not inspect(copy).complete
