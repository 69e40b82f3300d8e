"""Models on the Hub. Its client reads the environment once, so each case is a process of its own."""

import json
import subprocess
import sys

import pytest

from dflash_pipeline.api import UserError
from dflash_pipeline.common.target import hub as ours
from support.hubs import GATE, MODEL, hub_server

FIRST = {"config.json": b'{"version": 1}', "model.safetensors": b"first weights"}
SECOND = {"config.json": b'{"version": 2}', "model.safetensors": b"second weights"}
PROGRAM = """
import json, sys
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.target.hub import *

def weights(name):
    return (model_folder(name, weights=True) / "model.safetensors").read_text()

for line in sys.stdin:
    try:
        print(json.dumps(eval(line)), flush=True)
    except UserError as error:
        print(json.dumps(f"Error: {error}"), flush=True)
"""


@pytest.fixture
def hub(tmp_path):
    with hub_server(tmp_path) as hub:
        yield hub


@pytest.fixture
def new_process(hub):
    """Starts a process, and returns a function that evaluates an expression in it."""
    processes = []

    def start(**environment):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = subprocess.Popen([sys.executable, "-c", PROGRAM], env=hub.environment | environment, **pipes)
        processes.append(process)

        def ask(expression):
            print(expression, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        return ask

    yield start
    for process in processes:
        process.communicate()


def test_config_and_weights_are_of_one_commit_though_the_branch_moves(hub, new_process):
    hub.push("main", FIRST)
    command = new_process()
    assert command(f"(model_folder('{MODEL}', weights=False) / 'config.json').read_text()") == '{"version": 1}'
    hub.push("main", SECOND)
    assert command(f"weights('{MODEL}')") == "first weights"


def test_a_pinned_name_gives_every_process_its_commit_offline_too(hub, new_process):
    first = hub.push("v1", FIRST)
    second = hub.push("main", SECOND)
    command = new_process()
    name = command(f"pinned('{MODEL}', 'v1')")
    assert command(f"[commit_of('{name}'), commit_of('{MODEL}'), portable_name('{name}')]") == [first, second, MODEL]
    assert "v3" in command(f"pinned('{MODEL}', 'v3')")

    hub.push("v1", SECOND)
    assert new_process()(f"weights('{name}')") == "first weights"

    offline = new_process(HF_HUB_OFFLINE="1")
    assert offline(f"[pinned('{MODEL}', 'v1'), pinned('{MODEL}', '{first}')]") == [name, name]
    assert offline(f"[commit_of('{MODEL}'), weights('{name}')]") == [second, "first weights"]


def test_a_gated_or_private_models_error_is_given_whole(hub, new_process):
    hub.push("main", FIRST)
    hub.is_gated = True
    command = new_process()
    assert GATE in command(f"weights('{MODEL}')")
    assert "private or gated repo, make sure you are authenticated" in command("weights('owner/private')")


def test_a_folder_has_no_commit_and_takes_no_revision(target):
    assert ours.pinned(str(target)) == str(target)
    assert ours.commit_of(str(target)) is None
    with pytest.raises(UserError, match="--revision is for a model on the Hub"):
        ours.pinned(str(target), "v1")
