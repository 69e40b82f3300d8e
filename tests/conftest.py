import os
import sys
from functools import cache as remembered

# Before anything is imported: tests reach no server but their own, and several of them share two cores.
os.environ |= {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "OMP_NUM_THREADS": "1"}
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}

import pytest
import torch

import support

sys.path.append(str(support.PEERS))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def targets(tmp_path_factory):
    return remembered(lambda kind: support.make_target(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="session")
def target(targets):
    return targets("dense")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return support.write_rows(tmp_path_factory.mktemp("data") / "chats.jsonl", support.chats(60))


@pytest.fixture(scope="session")
def caches(tmp_path_factory, target, data):
    """A finished cache of each codec. Tests that change one work on a copy."""

    @remembered
    def make(codec):
        folder = tmp_path_factory.mktemp(codec) / "cache"
        support.extract_to(folder, target, data, codec=codec)
        return folder

    return make


@pytest.fixture(scope="session")
def cache(caches):
    return caches("q8")


@pytest.fixture(scope="session")
def run(tmp_path_factory, cache):
    """A finished run of 20 steps, which interrupted ones must equal."""
    folder = tmp_path_factory.mktemp("run") / "run"
    support.train_to(folder, cache, steps=20, save_every=5)
    return folder
