"""The doctor's sum over several ranks, which are started by hand as a launcher would."""

import json
from contextlib import ExitStack
from functools import partial

import pytest

from support.collectives import as_rank, nobody_waits_long, nothing, second_rank_gets_a_wrong_sum, second_rank_hangs
from support.forks import exit_code, forked
from support.processes import free_port


def diagnose(folder, ranks, mishap):
    """The ranks' exit codes, and what the first of them printed."""
    port = free_port()
    with ExitStack() as stack:
        processes = []
        for rank in ranks:
            prepare = partial(as_rank, rank, port, folder / str(rank), mishap)
            processes.append(stack.enter_context(forked(["doctor", "--devices", "cpu", "--json"], prepare)))
        codes = [exit_code(process) for process in processes]
    return codes, json.loads((folder / "0").read_text())


def test_the_first_rank_reports_on_all(tmp_path):
    codes, diagnosis = diagnose(tmp_path, [0, 1], nothing)
    assert codes == [0, 0]
    assert diagnosis["collective"].startswith("gloo between 2 ranks works")
    assert list(diagnosis["devices"]) == ["rank 0, cpu", "rank 1, cpu"]
    assert not (tmp_path / "1").read_text()


@pytest.mark.parametrize(
    ("ranks", "mishap", "finding"),
    [
        ([0, 1], second_rank_hangs, "HANGS"),
        ([0, 1], second_rank_gets_a_wrong_sum, "is WRONG"),
        ([0], nobody_waits_long, "has not heard from rank 1"),
    ],
    ids=["hang", "wrong sum", "missing rank"],
)
def test_a_bad_collective_is_a_diagnosis(tmp_path, ranks, mishap, finding):
    codes, diagnosis = diagnose(tmp_path, ranks, mishap)
    assert set(codes) == {1}
    assert not diagnosis["ok"]
    assert finding in diagnosis["collective"]
