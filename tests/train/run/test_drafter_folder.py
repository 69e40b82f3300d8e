"""Exporting into a folder that holds something already."""

import json
import shutil

import pytest

from dflash_pipeline.api import UserError, export
from support.results import files_of, flip_bit

FILES = ["model.safetensors", "config.json", "README.md", "training.json"]
DAMAGE = {
    "flipped": flip_bit,
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:50]),
    "missing": lambda path: path.unlink(),
}


@pytest.fixture
def drafter(tmp_path, run):
    export(run, tmp_path / "drafter", pick="last")
    return tmp_path / "drafter"


@pytest.fixture
def earlier_run(tmp_path, run):
    copy = shutil.copytree(run, tmp_path / "earlier")
    shutil.rmtree(copy / "checkpoints/step-0000020-of-20")
    return copy


@pytest.mark.parametrize("name", FILES)
def test_exporting_again_mends_a_file(run, drafter, name):
    before = files_of(drafter)
    for damage in DAMAGE.values():
        damage(drafter / name)
        export(run, drafter, pick="last")
        assert files_of(drafter) == before


@pytest.mark.parametrize("text", ["{}", '{"step": 3, "target": "mine"}', "[]", ""])
def test_another_programs_training_json_proves_nothing(tmp_path, run, text):
    for name in FILES:
        (tmp_path / name).write_text(text if name == "training.json" else "mine")
    before = files_of(tmp_path)
    with pytest.raises(UserError, match="holds something other"):
        export(run, tmp_path)
    assert files_of(tmp_path) == before


def test_another_checkpoint_replaces_an_export_without_a_trace(drafter, earlier_run):
    export(earlier_run, drafter, pick="last")
    replaced = files_of(drafter)
    shutil.rmtree(drafter)
    export(earlier_run, drafter, pick="last")
    assert replaced == files_of(drafter)


def test_what_a_user_has_changed_or_added_is_never_lost(tmp_path, run, drafter, earlier_run):
    card = (drafter / "README.md").read_bytes() + b"Ask me about it."
    (drafter / "README.md").write_bytes(card)
    (drafter / "config.json").write_bytes(b'{"mine": 1}')
    (drafter / "LICENSE").write_bytes(b"mine")
    beside = shutil.copytree(drafter, tmp_path / "drafter.partial")
    export(run, drafter, pick="last")
    assert (drafter / "README.md").read_bytes() == card
    export(earlier_run, drafter, pick="last")
    kept = {"README.md.kept": card, "config.json.kept": b'{"mine": 1}', "LICENSE": b"mine"}
    assert files_of(drafter).items() >= kept.items() and files_of(beside)


@pytest.mark.parametrize("release", ["this", "first"])
def test_a_training_json_that_was_copied_to_another_model_proves_nothing(tmp_path, run, target, release):
    model = shutil.copytree(target, tmp_path / "model")
    provenance = json.loads((run / "drafter/training.json").read_text()) | {"step": 1}
    if release == "first":
        del provenance["files"]
    (model / "training.json").write_text(json.dumps(provenance))
    before = files_of(model)
    with pytest.raises(UserError, match="holds something other"):
        export(run, model)
    assert files_of(model) == before
