"""Each operation of a training, a resumption and an export meets each fault of a disk, in the cache and in the run.

Every case ends in the uninterrupted result or in a named cause. No finished checkpoint is lost or written again, and
the same command then finishes the job.
"""

import shutil
from types import SimpleNamespace

import pytest
import safetensors.torch

from dflash_pipeline.api import UserError, export
from dflash_pipeline.train.run import board, tensor_files
from dflash_pipeline.train.run.checkpoints import list_checkpoints
from support.chats import chats, read_rows, write_rows
from support.commands import extract_to, train_to
from support.faults import cases_at, chosen, points_of, striking
from support.results import files_of
from support.runs import train_and_stop
from support.targets import make_target

OPTIONS = {"draft_layers": 1, "batch_packs": 1, "anchors": 4, "steps": 3, "save_every": 1, "keep": 1, "pick": "last"}
ALWAYS_RIDDEN_OUT = ("lost reply", "short read")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The failing disk. It holds a cache, and each case's run and export."""
    inputs = tmp_path_factory.mktemp("inputs")
    shape = {"vocab_size": 512, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    target = make_target(inputs / "target", text_tokens=400, **shape)
    data = write_rows(inputs / "chats.jsonl", chats(6, longest=10))
    root = tmp_path_factory.mktemp("disk")
    extract_to(root / "cache", target, data, layers="1,3", top_k=4, max_length=128, shard_tokens=128)
    return root


@pytest.fixture(autouse=True)
def safetensors_in_view(monkeypatch):
    """It calls the system from Rust, out of the disk's reach. So a file is opened in Python wherever it does that."""
    save_file = safetensors.torch.save_file
    safe_open = tensor_files.safe_open

    def saved_in_two_parts(tensors, path):
        path.write_bytes(b"torn")
        path.open("rb").close()
        save_file(tensors, path)

    def opened(path, framework):
        path.open("rb").close()
        return safe_open(path, framework)

    monkeypatch.setattr(safetensors.torch, "save_file", saved_in_two_parts)
    monkeypatch.setattr(tensor_files, "safe_open", opened)


@pytest.fixture(autouse=True)
def one_name_for_the_tensorboard_log(monkeypatch):
    monkeypatch.setattr(board, "time", SimpleNamespace(time=lambda: 1.0))


def training(root):
    train_to(root / "job/run", root / "cache", **OPTIONS)


def exporting(root):
    export(root / "job/run", root / "job/served", pick="last")


def nothing(root):
    pass


def stopped(root):
    """In the validation of its second step, and with a damaged run.json."""
    train_and_stop(root / "job/run", root / "cache", after_step=2, **OPTIONS)
    (root / "job/run/run.json").write_text("{")


def exported_earlier(root):
    train_and_stop(root / "job/run", root / "cache", after_step=1, **OPTIONS)
    exporting(root)
    training(root)


def outcome(root):
    """All that must equal an uninterrupted job's. A fault may leave older checkpoints unpruned."""
    job = root / "job"
    steps = [(row["step"], row["loss"], row["val_loss"]) for row in read_rows(job / "run/metrics.jsonl")]
    kept = ("run/checkpoints/step-0000002", "run/checkpoints/step-0000003-of-3", "run/drafter", "served")
    return steps, [files_of(job / folder) for folder in kept]


def intact_checkpoints(root):
    """By step, each with its tensors' inode, which a rewrite changes."""
    intact = [checkpoint for checkpoint in list_checkpoints(root / "job/run") if checkpoint.is_intact()]
    return {one.state.step: (one.folder / "rank-0.safetensors").stat().st_ino for one in intact}


def assert_none_is_lost(before, after, case):
    """Only step 1's is ever due to be pruned, and not before there is a later one."""
    for step, inode in before.items():
        is_pruned = step == 1 and step not in after and 2 in after
        assert is_pruned or after.get(step) == inode, case


@pytest.mark.parametrize(
    ("start", "job"),
    [(nothing, training), (stopped, training), (training, exporting), (exported_earlier, exporting)],
    ids=["train", "resume", "export", "export again"],
)
def test_every_fault_ends_in_the_same_result_or_a_named_cause(tmp_path, root, start, job, capsys):
    shutil.rmtree(root / "job", ignore_errors=True)
    (root / "job").mkdir()
    start(root)
    beginning = shutil.copytree(root / "job", tmp_path / "beginning")
    cases = chosen(cases_at(points_of(root, lambda: job(root))), per_fault=3)
    expected = outcome(root)
    struck = 0
    for case in cases:
        shutil.rmtree(root / "job")
        shutil.copytree(beginning, root / "job")
        at_first = intact_checkpoints(root)
        try:
            with striking(root, case) as disk:
                job(root)
        except UserError as error:
            assert str(root) in str(error), (case, error)
            assert case.fault not in ALWAYS_RIDDEN_OUT, (case, error)
        else:
            assert case.fault == "kill" or outcome(root) == expected, case
        struck += disk.struck

        after_the_fault = intact_checkpoints(root)
        assert_none_is_lost(at_first, after_the_fault, case)
        job(root)
        assert_none_is_lost(after_the_fault, intact_checkpoints(root), case)
        assert outcome(root) == expected, case
        left = [path.name for path in (root / "job").rglob("*")]
        assert not [name for name in left if name.startswith("step-") and "damaged" in name], case
        assert not [name for name in left if name.endswith((".partial", ".kept"))], case
        capsys.readouterr()
    with capsys.disabled():
        print(f"\n{start.__name__}, {job.__name__}: {struck} of {len(cases)} cases struck")
    assert struck > 0.7 * len(cases)  # the others were among the looks of a thread, whose number varies
