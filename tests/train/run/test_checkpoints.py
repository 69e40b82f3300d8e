import errno
import shutil

import pytest

from dflash_pipeline.api import UserError, export
from dflash_pipeline.train.run import checkpoints
from support.commands import train_to
from support.results import flip_bit, saved_steps
from support.runs import AS_THE_FIXTURE, assert_finishes_like, score_validations


def test_they_are_pruned_to_the_recent_the_best_and_the_one_before_the_decay(tmp_path, cache, monkeypatch):
    score_validations(monkeypatch, [1, 9, *[2] * 13])
    assert train_to(tmp_path, cache, steps=15, save_every=1, keep=2).exported.step == 2
    assert saved_steps(tmp_path) == [2, 12, 14, 15]
    assert {path.suffix for path in (tmp_path / "checkpoints").glob("*/*")} == {".json", ".safetensors"}
    assert export(tmp_path, tmp_path / "drafter", pick="last").step == 15


@pytest.mark.parametrize("name", ["rank-0.safetensors", "state.json"])
def test_a_damaged_one_is_set_aside_for_the_one_before(tmp_path, cache, run, name, capsys):
    copy = shutil.copytree(run, tmp_path / "copy")
    flip_bit(checkpoints.list_checkpoints(copy)[-1].folder / name)
    assert export(copy, tmp_path / "served", pick="last").step == 16
    assert_finishes_like(copy, cache, run)
    assert "step-0000020-of-20 is damaged" in capsys.readouterr().err


def test_a_passing_read_error_condemns_none(tmp_path, cache, run, monkeypatch):
    def stale(_):
        raise OSError(errno.ESTALE, "Stale file handle")

    copy = shutil.copytree(run, tmp_path / "copy")
    monkeypatch.setattr(checkpoints, "stream", stale)
    with pytest.raises(UserError, match=r"Cannot read .* Stale file handle"):
        train_to(copy, cache, **AS_THE_FIXTURE)
    assert saved_steps(copy) == saved_steps(run)
