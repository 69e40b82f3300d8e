"""One cache's files are never taken for another's, though they have the same names and sizes and pass their CRCs."""

import shutil

import pytest

from dflash_pipeline.api import FeatureCache, UserError, inspect
from dflash_pipeline.common.cache import keys
from dflash_pipeline.extract.plan import planner
from support.chats import chats, write_rows
from support.commands import extract_to
from support.results import files_of
from support.targets import make_target

SHARD = "features/c/2/0"


@pytest.fixture(scope="module")
def twin(tmp_path_factory, data):
    """The same data through other weights."""
    folder = tmp_path_factory.mktemp("twin")
    extract_to(folder / "cache", make_target(folder / "target", seed=1), data)
    return folder / "cache"


@pytest.fixture
def copy(tmp_path, cache):
    return shutil.copytree(cache, tmp_path / "copy")


def copy_with_record(key, source, destination):
    for name in (key, keys.record_key(key)):
        shutil.copy(source / name, destination / name)


@pytest.mark.parametrize("key", [SHARD, "validation/c/0/0", keys.FROZEN, keys.CALIBRATION])
def test_another_caches_file_with_its_record_is_refused_and_mended(copy, cache, twin, target, data, key):
    copy_with_record(key, twin, copy)
    assert list(inspect(copy, verify=True).damaged) == [key]
    with pytest.raises(UserError, match=f"{key}: it belongs to another cache"):
        opened = FeatureCache.open(copy)
        opened.frozen_weights()
        list(opened)
    extract_to(copy, target, data, verify=True)
    assert files_of(copy) == files_of(cache)


@pytest.mark.parametrize("key", [SHARD, keys.CALIBRATION, keys.CALIBRATION_COPY])
def test_so_is_one_of_the_same_plan_under_another_calibration(tmp_path, copy, cache, target, data, key):
    with pytest.MonkeyPatch.context() as patch:  # as another kind of GPU would calibrate a little differently
        patch.setattr("dflash_pipeline.extract.fill.common_files.calibration_tokens", lambda *_, available: 500)
        extract_to(tmp_path / "other", target, data)
    copy_with_record(key, tmp_path / "other", copy)
    assert list(inspect(copy, verify=True).damaged) == [key]
    extract_to(copy, target, data, verify=True)
    assert files_of(copy) == files_of(cache)


def test_two_shards_of_one_cache_cannot_change_places(copy):
    by_size = {}
    for shard in FeatureCache.open(copy).shards:
        by_size.setdefault(shard.size, []).append(shard.key)
    one, other, *_ = max(by_size.values(), key=len)
    shutil.copy(copy / one, copy / other)
    shutil.copy(copy / keys.record_key(one), copy / keys.record_key(other))
    assert list(inspect(copy, verify=True).damaged) == [other]
    with pytest.raises(UserError, match="another place in this one"):
        list(FeatureCache.open(copy))


def test_a_cache_that_is_replaced_under_its_reader_is_not_read(copy, twin):
    opened = FeatureCache.open(copy)
    list(opened)
    shutil.rmtree(copy)
    for _ in ("while it is gone", "once another is there"):
        for sample in (0, -1):
            with pytest.raises(UserError, match="deleted or replaced by another while it was in use"):
                opened[sample]
        shutil.copytree(twin, copy, dirs_exist_ok=True)


def test_a_shard_that_is_mended_under_its_reader_is_read(copy, target, data):
    opened = FeatureCache.open(copy)
    before = list(opened)
    (copy / SHARD).unlink()
    extract_to(copy, target, data)
    assert all(now.features.equal(then.features) for now, then in zip(opened, before, strict=True))


def test_the_identity_follows_the_content_and_not_the_place(tmp_path, cache, twin, target, data):
    moved = extract_to(tmp_path / "cache", shutil.copytree(target, tmp_path / "target"), shutil.copy(data, tmp_path))
    assert moved.identity == inspect(cache).identity != inspect(twin).identity


def test_data_that_changes_during_planning_is_not_recorded(tmp_path, target, monkeypatch):
    data = write_rows(tmp_path / "chats.jsonl", chats(20))
    read_corpus = planner.read_corpus

    def read_and_change(*arguments):
        corpus = read_corpus(*arguments)
        write_rows(data, chats(30))
        return corpus

    with monkeypatch.context() as patch:
        patch.setattr(planner, "read_corpus", read_and_change)
        with pytest.raises(UserError, match="The data changed while it was being read"):
            extract_to(tmp_path / "cache", target, data)
    assert extract_to(tmp_path / "cache", target, data).samples == 30
