"""What the README, the docs and the bundled configs tell users to do works."""

import json
import re
import shlex

import pytest

from dflash_pipeline.cli.main import main
from support import ROOT
from support.chats import chats, write_rows
from support.commands import dflash

README = ROOT / "README.md"
STAGE_COMMAND = re.compile(r"^dflash ((?:regenerate|extract|train|eval) .*)", re.MULTILINE)
ANY_COMMAND = re.compile(r"dflash(?:_pipeline)? ([a-z]+) ((?:[^`\n]*\\\n)*[^`\n]*)")  # with its continuation lines
SMALL_JOB = """
[regenerate]
max-new-tokens = 20

[train]
draft-layers = 1
anchors = 8

[eval]
max-new-tokens = 8
"""


def test_the_readmes_commands_run_from_prompts_to_evaluation(tmp_path, target, monkeypatch):
    """As written, with the tiny target in place of the real one and a config that makes the job small."""
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "prompts.jsonl", [{"prompt": row["messages"][0]["content"]} for row in chats(20)])
    (tmp_path / "small.toml").write_text(SMALL_JOB)
    results = {}
    for line in STAGE_COMMAND.findall(README.read_text()):
        command, *words = shlex.split(line, comments=True)
        arguments = [target if word.startswith("Qwen/") else word for word in words]
        result = dflash(command, *arguments, "--config", "small.toml", "--devices", "cpu", "--json")
        assert result.exit_code == 0, result.stderr
        results[command] = json.loads(result.stdout)

    assert list(results) == ["regenerate", "extract", "train", "eval"]
    assert {"samples", "tokens", "rejected", "bytes", "codec", "layers"} < results["extract"].keys()
    assert results["extract"]["complete"]
    assert results["eval"]["lossless"]
    assert results["eval"]["acceptance_length"] >= 1


@pytest.mark.parametrize("page", [README, *sorted(ROOT.glob("docs/*.md"))], ids=lambda path: path.name)
def test_the_docs_use_only_options_that_exist(page):
    for command, arguments in ANY_COMMAND.findall(page.read_text()):
        known = {"--help"}
        for option in main.commands[command].params:
            known.update(option.opts, option.secondary_opts)
        assert set(re.findall(r"--[\w-]+", arguments)) <= known, command


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.toml")), ids=lambda path: path.name)
def test_the_bundled_configs_are_valid(path, cache):
    assert dflash("inspect", cache, "--config", path).exit_code == 0  # any command checks every table
