import errno
import json

import pytest

from support.commands import dflash


def examine(folder):
    result = dflash("doctor", "--devices", "cpu", "--folder", folder, "--json")
    return result.exit_code, json.loads(result.stdout)["folder"]


@pytest.fixture(autouse=True)
def little_writing(monkeypatch):
    monkeypatch.setattr("dflash_pipeline.cli.probes.folder.MOST_BYTES", 10**6)


def test_a_folder_that_is_yet_to_be_made_is_measured_and_nothing_is_left(tmp_path):
    code, found = examine(tmp_path / "new/cache")
    assert code == 0
    assert found["room"].endswith(f"free in {tmp_path}")
    assert found["writing"].endswith("a second with fsync, over 1.0 MB")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("call", "error", "finding"),
    [
        ("os.fsync", OSError(errno.EDQUOT, "Disk quota exceeded"), "writing"),
        ("fcntl.flock", OSError(errno.ENOLCK, "No locks available"), "locks"),
        ("fcntl.flock", None, "locks"),  # which accepts every lock
    ],
)
def test_an_unfit_folder_is_a_diagnosis(tmp_path, monkeypatch, call, error, finding):
    def broken(*_):
        if error:
            raise error

    monkeypatch.setattr(call, broken)
    code, found = examine(tmp_path)
    assert code == 1
    assert [name for name, text in found.items() if "FAILED" in text] == [finding]
    assert not list(tmp_path.iterdir())


def test_a_file_is_no_folder(data):
    code, found = examine(data)
    assert code == 1
    assert "Not a directory" in found["writing"]
