"""Mending destroys nothing that it cannot prove is bad, and takes no other cache's files for its own."""

import errno
import json
import os
import shutil

import pytest

from dflash_pipeline.api import FeatureCache, UserError, inspect
from dflash_pipeline.common.cache import keys
from dflash_pipeline.common.storage import retries
from dflash_pipeline.common.storage.folder import FolderStore
from dflash_pipeline.extract.fill.joined import JoinedTarget
from support.commands import dflash, extract_command, extract_to
from support.results import files_of, flip_bit

SHARD = "features/c/2/0"


@pytest.fixture
def copy(tmp_path, cache):
    return shutil.copytree(cache, tmp_path / "copy")


@pytest.fixture
def no_target(monkeypatch):
    def refuse(*_):
        raise UserError("The target was wanted.")

    monkeypatch.setattr(JoinedTarget, "load", refuse)


def fail_below(monkeypatch, folder, names, times):
    """The functions of `os` with these names raise EIO for paths in the folder, so many times in all."""
    monkeypatch.setattr(retries, "DISK_WAITS", (0,))
    left = iter(range(times))

    def failing(function):
        def call(path, *arguments, **options):
            if str(path).startswith(str(folder)) and next(left, None) is not None:
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return function(path, *arguments, **options)

        return call

    for name in names:
        monkeypatch.setattr(os, name, failing(getattr(os, name)))


@pytest.mark.parametrize("folder", ["features", "meta/done"])
def test_a_listing_that_keeps_failing_changes_nothing(copy, cache, target, data, no_target, folder):
    with pytest.MonkeyPatch.context() as patch:
        fail_below(patch, copy / folder, ["listdir", "scandir"], times=1000)
        with pytest.raises(UserError, match="Input/output error"):
            extract_to(copy, target, data)
    assert files_of(copy) == files_of(cache)


def test_a_passing_read_error_is_not_damage(copy, target, data, no_target, monkeypatch):
    fail_below(monkeypatch, copy / SHARD, ["open"], times=1)
    assert extract_to(copy, target, data, verify=True).complete


def test_bits_that_flip_on_their_way_from_the_disk_are_not_damage(copy, target, data, no_target, monkeypatch):
    stream = FolderStore.stream
    garbled = [SHARD]

    def garble_once(store, key):
        if key in garbled:
            garbled.remove(key)
            return iter([b"noise"])
        return stream(store, key)

    monkeypatch.setattr(FolderStore, "stream", garble_once)
    assert extract_to(copy, target, data, verify=True).complete
    assert not garbled


def test_more_than_a_few_lost_shards_want_a_flag(copy, cache, target, data):
    shutil.rmtree(copy / "features/c")
    before = files_of(copy)
    result = dflash(*extract_command(copy, target, data), "--devices", "cpu")
    assert result.exit_code == 1
    assert "seem lost" in result.stderr
    assert "--rebuild-lost" in result.stderr
    assert files_of(copy) == before

    extract_to(copy, target, data, rebuild_lost=True)
    assert files_of(copy) == files_of(cache)


def test_a_damaged_shard_stays_until_its_successor_is_written(copy, target, data, no_target):
    flip_bit(copy / SHARD)
    damaged = (copy / SHARD).read_bytes()
    with pytest.raises(UserError, match="The target was wanted"):
        extract_to(copy, target, data, verify=True)
    assert (copy / SHARD).read_bytes() == damaged


@pytest.mark.parametrize(("lost_bytes", "goes"), [(1, True), (2000, False)])
def test_a_damaged_shard_goes_first_only_if_that_makes_room(
    copy, target, data, no_target, monkeypatch, lost_bytes, goes
):
    os.truncate(copy / SHARD, (copy / SHARD).stat().st_size - lost_bytes)
    monkeypatch.setattr(FolderStore, "free_bytes", lambda _: 1000)
    with pytest.raises(UserError, match="The target was wanted" if goes else "Make room"):
        extract_to(copy, target, data)
    assert (copy / SHARD).exists() != goes


def test_shards_that_lost_only_their_records_need_no_target(copy, cache, target, data, no_target):
    for record in copy.glob("meta/done/features.*"):
        record.unlink()
    flip_bit(copy / keys.record_key("validation/c/0/0"))
    extract_to(copy, target, data, verify=True)
    assert files_of(copy) == files_of(cache)


@pytest.mark.parametrize("place", [100, -10, -1], ids=["chunk", "table", "last byte"])
def test_a_damaged_shard_without_a_record_gets_none(copy, cache, target, data, place):
    (copy / keys.record_key(SHARD)).unlink()
    flip_bit(copy / SHARD, place)
    extract_to(copy, target, data)
    assert files_of(copy) == files_of(cache)


def test_a_users_own_files_in_a_cache_stay(copy, target, data):
    (copy / "download.partial").write_text("mine")
    extract_to(copy, target, data, verify=True)
    assert (copy / "download.partial").read_text() == "mine"


@pytest.mark.parametrize("damage", [os.remove, flip_bit])
def test_the_manifests_copy_is_verified_and_restored(copy, cache, target, data, damage):
    damage(copy / keys.ROOT_COPY)
    assert list(inspect(copy, verify=True).damaged) == [keys.ROOT_COPY]
    extract_to(copy, target, data)
    assert files_of(copy) == files_of(cache)


@pytest.mark.parametrize("field", ["version", "zarr_format"])
def test_a_flipped_bit_in_a_version_is_damage(copy, cache, target, data, field):
    name = f'"{field}": '.encode()
    flip_bit(copy / keys.ROOT, (copy / keys.ROOT).read_bytes().rindex(name) + len(name))
    with pytest.raises(UserError, match="is damaged"):
        FeatureCache.open(copy)
    extract_to(copy, target, data)
    assert files_of(copy) == files_of(cache)


def test_a_changed_number_in_a_record_is_found(copy):
    record = copy / keys.record_key(SHARD)
    content = json.loads(record.read_text())
    record.write_text(json.dumps(content | {"agreed": content["agreed"] + 1}))
    assert list(inspect(copy, verify=True).damaged) == [SHARD]


def test_two_different_manifests_are_left_for_the_user(copy, caches, target, data):
    shutil.copy(caches("q2") / keys.ROOT_COPY, copy / keys.ROOT_COPY)
    before = files_of(copy)
    assert list(inspect(copy, verify=True).damaged) == [keys.ROOT_COPY]
    with pytest.raises(UserError, match="two different caches"):
        extract_to(copy, target, data)
    assert files_of(copy) == before
