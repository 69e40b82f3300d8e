"""Looking at what commands wrote, comparing it, and damaging it."""

from pathlib import Path

import safetensors.torch

from dflash_pipeline.train.run.checkpoints import list_checkpoints
from dflash_pipeline.train.run.metrics_file import read_metrics


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def flip_bit(path, at=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 3 if at is None else at] ^= 4
    path.write_bytes(data)


def relative_error(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def steps_logged(run):
    return max((figures["step"] for figures in read_metrics(run)), default=0)


def saved_steps(run):
    return [checkpoint.state.step for checkpoint in list_checkpoints(run)]


def last_tensors(run):
    """Everything in the newest checkpoint: masters and optimizer state."""
    folder = sorted((run / "checkpoints").glob("step-*[0-9]"))[-1]
    tensors = {}
    for path in folder.glob("*.safetensors"):
        tensors |= safetensors.torch.load_file(path)
    return tensors


def assert_same_weights(run, other, tolerance=0):
    """With no tolerance, bit for bit, and the optimizer's state too."""
    ours = last_tensors(run)
    theirs = last_tensors(other)
    assert ours.keys() == theirs.keys()
    for key in ours:
        if not tolerance:
            assert ours[key].equal(theirs[key]), key
        elif key.startswith("weight/"):
            assert relative_error(ours[key], theirs[key]) < tolerance, key
