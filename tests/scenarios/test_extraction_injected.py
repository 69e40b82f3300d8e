"""Each operation of an extraction, and of a mending, meets each fault of a disk.

Every case ends in the uninterrupted cache or in a named cause. No recorded shard is lost or written again, and the same
command then finishes the job.
"""

import os
import shutil

import pytest

from dflash_pipeline.api import UserError
from dflash_pipeline.common.cache import keys
from dflash_pipeline.extract.fill.joined import JoinedTarget
from support.chats import chats, write_rows
from support.commands import extract_to
from support.faults import cases_at, chosen, points_of, striking
from support.results import files_of, flip_bit
from support.targets import make_target

ENDS_THE_JOB = ("lasting error", "timeout", "kill")


@pytest.fixture(scope="module")
def extract(tmp_path_factory):
    """One held-out shard and three others. What never touches the cache's disk is done only once."""
    inputs = tmp_path_factory.mktemp("inputs")
    shape = {"vocab_size": 512, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    target = make_target(inputs / "target", text_tokens=400, **shape)
    data = write_rows(inputs / "chats.jsonl", chats(9, longest=10))
    options = {"layers": "1,3", "top_k": 4, "max_length": 128, "shard_tokens": 128}
    loaded = JoinedTarget.load(str(target), ["cpu"], [1, 3], compile=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JoinedTarget, "load", lambda *_: loaded)
        yield lambda folder, **more: extract_to(folder, target, data, **options | more)


@pytest.fixture(scope="module")
def whole(tmp_path_factory, extract):
    folder = tmp_path_factory.mktemp("whole") / "cache"
    assert extract(folder).shards >= 4
    return folder


def recorded_shards(folder):
    """Each with its file's inode, which a rewrite changes."""
    shards = {str(path.relative_to(folder)): path for path in folder.glob("*/c/*/0") if path.parts[-4] != "index"}
    return {key: path.stat().st_ino for key, path in shards.items() if (folder / keys.record_key(key)).exists()}


def nothing(folder, whole):
    folder.mkdir()


def finished(folder, whole):
    shutil.copytree(whole, folder)


def damaged(folder, whole):
    """In one of each kind of file. Returns the shard that has to be rebuilt."""
    shutil.copytree(whole, folder)
    for key in ("features/c/1/0", keys.ROOT, keys.CALIBRATION, "input_ids/c/0"):
        flip_bit(folder / key)
    os.remove(folder / keys.record_key("features/c/2/0"))
    return "features/c/1/0"


@pytest.mark.parametrize(
    ("start", "options"), [(nothing, {}), (finished, {}), (damaged, {"verify": True})], ids=["new", "again", "mend"]
)
def test_every_fault_ends_in_the_whole_cache_or_a_named_cause(tmp_path, extract, whole, start, options, capsys):
    folder = tmp_path / "cache"
    expected = files_of(whole)
    start(folder, whole)
    cases = chosen(cases_at(points_of(folder, lambda: extract(folder, **options))), per_fault=3)
    struck = 0
    for case in cases:
        shutil.rmtree(folder)
        rebuilt = start(folder, whole)
        sound = {key: inode for key, inode in recorded_shards(folder).items() if key != rebuilt}
        try:
            with striking(folder, case) as disk:
                assert extract(folder, **options).complete, case
        except UserError as error:
            assert str(folder) in str(error), case
            assert case.fault in ENDS_THE_JOB, (case, error)
        else:
            if case.fault not in ENDS_THE_JOB:
                assert files_of(folder) == expected, case
        struck += disk.struck

        sound = {key: inode for key, inode in recorded_shards(folder).items() if key != rebuilt} | sound
        assert extract(folder, **options).complete, case
        assert files_of(folder) == expected, case
        assert sound.items() <= recorded_shards(folder).items(), case
        capsys.readouterr()
    with capsys.disabled():
        print(f"\n{start.__name__}: {struck} of {len(cases)} cases struck")
    assert struck > 0.8 * len(cases)  # the others were among the looks of a thread, whose number varies
