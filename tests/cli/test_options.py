"""An option that is given twice."""

import json

import pytest

from support.commands import dflash, extract_command


@pytest.mark.parametrize(("command", "option"), [("eval", "--cache"), ("extract", "--like"), ("train", "--init")])
def test_a_second_input_is_refused(command, option):
    result = dflash(command, option, "a", option, "b")
    assert result.exit_code == 2
    assert f"{option} is given more than once (a, b)" in result.stderr


def test_any_other_value_is_overridden_with_a_note(tmp_path, target, data):
    command = [*extract_command(tmp_path / "cache", target, data), "--dry-run", "--json"]
    result = dflash(*command, "--limit", 5, "--limit=7", "--target", target)
    assert json.loads(result.stdout)["samples"] == 7
    assert "--limit is given 2 times. Only the last counts: 7" in result.stderr
    assert "--target" not in result.stderr
